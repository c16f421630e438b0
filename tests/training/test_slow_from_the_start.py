"""The check at the start, with real ranks on shaped links and the engine following them live."""

import ctypes
import multiprocessing
import os
import re
import time
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from harness import skip_without_privilege
from paceline.local.job import LocalJob
from paceline_lab.host import run, wait_until
from paceline_torch import observe
from ranks import Gang, anyone
from rerouting import as_nodes

pytestmark = pytest.mark.slow

RANKS, LINK_MBPS, COMPUTE_S = 4, 200, 0.1
_CLONE_NEWNET = 0x40000000


def batch(program, *commands):
    run(program, "-batch", "-", stdin="\n".join(commands) + "\n")


def wired(folder, slow_pair=(), slow_mbps=None):
    """A gang whose ranks each have a network namespace. Rank 0's holds the switch."""
    skip_without_privilege()
    gang = Gang(folder)
    gang.prompt = False

    def pid_of(rank):
        file = folder / f"pid-{rank}"
        return wait_until("the rank is there", lambda: file.exists() and file.read_text())

    def lay_cables():
        batch("ip", "link add switch type bridge", "link set switch arp off up")
        for rank in range(RANKS):
            batch(
                "ip",
                f"link add port{rank} type veth peer name eth0 netns {pid_of(rank)}",
                f"link set port{rank} master switch up",
            )
        (folder / "wired").touch()

    def enter(rank):
        assert ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0
        as_nodes(rank)
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        (folder / f"pid-{rank}").write_text(str(os.getpid()))
        if rank == 0:
            lay_cables()
        wait_until("the cables are laid", (folder / "wired").exists, period_s=0.01)
        batch("ip", f"address add 10.9.0.{rank + 1}/24 dev eth0", "link set eth0 up")
        batch("tc", "qdisc add dev eth0 root handle 1: htb")
        for peer in range(RANKS):
            mbps = slow_mbps if {rank, peer} == set(slow_pair) else LINK_MBPS
            queue, address = f"1:{peer + 1}", f"10.9.0.{peer + 1}"
            batch(
                "tc",
                f"class add dev eth0 classid {queue} htb rate {mbps}mbit burst 32kb quantum 1514",
                f"filter add dev eth0 protocol ip u32 match ip dst {address} flowid {queue}",
            )

    gang.enter = enter
    return gang


@contextmanager
def operator(gang, is_done):
    """Follows the gang from another process, and yields a list that gets its job's objects."""
    context, job = multiprocessing.get_context("fork"), LocalJob(gang.folder)
    gang.environment = job.variables
    stopped, results, outcome = context.Event(), context.SimpleQueue(), []

    def follow():
        while not stopped.wait(0.1):
            job.catch_up()
            if is_done(job):
                (gang.folder / "done").touch()
        results.put((job.job.status, job.remediations))

    process = context.Process(target=follow)
    process.start()
    try:
        yield outcome
    finally:
        stopped.set()
        process.join()
    assert process.exitcode == 0
    outcome.extend(results.get())


def train(gang, is_done, most_steps=60):
    """The job's status and its Remediations, once `is_done` has held for it."""

    def work(_rank):
        model = DistributedDataParallel(nn.Linear(512, 512))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        observe(optimizer)
        for _ in range(most_steps):
            time.sleep(COMPUTE_S)
            model(torch.ones(512)).sum().backward()
            optimizer.step()
            if anyone((gang.folder / "done").exists()):
                return

    with operator(gang, is_done) as outcome:
        gang.run(work, RANKS)
    return outcome


def test_a_pair_that_is_slow_from_the_start_is_measured_rightly_and_repaired(tmp_path):
    def is_repaired(job):
        return job.job.status.health == "Mitigated" and not job.job.status.baseline.estimated

    gang = wired(tmp_path, slow_pair=(1, 2), slow_mbps=20)

    status, (remediation,) = train(gang, is_repaired)

    (finding,) = status.findings
    assert (finding.extent, finding.ranks, finding.first_step) == ("Link", (1, 2), 0)
    assert (remediation.spec.remedy, remediation.phase) == ("ReorderRing", "Active")
    assert remediation.status.applied_at_step <= 12
    assert (
        status.baseline.step_ms < remediation.spec.proposal.degraded_step_ms - finding.cost_ms / 2
    )
    stated_mbps = re.search(r"measure ([\d.]+) Mbit/s", finding.evidence)[1]
    assert float(stated_mbps) == pytest.approx(20, rel=0.3)


@pytest.mark.timeout(1200)
def test_fifty_healthy_starts_raise_no_finding(tmp_path):
    def is_checked(job):
        """Once the check has been weighed against the steps after it, and a baseline is known."""
        latest = [each.step for each in job.engine.store.steps.dump()][-1:]
        return job.job.status.baseline and any(
            step.collectives.probe and step.number > step.directive.since_step + 5
            for step in latest
        )

    for start in range(50):
        folder = tmp_path / str(start)
        folder.mkdir()

        status, remediations = train(wired(folder), is_checked)

        assert (folder / "done").exists()
        assert (status.findings, status.past_findings, remediations) == ((), (), [])
        assert not status.baseline.estimated
