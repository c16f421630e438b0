"""Two ranks in network namespaces of their own, joined by three cables that the tests pull."""

import ctypes
import gc
import os
import threading
from datetime import timedelta
from itertools import groupby

import pytest
import torch
from torch import nn
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.nn.parallel import DistributedDataParallel

from harness import skip_without_privilege
from paceline_lab.host import run, wait_until
from paceline_torch import observe
from paceline_torch._transport import sockets
from paceline_torch._transport.frames import LinkError
from paceline_torch._transport.interfaces import INTERFACES_ENV
from paceline_torch._transport.sender import Sender
from ranks import (
    MICROBATCHES,
    STEPS_TO_AGREE,
    CheckedTraining,
    all_forwards_first,
    anyone,
    directive,
    publish,
)

CABLES = "eth0", "rail0", "rail1"
ROWS = 4096  # so that a transfer takes many packets
_CLONE_NEWNET = 0x40000000


def ip(*commands):
    run("ip", "-batch", "-", stdin="\n".join(commands) + "\n")


@pytest.fixture
def wired(gang, monkeypatch):
    skip_without_privilege()
    monkeypatch.setattr(sockets, "SILENCE_S", 1)
    gang.environment |= {"GLOO_SOCKET_IFNAME": "eth0", INTERFACES_ENV: "rail"}
    gang.address = lambda cable, rank: f"10.9.{cable}.{rank + 1}/24"

    def enter(rank):
        assert ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0
        pid, wired = gang.folder / "pid", gang.folder / "wired"
        if rank:
            pid.write_text(str(os.getpid()))
            wait_until("the cables are laid", wired.exists, period_s=0.01)
        else:
            peer = wait_until("the peer is there", lambda: pid.exists() and pid.read_text())
            ip(*(f"link add {name} type veth peer name {name} netns {peer}" for name in CABLES))
            wired.touch()
        for cable, name in enumerate(CABLES):
            address = gang.address(cable, rank)
            ip(
                f"address add {address} dev {name}{' nodad' * (':' in address)}",
                f"link set {name} up",
            )

    gang.enter = enter
    return gang


def delegating():
    publish(directive(1, all_forwards_first(2), delegated_links=[0]))
    training = CheckedTraining(max_activations=MICROBATCHES)
    training.run(STEPS_TO_AGREE + 1, ROWS)
    return training


def in_mid_step(training, *commands):
    """After the second forward of the next step, with transfers under way in both directions."""
    forwards = iter([None, commands])

    def hook(*_):
        if due := next(forwards, None):
            ip(*due)

    training.part.register_forward_hook(hook)


@pytest.mark.parametrize(
    ("victim", "fault", "address"),
    [
        pytest.param(0, "link set rail0 down", "10.9.{}.{}/24", id="the sender's goes down"),
        pytest.param(1, "link set rail0 down", "fd09:{}::{}/64", id="the receiver's, on IPv6"),
        pytest.param(0, "address flush dev rail0", "10.9.{}.{}/24", id="it falls silent"),
    ],
)
def test_a_step_completes_on_another_interface_when(wired, victim, fault, address):
    wired.address = lambda cable, rank: (address if cable else "10.9.{}.{}/24").format(
        cable, rank + 1
    )

    def work(rank):
        training = delegating()
        in_mid_step(training, *[fault] * (rank == victim))
        training.run(2, ROWS)
        while not anyone(rank == 0 and wired.records()[0][-1].stage.delegation == "FailedOver"):
            training.run(1, ROWS)
        publish(directive(2, None))
        training.run(STEPS_TO_AGREE + 1, ROWS)

    wired.run(work, ranks=2)

    steps = wired.steps()
    states = [step.pipeline.delegation[0] for step in steps[STEPS_TO_AGREE:]]
    assert [state for state, _ in groupby(states)] == ["On", "FailedOver"]
    assert steps[-1].follows(None, ()), "it stays delegated, and the operator is content with that"


def test_with_no_interface_left_both_ends_fail_at_the_groups_present_time_out(wired):
    def work(rank):
        training = delegating()
        _set_pg_timeout(timedelta(seconds=2))
        in_mid_step(training, *[f"link set {name} down" for name in CABLES[1:] if rank == 0])
        with pytest.raises(LinkError) as failure:
            training.run(1, ROWS)
        _set_pg_timeout(timedelta(minutes=1))
        return str(failure.value)

    for peer, message in zip((1, 0), wired.run(work, ranks=2), strict=True):
        assert message.startswith(f"the delegated link to rank {peer} has failed")
        assert message.endswith("for 2 s")


def test_a_step_goes_on_after_an_outage_that_has_cost_every_connection(wired):
    def set_rails(state):
        ip(*(f"link set {name} {state}" for name in CABLES[1:]))

    def mend(sender):
        wait_until("all connections are lost", lambda: not sender.is_connected, period_s=0.05)
        set_rails("up")

    def work(rank):
        training = delegating()
        if rank == 0:
            senders = (each for each in gc.get_objects() if type(each) is Sender)
            (sender,) = (each for each in senders if not each.failure)
            set_rails("down")
            threading.Thread(target=mend, args=(sender,)).start()
        training.run(2, ROWS)

    wired.run(work, ranks=2)


def test_a_dead_direct_link_fails_the_step_at_the_groups_time_out(wired):
    wired.timeout_s, wired.meet_at_the_end = 4, False

    def work(rank):
        training = CheckedTraining()
        training.run(1)
        in_mid_step(training, *["link set eth0 down"] * (rank == 0))
        with pytest.raises(
            RuntimeError, match=r"Timed out waiting 4000ms|timeout caused pair closure"
        ):
            training.run(1)

    wired.run(work, ranks=2)


def test_a_pipeline_whose_link_is_delegated_outlives_gloos_interface(wired):
    wired.timeout_s, wired.meet_at_the_end = 4, False

    def work(rank):
        training = delegating()
        in_mid_step(training, *["link set eth0 down"] * (rank == 0))
        training.run(STEPS_TO_AGREE + 2, ROWS)

    wired.run(work, ranks=2)

    assert wired.steps()[-1].pipeline.delegation == {0: "On"}


def on_slow_rails(rank):
    """What rank 1 sends is then far from through when it has all that it needs itself."""
    for name in CABLES[1:] if rank else ():
        run(*f"tc qdisc add dev {name} root tbf rate 40mbit burst 32kb latency 20ms".split())


def test_a_rank_may_vanish_as_soon_as_its_collective_has_ended(wired):
    """A forked rank ends without atexit."""
    wired.meet_at_the_end = False

    def work(rank):
        os.environ["GROUP_RANK"] = str(rank)
        model = DistributedDataParallel(nn.Linear(1024, 1024))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        observe(optimizer)
        steps = STEPS_TO_AGREE + 6
        for step in range(steps):
            if step == 3:
                publish(directive(1, None, multipath=True))
            if step == steps - 1:
                on_slow_rails(rank)
            model(torch.ones(1024)).sum().backward()
            optimizer.step()

    wired.run(work, ranks=2)

    assert wired.records()[0][-1].collectives.multipath


def test_a_stage_may_vanish_as_soon_as_its_step_has_ended(wired):
    wired.meet_at_the_end = False

    def work(rank):
        training = delegating()
        on_slow_rails(rank)
        training.run(1, ROWS)

    wired.run(work, ranks=2)
