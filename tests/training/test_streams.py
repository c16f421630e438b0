"""The multipath transport on real sockets, on the loopback."""

import random
import socket
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from paceline_lab.host import wait_until
from paceline_torch._plugins.routes.probe_tcp import rate_of
from paceline_torch._transport.frames import LinkError
from paceline_torch._transport.interfaces import Interface, pair_up
from paceline_torch._transport.receiver import MOST_CONNECTIONS, Receiver
from paceline_torch._transport.sender import Sender
from paceline_torch._transport.sockets import Work
from paceline_torch._transport.window import SUBFLOWS

LOOPBACK = [Interface("lo", "127.0.0.1", "127.0.0.0/8")]
WINDOW = 3


class Block(bytearray):
    """Unlike its base, it can be counted through weak references."""


class Stream:
    def __init__(self):
        self._blocks, self.most_blocks = [], 0
        self.receiver = Receiver("the link", LOOPBACK, WINDOW, self._allocate, lambda: None)
        self.sender = Sender("the link", LOOPBACK, self.receiver.offer, WINDOW)

    def send(self, messages):
        for message in messages:
            self.sender.await_room(60)
            self.sender.post(memoryview(message))

    def receive(self, timeout_s=60):
        with self.receiver.next_message(timeout_s) as (data, _):
            return bytes(data)

    def _allocate(self, size):
        self._blocks.append(weakref.ref(block := Block(size)))
        self.most_blocks = max(self.most_blocks, sum(ref() is not None for ref in self._blocks))
        return memoryview(block)


@pytest.fixture
def stream():
    stream = Stream()
    subflows = stream.sender.scheduler.subflows
    wait_until("all subflows are open", lambda: len(subflows) == SUBFLOWS, period_s=0.01)
    yield stream
    stream.sender.abort()
    stream.receiver.abort()


@pytest.mark.parametrize("seed", range(3))
def test_no_message_is_lost_repeated_or_reordered_however_connections_die(stream, seed):
    dice, received, cut = random.Random(seed), [], set()
    messages = [dice.randbytes(dice.choice([1, 16384, 300_000])) for _ in range(150)]

    with ThreadPoolExecutor() as threads:
        threads.submit(stream.send, messages)
        for _ in messages:
            received.append(stream.receive())
            if dice.random() < 0.2 and (open_now := list(stream.sender._connections.copy())):
                cut.add(victim := dice.choice(open_now))
                with suppress(OSError):
                    victim.socket.shutdown(socket.SHUT_RDWR)

    assert received == messages
    assert len(cut) > 10


def test_a_receiver_that_takes_nothing_stops_the_sender_at_the_window(stream):
    messages = [bytes([n]) * 50_000 for n in range(20)]
    to_send = iter(messages)
    thread = threading.Thread(target=stream.send, args=(to_send,))
    thread.start()

    wait_until("the window is full", lambda: stream.most_blocks == WINDOW, period_s=0.01)
    assert to_send.__length_hint__() >= len(messages) - WINDOW - 1
    assert [stream.receive() for _ in messages] == messages
    assert stream.most_blocks <= WINDOW + 1  # the one just consumed may not have been freed yet
    thread.join()


def test_strangers_are_turned_away_and_cannot_crowd_out_the_sender(stream):
    ((listener, port),) = stream.receiver.offer.listeners
    silent = [socket.create_connection((listener.address, port)) for _ in range(MOST_CONNECTIONS)]

    with socket.create_connection((listener.address, port)) as stranger:
        stranger.sendall(b"0" * len(stream.receiver.offer.greeting))
        assert stranger.recv(1) == b""
    assert silent[0].recv(1) == b""
    stream.send([b"still here"])
    assert (stream.receive(), list(stream.sender.work_done)) == (b"still here", [])
    for each in silent:
        each.close()


def test_what_was_flushed_is_delivered_and_then_closing_ends_the_peers_wait(stream):
    stream.send([b"last words"])
    stream.sender.flush(60)
    stream.sender.abort()

    assert stream.receive() == b"last words"
    with pytest.raises(LinkError, match="the link has failed: the peer has closed it"):
        stream.receive()


def test_a_sender_hears_at_once_that_its_receiver_has_gone(stream):
    stream.receiver.abort()
    with pytest.raises(LinkError, match="the peer has closed it"):
        stream.send([b"x"] * (WINDOW + 1))


def test_a_wait_ends_at_the_groups_time_out(stream):
    with pytest.raises(LinkError, match=r"nothing has come for 0\.1 s"):
        stream.receive(timeout_s=0.1)


def test_like_interfaces_are_paired_and_an_odd_one_with_the_peers_first():
    def rails(host, *numbers):
        return [Interface(f"rail{n}", f"10.0.{n}.{host}", f"10.0.{n}.0/24") for n in numbers]

    six = Interface("rail9", "fd00::1", "fd00::/64")
    pairs = pair_up([*rails(1, 0, 1, 2), six], rails(2, 1, 0))

    assert [(a.name[-1], b.name[-1]) for a, b in pairs] == [("0", "0"), ("1", "1"), ("2", "1")]


@pytest.mark.parametrize(
    ("connections", "limited", "troubled"),
    [
        ([Work(600_000, 0.18)] * 18 + [Work(400_000, 0.19)] * 6, True, False),
        ([Work(50_000, 0.19)] * 24, True, False),
        ([Work(600_000, 0.18)] * 18 + [Work(30_000, 0.12)] * 6, True, True),
        ([Work(9_000_000, 0.03)] * 18 + [Work(0, 0.2)] * 6, False, True),
        ([Work(50_000, 0.004)] * 20 + [Work(0, 0.001)] * 4, False, False),
        ([], False, False),
    ],
    ids=["uneven hashes", "slow link", "slow path", "dead path", "short of CPU", "no connection"],
)
def test_a_probe_judges_a_link_by_its_connections(connections, limited, troubled):
    rate = rate_of(1, connections, elapsed_s=0.2)
    assert (rate.is_limited, rate.is_troubled) == (limited, troubled)


@pytest.mark.parametrize(
    ("kilobytes", "slow"),
    [
        ({16: 4, 32: 3, 49: 7, 82: 5, 114: 1, 934: 4}, 20),
        ({32: 15, 65: 7, 1787: 2}, 22),
        ({360: 10, 530: 7, 740: 5, 1706: 2}, 0),
        ({32: 7, 49: 10, 65: 4, 110: 3}, 0),
        ({0: 12, 16: 4, 49: 8}, 0),
    ],
    ids=["three slow spines", "and two quick connections", "healthy", "all slow", "a trickle"],
)
def test_slow_connections_are_counted_though_they_are_the_most(kilobytes, slow):
    """How many connections have carried each amount. The first four are rounded from the lab's."""
    connections = [Work(1000 * size, 0.145) for size in Counter(kilobytes).elements()]
    assert rate_of(1, connections, elapsed_s=0.15).slow_connections == slow
