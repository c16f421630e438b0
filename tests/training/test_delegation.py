"""Delegated transfers on the loopback. test_failover.py takes real interfaces away."""

import os
import random
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from paceline.pipeline import peak_activations
from paceline_lab.host import wait_until
from paceline_lab.paths import EXAMPLE
from paceline_torch._delegation import mailbox, routes
from paceline_torch._delegation.channel import Channel
from paceline_torch._delegation.interfaces import INTERFACES_ENV, Interface
from paceline_torch._delegation.mailbox import LinkError, Mailbox
from pipelines import BOOTSTRAP
from ranks import (
    MICROBATCHES,
    STEPS_TO_AGREE,
    CheckedTraining,
    all_forwards_first,
    directive,
    publish,
)

LOOPBACK = [Interface("lo", "127.0.0.1", "127.0.0.0/8")]
WINDOW = 3


class Block(bytearray):
    """Unlike its base, it can be counted through weak references."""


class End:
    def __init__(self, connector):
        self._blocks, self.most_blocks = [], 0
        self.mailbox = Mailbox("the link", WINDOW, self._allocate, lambda: None, timeout_s=60)
        self.channel = Channel(self.mailbox, connector)

    def send(self, messages):
        for message in messages:
            self.mailbox.await_room()
            self.mailbox.post(memoryview(message))

    def receive(self):
        with self.mailbox.next_message() as (data, _):
            return bytes(data)

    def _allocate(self, size):
        self._blocks.append(weakref.ref(block := Block(size)))
        self.most_blocks = max(self.most_blocks, sum(ref() is not None for ref in self._blocks))
        return memoryview(block)


@pytest.fixture
def link(monkeypatch):
    """Both ends, the listener's offer, and every socket that has been dialled."""
    monkeypatch.setattr(mailbox, "CHUNK_BYTES", 4096)
    dialled, connect = [], routes.connect
    monkeypatch.setattr(routes, "connect", lambda s, to: (connect(s, to), dialled.append(s)))
    listener = routes.Listener(LOOPBACK)
    ends = End(listener), End(routes.Dialer(LOOPBACK, listener.offer))
    wait_until("all connections are made", lambda: ends[0].mailbox.lines == 4, period_s=0.01)
    yield *ends, listener.offer, dialled
    for end in ends:
        end.mailbox.fail("the test is over")
        end.channel.close()


@pytest.mark.parametrize("seed", range(3))
def test_no_message_is_lost_repeated_or_reordered_however_connections_die(link, seed):
    *ends, _, dialled = link
    dice = random.Random(seed)
    mail = [[dice.randbytes(dice.choice([1, 4096, 100_000])) for _ in range(150)] for _ in ends]

    def receive_all(end):
        for _ in range(150):
            yield end.receive()
            if dice.random() < 0.2 and (open_now := [s for s in dialled if s.fileno() >= 0]):
                with suppress(OSError):
                    dice.choice(open_now).shutdown(socket.SHUT_RDWR)

    with ThreadPoolExecutor() as threads:
        for end, messages in zip(ends, mail, strict=True):
            threads.submit(end.send, messages)
        assert list(threads.map(list, map(receive_all, ends))) == mail[::-1]
    assert len(dialled) > 20


def test_a_receiver_that_takes_nothing_stops_the_sender_at_the_window(link):
    sender, receiver, *_ = link
    messages = [bytes([n]) * 50_000 for n in range(20)]
    to_send = iter(messages)
    thread = threading.Thread(target=sender.send, args=(to_send,))
    thread.start()

    wait_until("the window is full", lambda: receiver.most_blocks == WINDOW, period_s=0.01)
    assert to_send.__length_hint__() >= len(messages) - WINDOW - 1
    assert [receiver.receive() for _ in messages] == messages
    assert receiver.most_blocks == WINDOW
    thread.join()


def test_a_caller_without_the_secret_is_turned_away(link):
    sender, receiver, offer, _ = link
    ((listener, port),) = offer.listeners

    with socket.create_connection((listener.address, port)) as stranger:
        stranger.sendall(b"0" * len(offer.greeting))
        assert stranger.recv(1) == b""
    sender.send([b"still here"])
    assert (receiver.receive(), sender.mailbox.lines) == (b"still here", 4)


def test_closing_delivers_what_was_sent_and_then_ends_the_peers_wait(link):
    sender, receiver, *_ = link
    sender.send([b"last words"])
    closing = threading.Thread(target=sender.channel.close)
    closing.start()

    assert receiver.receive() == b"last words"
    with pytest.raises(LinkError, match="the link has failed: the peer has closed it"):
        receiver.receive()
    closing.join()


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
        forwards, post = threading.Semaphore(0), Mailbox.post
        stalled = iter(range(MICROBATCHES if rank == 0 else 0))
        training.part.register_forward_hook(lambda *_: forwards.release())
        Mailbox.post = lambda *mail: ([forwards.acquire() for _ in stalled], post(*mail))
        training.run(1)

    gang.run(work, ranks=2)

    last = gang.records()[0][-1].stage
    assert last.peak_activations == peak_activations(last.order) == MICROBATCHES


def test_a_link_whose_delegates_cannot_connect_stays_direct_under_the_new_plan(gang, monkeypatch):
    monkeypatch.setattr("paceline_torch._pipeline.link._CONNECT_S", 0.5)

    def work(rank):
        if rank == 2:
            os.environ[INTERFACES_ENV] = "absent0"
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
