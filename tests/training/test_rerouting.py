"""A job's collectives on another ring and on many paths, with real ranks."""

import copy
import os
import subprocess
import sys
import threading
from itertools import groupby
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from paceline.wire.directive import ProbeRequest
from paceline_lab.host import wait_until
from paceline_lab.paths import EXAMPLE
from pipelines import BOOTSTRAP
from ranks import directive
from rerouting import PARALLEL, ROUTES, Training, as_nodes


def routes_of(steps):
    taken = ((step.collectives.multipath, step.collectives.avoided_links) for step in steps)
    return [route for route, _ in groupby(taken)]


def resources():
    return threading.active_count(), len(list(Path("/proc/self/fd").iterdir()))


@pytest.mark.parametrize("parallel", PARALLEL)
def test_gradients_are_the_stock_jobs_through_every_switch_and_nothing_is_left(gang, parallel):
    def work(rank):
        as_nodes(rank)
        training = Training(parallel)
        before, begun = resources(), []
        dist.barrier()
        for generation, route in enumerate(ROUTES, 1):
            training.follow(directive(generation, None, remediation="r", **route))
            begun.append(training.own_collectives_in_a_step())
        wait_until("the routes are freed", lambda: resources() == before, period_s=0.05)
        return training.worst_error, training.digests, begun

    errors, digests, begun = zip(*gang.run(work, ranks=4), strict=True)

    assert max(errors) < 1e-12
    assert all(each == digests[0] for each in digests)
    asked = [(r.get("multipath", False), r.get("avoided_links", ())) for r in [{}, *ROUTES]]
    assert routes_of(gang.steps()) == asked
    uses_own_group = [bool(count) for count in begun[0]]
    assert uses_own_group == [parallel == "hsdp", False, parallel == "hsdp", True]
    assert gang.log(0).count("Paceline is moving the collectives") == len(ROUTES)
    assert all(beat.waits for beat in gang.heartbeats(0)[2:] if beat.step_ms)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_nodes_ranks_stay_together_in_a_new_ring(gang, parallel):
    def work(rank):
        os.environ["GROUP_RANK"] = str(rank % 4)  # as mpirun may place them
        training = Training(parallel)
        training.follow(directive(1, None, avoided_links=[(0, 1)]))
        (route,) = training.routes
        return training.worst_error, route._positions

    errors, orders = zip(*gang.run(work, ranks=6), strict=True)

    assert max(errors) < 1e-12
    assert set(map(tuple, orders)) == {(0, 4, 2, 1, 5, 3)}


def test_what_cannot_be_rerouted_is_refused_with_the_reason(gang):
    def work(rank):
        as_nodes(rank)
        os.environ["PACELINE_SOCKET_IFNAME"] = "absent0" if rank == 2 else "lo"
        training = Training("ddp")
        training.follow(directive(1, None, avoided_links=[(0, 1)]))
        training.follow(directive(2, None, avoided_links=[(0, 7)]))
        training.follow(directive(3, None, multipath=True))
        return training.worst_error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("paceline_torch._plugins.routes.sprayed.CONNECT_S", 0.3)
        assert max(gang.run(work, ranks=3)) < 1e-12

    steps = gang.steps()
    reasons = dict.fromkeys(s.directive.refusal.reason for s in steps if s.directive.refusal)
    expected = "no order of process group", "does not have", "cannot connect to rank"
    for words, reason in zip(expected, reasons, strict=True):
        assert words in reason
    assert routes_of(steps) == [(False, ())]


@pytest.mark.parametrize(("parallel", "ranks", "peers"), [("ddp", 3, 2), ("hsdp", 4, 2)])
def test_a_probe_measures_each_ranks_links_once(gang, parallel, ranks, peers):
    def work(rank):
        as_nodes(rank)
        training = Training(parallel)
        training.run(1)
        before = resources()
        dist.barrier()
        training.follow(directive(1, None, probe=ProbeRequest(time=7, links=True)))
        assert resources() == before
        return training.gradient_bytes

    size, *_ = gang.run(work, ranks)

    for rank, records in enumerate(gang.records()):
        links = records[-1].collectives.links
        assert len({(link.group, link.peer) for link in links}) == len(links)
        if parallel == "hsdp":  # the test's own barriers keep the world busy too
            links = [link for link in links if link.group != "world"]
        assert len({link.peer for link in links} - {rank}) == len(links) == peers
        assert all(link.mbps == link.multipath_mbps > 0 and link.step_bytes for link in links)
    if parallel == "ddp":
        assert links[0].step_bytes == size * 4 // 3
    assert gang.steps()[-1].collectives.probe.time == 7


def test_under_multipath_a_dead_rank_fails_the_others_without_waiting_for_the_time_out(gang):
    gang.meet_at_the_end = False

    def work(rank):
        as_nodes(rank)
        training = Training("ddp")
        training.follow(directive(1, None, multipath=True))
        dist.barrier()
        if rank != 1:
            with pytest.raises(RuntimeError, match=r"multipath link .* the peer has closed it"):
                training.run(1)

    gang.run(work, ranks=4)


def test_a_rerouted_model_can_be_copied(gang):
    def work(rank):
        as_nodes(rank)
        training = Training("ddp")
        training.follow(directive(1, None, multipath=True))
        copy.deepcopy(training.model)(torch.ones(1, 37, dtype=torch.float64)).sum().backward()
        dist.barrier()

    gang.run(work, ranks=2)


@pytest.mark.parametrize("route", ROUTES[:2], ids=["ring", "multipath"])
def test_an_unmodified_job_that_ends_on_another_route_exits_cleanly(gang, route):
    (gang.folder / "directive").write_text(directive(1, None, **route))
    job = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": BOOTSTRAP, "WORLD_SIZE": "4"}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(20_000 + os.getpid() % 10_000)}
    command = sys.executable, EXAMPLE.with_name("ddp") / "train_ddp.py", "--steps=10"
    ranks = [
        subprocess.Popen(
            command,
            env=os.environ | gang.environment | job | {"RANK": str(n), "GROUP_RANK": str(n)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for n in range(4)
    ]

    for rank in ranks:
        assert "Traceback" not in (errors := rank.communicate()[1])
        assert rank.returncode == 0, errors
    assert gang.steps()[-1].collectives.is_rerouted
