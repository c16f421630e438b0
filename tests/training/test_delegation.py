"""Delegated transfers on the loopback. test_failover.py takes real interfaces away."""

import os
import resource
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from paceline.pipeline import peak_activations
from paceline_lab.host import wait_until
from paceline_lab.paths import EXAMPLE
from paceline_torch._measure.timing import TimingEvent
from paceline_torch._plugins.pipeline.delegation import DelegatedTransport
from paceline_torch._plugins.pipeline.watcher import Watcher
from paceline_torch._transport.interfaces import INTERFACES_ENV, Interface
from paceline_torch._transport.sender import Sender
from pipelines import BOOTSTRAP
from ranks import (
    MICROBATCHES,
    STEPS_TO_AGREE,
    CheckedTraining,
    all_forwards_first,
    directive,
    publish,
)


def test_a_directive_delegates_the_links_it_names_and_another_leaves_nothing_behind(gang):
    def resources():
        return threading.active_count(), len(list(Path("/proc/self/fd").iterdir()))

    def work(_):
        training = CheckedTraining()
        training.run(2)
        before = resources()
        for generation, links in enumerate([(1,), (0, 1), (0,), ()], 1):
            publish(directive(generation, None, delegated_links=links))
            training.run(STEPS_TO_AGREE + 1)
        wait_until("the delegates are gone", lambda: resources() == before, period_s=0.05)

    gang.run(work)

    states = {s.directive.generation: tuple(s.pipeline.delegation.values()) for s in gang.steps()}
    assert list(states.values()) == [
        ("Off", "Off"),
        ("Off", "On"),
        ("On", "On"),
        ("On", "Off"),
        ("Off", "Off"),
    ]


def test_a_stalled_link_holds_up_no_operation_that_could_run(gang):
    def work(rank):
        publish(directive(1, all_forwards_first(2), delegated_links=[0]))
        training = CheckedTraining(max_activations=MICROBATCHES)
        training.run(STEPS_TO_AGREE + 1)

        # Nothing leaves the first stage until it has run every one of its forwards.
        forwards, post = threading.Semaphore(0), Sender.post
        stalled = iter(range(MICROBATCHES if rank == 0 else 0))
        training.part.register_forward_hook(lambda *_: forwards.release())
        Sender.post = lambda *mail: ([forwards.acquire() for _ in stalled], post(*mail))
        training.run(1)

    gang.run(work, ranks=2)

    last = gang.records()[0][-1].stage
    assert last.peak_activations == peak_activations(last.order) == MICROBATCHES


@pytest.mark.parametrize("lacking", ["interface", "descriptors"])
def test_a_link_whose_delegates_cannot_connect_stays_direct_under_the_new_plan(
    gang, monkeypatch, lacking
):
    monkeypatch.setattr("paceline_torch._plugins.pipeline.link._CONNECT_S", 0.5)

    def work(rank):
        if rank == 2 and lacking == "interface":
            os.environ[INTERFACES_ENV] = "absent0"
        elif rank == 2:
            limit = len(list(Path("/proc/self/fd").iterdir())) + 30
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        publish(directive(1, all_forwards_first(), delegated_links=[0, 1]))
        CheckedTraining(max_activations=MICROBATCHES).run(STEPS_TO_AGREE + 1)

    gang.run(work)

    last = gang.steps()[-1]
    assert last.pipeline.delegation == {0: "On", 1: "Unreachable"}
    assert last.follows(all_forwards_first(), [0, 1])


def test_a_job_that_ends_while_delegating_exits_cleanly(gang):
    (gang.folder / "directive").write_text(directive(1, None, delegated_links=[0]))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", EXAMPLE / "train.py", "--steps=12"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": BOOTSTRAP} | gang.environment,
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    assert gang.steps()[-1].pipeline.delegation == {0: "On"}


def test_a_transfer_lands_in_a_buffer_that_was_made_in_inference_mode():
    cpu, loopback = torch.device("cpu"), [Interface("lo", "127.0.0.1", "127.0.0.0/8")]
    to_itself = DelegatedTransport(loopback, lambda offer: offer, "a loop", 1, cpu)
    with torch.inference_mode():
        sent, buffer = torch.arange(5.0), torch.empty(5)
        to_itself.send([sent], TimingEvent(cpu), 60)
        to_itself.expect([buffer], TimingEvent(cpu), 60).result()
    to_itself.close()

    assert torch.equal(buffer, sent)


def test_at_exit_no_thread_is_left_waiting_for_a_receive(gang):
    gang.meet_at_the_end = False

    def work(rank):
        if rank:
            wait_until("rank 0 exits", (gang.folder / "exited").exists, period_s=0.05)
            return
        watcher = Watcher("a watcher")
        arrival = watcher.submit(dist.irecv(torch.empty(1), 1).wait, dist.group.WORLD)
        del watcher  # which runs its finalizers, as an exit does
        assert "pair closure" in str(arrival.exception(timeout=60))
        (gang.folder / "exited").touch()

    gang.run(work, ranks=2)
