"""One node's connections to the aggregators, and the streaming of a bucket through them."""

import itertools
import select
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

from paceline.wire.directive import Endpoint
from paceline.wire.frames import (
    MAX_WINDOW,
    MESSAGE_BYTES,
    Frame,
    FrameError,
    FrameSocket,
    Hello,
    Kind,
)
from paceline_torch._plugins.routes.reduction.fixed_point import BLOCK, INTEGERS

_CONNECT_S = 2.0
_LONGEST_POLL_S = 60.0

Codec = Callable[[slice, torch.Tensor], None]
"""Takes a range of blocks, and the integers of their message."""


class AggregatorLost(Exception):
    """The message names it, and says why."""


class Aggregators:
    def __init__(self, endpoints: Sequence[Endpoint], hello: Hello, stall_s: float) -> None:
        self._stall_s = stall_s
        self._blocks_a_message = MESSAGE_BYTES * 8 // (hello.bits * BLOCK)
        self._lines: list[_Line] = []
        deadline = time.monotonic() + _CONNECT_S
        try:
            for endpoint in endpoints:
                self._lines.append(_Line(endpoint, hello, deadline))
        except AggregatorLost:
            self.close()
            raise
        # The same on every node, with each aggregator's turns evenly spread.
        turns = sorted(
            ((turn + 0.5) / endpoint.share, index)
            for index, endpoint in enumerate(endpoints)
            for turn in range(endpoint.share)
        )
        self._turns = itertools.cycle([self._lines[index] for _, index in turns])

    def sum(self, blocks: int, encode: Codec, decode: Codec) -> None:
        """A message is encoded just before it leaves, so that work overlaps the transfer."""
        size = self._blocks_a_message
        spans = (slice(start, min(start + size, blocks)) for start in range(0, blocks, size))
        unsent = deque(zip(spans, self._turns, strict=False))
        deadline = time.monotonic() + self._stall_s
        while True:
            while unsent and unsent[0][1].has_credit:
                span, line = unsent.popleft()
                line.send(span, encode)
            if not (busy := [line for line in self._lines if line.awaited]):
                return
            if sum(line.advance(decode) for line in _ready(busy, deadline)):
                deadline = time.monotonic() + self._stall_s
            elif time.monotonic() >= deadline:
                raise AggregatorLost(f"{busy[0].name}: no sum has come for {self._stall_s:g} s")

    def interrupt(self) -> None:
        """Makes `sum` raise AggregatorLost, on whichever thread it runs."""
        for line in self._lines:
            with suppress(OSError):
                line.frames.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for line in self._lines:
            line.frames.socket.close()


class _Line:
    def __init__(self, endpoint: Endpoint, hello: Hello, deadline: float) -> None:
        self.name = f"the aggregator at {endpoint.address}:{endpoint.port}"
        self.awaited = deque[slice]()
        self._sent, self._block_bytes = 0, BLOCK * hello.bits // 8
        with self._blamed():
            patience = max(0.001, deadline - time.monotonic())
            connection = socket.create_connection((endpoint.address, endpoint.port), patience)
            try:
                self.frames = FrameSocket(connection, MESSAGE_BYTES)
                self._window = self._greet(hello, deadline)
            except BaseException:
                connection.close()
                raise

        def as_blocks(buffer: memoryview) -> torch.Tensor:
            return torch.frombuffer(buffer, dtype=INTEGERS[hello.bits]).view(-1, BLOCK)

        buffers = (memoryview(bytearray(MESSAGE_BYTES)) for _ in range(self._window))
        self._outgoing = [(buffer, as_blocks(buffer)) for buffer in buffers]
        self._incoming = as_blocks(self.frames.payload)

    @property
    def has_credit(self) -> bool:
        return len(self.awaited) < self._window

    def send(self, span: slice, encode: Codec) -> None:
        buffer, integers = self._outgoing[self._sent % self._window]
        count = span.stop - span.start
        encode(span, integers[:count])
        self.frames.queue(Kind.DATA, self._sent, buffer[: count * self._block_bytes])
        self.awaited.append(span)
        self._sent += 1
        with self._blamed():
            self.frames.flush()

    def advance(self, decode: Codec) -> int:
        """Returns how many sums have come."""
        before = len(self.awaited)
        with self._blamed():
            while frame := self._read():
                count = self.awaited[0].stop - self.awaited[0].start if self.awaited else None
                due = Kind.SUM, self._sent - len(self.awaited), count and count * self._block_bytes
                if frame != due:
                    raise FrameError("it sent something other than the next sum")
                decode(self.awaited.popleft(), self._incoming[:count])
            self.frames.flush()
        return before - len(self.awaited)

    def _greet(self, hello: Hello, deadline: float) -> int:
        self.frames.queue(Kind.HELLO, 0, hello.encode())
        self.frames.flush()
        while not (frame := self._read()):
            if not _ready([self], deadline):
                raise TimeoutError("it does not answer")
        if frame.kind != Kind.WELCOME or not 1 <= frame.number <= MAX_WINDOW:
            raise FrameError("it did not answer as an aggregator does")
        return frame.number

    def _read(self) -> Frame | None:
        frame = self.frames.read()
        if frame and frame.kind == Kind.GOODBYE:
            raise FrameError(bytes(self.frames.payload[: frame.size]).decode(errors="replace"))
        return frame

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, FrameError) as error:
            why = getattr(error, "strerror", None) or error
            raise AggregatorLost(f"{self.name}: {why}") from None


def _ready(lines: Sequence[_Line], deadline: float) -> list[_Line]:
    poll = select.poll()
    for line in lines:
        poll.register(line.frames.socket, select.POLLIN | select.POLLOUT * line.frames.has_unsent)
    wait_s = min(max(0.0, deadline - time.monotonic()), _LONGEST_POLL_S)
    events = dict(poll.poll(1000 * wait_s))
    return [line for line in lines if line.frames.socket.fileno() in events]
