"""The multipath transport's logic, over a made-up network, and its parser."""

import heapq
import itertools
import mmap
import random
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline_torch._transport.frames import ACK, BLOCK_BYTES, HEADER, FrameError
from paceline_torch._transport.inbox import Inbox, Parser
from paceline_torch._transport.scheduler import Scheduler, Subflow
from paceline_torch._transport.window import Signals, Window

GREETING, ANSWER, MOST_MESSAGES = b"hello", b"welcome", 3


def feed(parser, data):
    replies = []
    while data:
        count = min(len(data), len(buffer := parser.buffer()))
        buffer[:count], data = data[:count], data[count:]
        replies += filter(None, [parser.advance(count)])
    return replies


class Network:
    """Each subflow is in order, with a delay of its own. Any may be reset or fall silent."""

    def __init__(self, dice, trouble):
        self.dice, self.trouble, self.now = dice, trouble, 1.0
        self.scheduler, self.delivered, self.allocated = Scheduler(MOST_MESSAGES), [], 0
        self.inbox = Inbox(MOST_MESSAGES, self._allocate, self.delivered.append)
        self.parsers, self.delays, self.due = {}, {}, {}
        self.events, self.numbers = [], itertools.count()
        for _ in range(6):
            self._open()

    def tick(self):
        scheduler, dice = self.scheduler, self.dice
        self.now += 0.002
        while sent := scheduler.next_transmission(self.now):
            frame = HEADER.pack(*sent.chunk) + sent.payload
            cut = dice.randrange(len(frame))
            for part in frame[:cut], frame[cut:]:
                self._later(sent.subflow, self._arrive, part)
        while self.events and self.events[0][0] <= self.now:
            _, _, subflow, handle, data = heapq.heappop(self.events)
            handle(subflow, data)
        victim, luck = dice.choice(scheduler.subflows), dice.random()
        if luck < self.trouble / 2 and sum(d < 1 for d in self.delays.values()) > 1:
            self.delays[victim] = 10**6
        for subflow in list(scheduler.subflows):
            if scheduler.is_bad(subflow) or (subflow is victim and luck > 1 - self.trouble):
                scheduler.remove(subflow)
                del self.delays[subflow]
                self._open()

    def _open(self):
        self.scheduler.subflows.append(subflow := Subflow())
        self.parsers[subflow] = Parser(self.inbox, GREETING, ANSWER)
        assert feed(self.parsers[subflow], GREETING) == [ANSWER]
        self.delays[subflow] = self.dice.choice([0.001, 0.001, 0.004, 0.03])

    def _later(self, subflow, handle, data):
        if subflow in self.delays:
            at = self.due[subflow] = max(self.due.get(subflow, 0), self.now + self.delays[subflow])
            heapq.heappush(self.events, (at, next(self.numbers), subflow, handle, data))

    def _arrive(self, subflow, data):
        """Also from one that the sender has given up, as a duplicate."""
        for reply in feed(self.parsers[subflow], data):
            self._later(subflow, self._acknowledge, reply)

    def _acknowledge(self, subflow, reply):
        if subflow in self.delays:
            self.scheduler.consumed = max(self.scheduler.consumed, ACK.unpack(reply)[1])
            self.scheduler.acknowledge(subflow, Signals(), self.now)

    def _allocate(self, size):
        self.allocated += 1
        assert self.allocated - self.inbox.consumed <= MOST_MESSAGES
        return memoryview(bytearray(size))


@settings(max_examples=40)
@given(seed=st.integers(0, 2**32), trouble=st.sampled_from([0, 0.02, 0.2]))
def test_each_message_comes_once_and_in_order_through_loss_repeats_and_resets(seed, trouble):
    dice = random.Random(seed)
    sizes = 1, BLOCK_BYTES, BLOCK_BYTES + 1, 150_000
    messages = [dice.randbytes(dice.choice(sizes)) for _ in range(12)]
    network, unsent, taken = Network(dice, trouble), messages[::-1], []

    while len(taken) < len(messages) or not network.scheduler.is_drained:
        assert network.now < 60, "it hangs"
        if unsent and not network.scheduler.awaits_credit:
            network.scheduler.post(memoryview(unsent.pop()))
        if len(network.delivered) > len(taken) and dice.random() < 0.3:
            data = network.delivered[len(taken)]
            taken.append(bytes(data))
            data[:] = bytes(len(data))
            network.inbox.consumed += 1
        network.tick()

    assert taken == messages
    assert all(data == bytes(len(data)) for data in network.delivered), "a late copy has landed"


NUMBERS = st.sampled_from([0, 1, 2, 3, BLOCK_BYTES, 2 * BLOCK_BYTES, 2**32 - 1])
FRAMES = st.builds(HEADER.pack, NUMBERS, NUMBERS | st.just(2**64 - 1), NUMBERS, NUMBERS)


@settings(max_examples=400)
@given(st.booleans(), st.lists(FRAMES | st.binary(max_size=40) | st.just(bytes(BLOCK_BYTES))))
def test_no_bytes_get_past_the_parser_but_as_a_frame_error(knows_secret, parts):
    sizes = []

    def allocate(size):
        sizes.append(size)
        return memoryview(mmap.mmap(-1, size))

    parser = Parser(Inbox(MOST_MESSAGES, allocate, id), GREETING, ANSWER)
    with suppress(FrameError):
        feed(parser, (GREETING if knows_secret else b"hullo") + b"".join(parts))

    assert len(sizes) <= MOST_MESSAGES * knows_secret
    assert parser.is_authenticated == knows_secret


@pytest.mark.parametrize("signals", [Signals(marked=1), Signals(retransmitted=1)])
def test_a_subflow_that_is_marked_or_loses_packets_sits_out_a_turn(signals):
    scheduler, (bad, good) = Scheduler(8), (Subflow(), Subflow())
    scheduler.subflows += bad, good
    turns = []
    for now in range(1, 5):
        scheduler.post(memoryview(b"x"))
        turns.append(subflow := scheduler.next_transmission(now / 1e4).subflow)
        scheduler.acknowledge(subflow, signals if subflow is bad else Signals(), now / 1e4)

    assert turns[:3] == [bad, good, good]


def test_the_window_grows_with_no_queue_halves_under_a_long_one_and_minds_no_single_path():
    window, empty, long = Window(), Signals(0.001, 0.001), Signals(0.1, 0.001)
    least = window.bytes
    for _ in range(100):
        window.update(BLOCK_BYTES, empty, may_grow=True, now=0)
    assert (grown := window.bytes) == least + 100 * BLOCK_BYTES

    window.update(BLOCK_BYTES, long, may_grow=True, now=1)
    assert window.bytes == grown
    for _ in range(100):
        window.update(BLOCK_BYTES, long, may_grow=True, now=1)
    assert grown / 2 <= window.bytes < grown
    for now in range(2, 9):
        window.update(BLOCK_BYTES, long, may_grow=True, now=now)
    assert window.bytes == least
