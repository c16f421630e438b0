"""One end's messages in both directions. It makes sure that each is delivered once, and in order.

A message is cut into chunks, which any connection may carry. The sender keeps it until the peer has
consumed it, and sends again whatever went by a connection that died. The receiver drops repeats.
"""

import heapq
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, NamedTuple, TypeVar

CHUNK_BYTES = 1024 * 1024
OUTAGE_S = 30.0
"""How long a wait may go on with no connection at all."""

Stamp = TypeVar("Stamp")


class LinkError(RuntimeError):
    """A delegated link cannot go on."""


class Chunk(NamedTuple):
    message: int
    offset: int
    message_bytes: int

    @property
    def span(self) -> slice:
        return slice(self.offset, min(self.offset + CHUNK_BYTES, self.message_bytes))


class Outgoing(NamedTuple):
    """What a connection is to carry next."""

    consumed: int
    """How many of the peer's messages this end has consumed."""
    chunk: Chunk | None = None
    payload: memoryview = memoryview(b"")
    farewell: bool = False


@dataclass(eq=False)
class Line:
    """The mailbox's view of one connection."""

    carried: list[Chunk] = field(default_factory=list)


@dataclass
class _Incoming:
    data: memoryview
    missing: set[int]


class Mailbox(Generic[Stamp]):
    """All methods are safe from any thread."""

    def __init__(
        self,
        name: str,
        window: int,
        allocate: Callable[[int], memoryview],
        stamp: Callable[[], Stamp],
        timeout_s: float,
    ) -> None:
        self.name, self._window, self._timeout_s = name, window, timeout_s
        self._allocate, self._stamp = allocate, stamp
        lock = threading.RLock()
        self._news, self._work = threading.Condition(lock), threading.Condition(lock)

        self._lines: set[Line] = set()
        self._cut_off_at = time.monotonic()
        self._failure = ""
        self._leaving = False

        self._outgoing: dict[int, memoryview] = {}
        self._unsent: list[Chunk] = []
        self._posted = 0

        self._incoming: dict[int, _Incoming] = {}
        self._stamps: dict[int, Stamp] = {}
        self._consumed = self._told = 0

    # The stage's side.

    def await_room(self) -> None:
        self._await(lambda: len(self._outgoing) < self._window)

    def post(self, data: memoryview) -> None:
        with self._work:
            self._outgoing[self._posted] = data
            for offset in range(0, len(data), CHUNK_BYTES):
                heapq.heappush(self._unsent, Chunk(self._posted, offset, len(data)))
                self._work.notify()
            self._posted += 1

    @contextmanager
    def next_message(self) -> Iterator[tuple[memoryview, Stamp]]:
        """Its bytes, and when they were all in. Leaving the block makes room for another."""
        self._await(lambda: self._consumed in self._stamps)
        yield self._incoming[self._consumed].data, self._stamps[self._consumed]
        with self._work:
            del self._incoming[self._consumed], self._stamps[self._consumed]
            self._consumed += 1
            self._work.notify()

    def leave(self) -> None:
        """Wait until the peer has everything, or never will. Then bid it farewell."""

        def gone(message: int) -> bool:
            return message not in self._outgoing

        with suppress(LinkError):
            for message in list(self._outgoing):
                self._await(partial(gone, message), OUTAGE_S)
        with self._work:
            self._leaving = True
            self.fail("it is closed")

    def fail(self, reason: str) -> None:
        """End every wait, now and later."""
        with self._work:
            self._failure = self._failure or reason
            self._news.notify_all()
            self._work.notify_all()

    @property
    def ended(self) -> bool:
        return bool(self._failure)

    @property
    def lines(self) -> int:
        return len(self._lines)

    def await_line(self, timeout_s: float) -> bool:
        with self._news:
            return self._news.wait_for(lambda: bool(self._lines), timeout_s)

    # The connections' side.

    def open_line(self) -> Line:
        with self._news:
            self._lines.add(line := Line())
            self._told = -1
            self._news.notify_all()
            return line

    def drop_line(self, line: Line) -> None:
        with self._work:
            if line in self._lines:
                self._lines.remove(line)
                for chunk in line.carried:
                    heapq.heappush(self._unsent, chunk)
                self._told, self._cut_off_at = -1, time.monotonic()
                self._news.notify_all()
                self._work.notify_all()

    def next_outgoing(self, line: Line) -> Outgoing | None:
        """Waits for one. None once the line is dropped."""
        with self._work:
            while line in self._lines:
                if self._leaving:
                    return Outgoing(self._consumed, farewell=True)
                if self._unsent:
                    chunk = heapq.heappop(self._unsent)
                    if data := self._outgoing.get(chunk.message):
                        line.carried = [c for c in line.carried if c.message in self._outgoing]
                        line.carried.append(chunk)
                        self._told = self._consumed
                        return Outgoing(self._consumed, chunk, data[chunk.span])
                elif self._told != self._consumed:
                    self._told = self._consumed
                    return Outgoing(self._consumed)
                else:
                    self._work.wait()
            return None

    def peer_has_consumed(self, count: int) -> None:
        with self._news:
            for message in [message for message in self._outgoing if message < count]:
                del self._outgoing[message]
                self._news.notify_all()

    def place_for(self, chunk: Chunk) -> memoryview:
        """Where a chunk's bytes go. A repeat may land twice, which changes nothing."""
        with self._news:
            if chunk.message >= self._consumed + self._window:
                raise ConnectionAbortedError("the peer has overrun the window")
            if chunk.message < self._consumed:
                return memoryview(bytearray(chunk.span.stop - chunk.offset))
            if chunk.message not in self._incoming:
                offsets = set(range(0, chunk.message_bytes, CHUNK_BYTES))
                self._incoming[chunk.message] = _Incoming(
                    self._allocate(chunk.message_bytes), offsets
                )
            return self._incoming[chunk.message].data[chunk.span]

    def landed(self, chunk: Chunk) -> None:
        with self._news:
            if incoming := self._incoming.get(chunk.message):
                incoming.missing.discard(chunk.offset)
            # A message has arrived only once those before it have.
            while (following := self._consumed + len(self._stamps)) in self._incoming:
                if self._incoming[following].missing:
                    break
                self._stamps[following] = self._stamp()
                self._news.notify_all()

    def _await(self, ready: Callable[[], bool], timeout_s: float | None = None) -> None:
        """An outage counts only while someone waits, so one between steps does no harm."""
        began, timeout_s = time.monotonic(), timeout_s or self._timeout_s
        with self._news:
            while not ready():
                if self._failure:
                    raise LinkError(f"{self.name} has failed: {self._failure}")
                deadline, reason = began + timeout_s, f"nothing has come for {timeout_s:g} s"
                if not self._lines:
                    deadline = max(began, self._cut_off_at) + OUTAGE_S
                    reason = f"no interface has reached the peer for {OUTAGE_S:g} s"
                if not self._news.wait(deadline - time.monotonic()) and not ready():
                    self.fail(reason)
