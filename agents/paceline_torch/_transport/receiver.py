"""The end of a stream that listens, and hands over whole messages in order."""

import contextlib
import math
import queue
import secrets
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Generic, TypeVar

from paceline_torch._transport import sockets
from paceline_torch._transport.frames import PEER_HAS_LEFT, FrameError, LinkError
from paceline_torch._transport.inbox import Inbox, Parser
from paceline_torch._transport.interfaces import Interface
from paceline_torch._transport.sockets import EventLoop, Offer
from paceline_torch._transport.window import SUBFLOWS

Stamp = TypeVar("Stamp")

MOST_CONNECTIONS = 4 * SUBFLOWS
_SECRET_BYTES = 16
_CHECK_EVERY_S = 0.2
_REDIAL_S = 5.0
"""A peer that is alive replaces a closed connection well within this time."""


class Receiver(EventLoop, Generic[Stamp]):
    def __init__(
        self,
        name: str,
        interfaces: Sequence[Interface],
        most_messages: int,
        allocate: Callable[[int], memoryview],
        stamp: Callable[[], Stamp],
    ) -> None:
        super().__init__(name)
        self._arrivals = queue.SimpleQueue[tuple[memoryview, Stamp]]()
        self._landed = landed = deque[tuple[memoryview, Stamp]]()
        """Whole messages, until their last chunk has been acknowledged."""
        self._inbox = Inbox(most_messages, allocate, lambda data: landed.append((data, stamp())))
        self._listeners: list[socket.socket] = []
        self._parsers: dict[socket.socket, Parser] = {}
        """The one that was heard last comes last."""
        self._hung_up_at = math.inf
        """When the peer last closed a connection, unless it has opened another since."""
        self.offer = Offer([], *(secrets.token_hex(_SECRET_BYTES) for _ in range(2)))
        for interface in interfaces:
            with contextlib.suppress(OSError):
                self._listeners.append(listener := sockets.socket_on(interface))
                listener.listen(MOST_CONNECTIONS)
                self._watch(listener, selectors.EVENT_READ, partial(self._accept, listener))
                self.offer.listeners.append((interface, listener.getsockname()[1]))
        self._thread.start()

    @contextlib.contextmanager
    def next_message(self, timeout_s: float) -> Iterator[tuple[memoryview, Stamp]]:
        """Its bytes, and when they were all in. Leaving the block makes room for another."""
        yield self._await_arrival(timeout_s)
        self._inbox.consumed += 1
        if self._inbox.owes_credit:
            self._wake()

    def _await_arrival(self, timeout_s: float) -> tuple[memoryview, Stamp]:
        """Waits through any outage until the time-out, but not for a peer that has left."""
        deadline = time.monotonic() + timeout_s
        while True:
            if self._inbox.has_ended or self._peer_has_died():
                self.fail(PEER_HAS_LEFT)
            failure = self.failure
            with contextlib.suppress(queue.Empty):
                return self._arrivals.get(timeout=0 if failure else _CHECK_EVERY_S)
            if failure:
                raise LinkError(f"{self.name} has failed: {failure}")
            if time.monotonic() > deadline:
                self.fail(f"nothing has come for {timeout_s:g} s")

    def _peer_has_died(self) -> bool:
        """A dead peer's kernel closes all its connections. In an outage they only fall silent."""
        return time.monotonic() - self._hung_up_at > _REDIAL_S and not self._authenticated()

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            own, _ = listener.accept()
            sockets.tune(own)
            greeting, answer = self.offer.greeting.encode(), self.offer.answer.encode()
            self._parsers[own] = Parser(self._inbox, greeting, answer)
            self._watch(own, selectors.EVENT_READ, partial(self._read, own))

    def _read(self, own: socket.socket) -> None:
        parser = self._parsers[own]
        is_new = not parser.is_authenticated
        try:
            reply = b""
            while not reply:
                if not (count := own.recv_into(parser.buffer())):
                    if parser.is_authenticated:
                        self._hung_up_at = time.monotonic()
                    raise ConnectionResetError
                reply = parser.advance(count)
            own.sendall(reply)
            self._parsers[own] = self._parsers.pop(own)
            if is_new:
                self._hung_up_at = math.inf
        except BlockingIOError:
            if reply:  # the peer reads no acknowledgements
                self._drop(own)
        except (OSError, FrameError):
            self._drop(own)
        # Only now, since the process may end as soon as it has its last message.
        while self._landed:
            self._arrivals.put(self._landed.popleft())

    def _tend(self) -> None:
        while len(self._parsers) > MOST_CONNECTIONS:  # strangers go first
            self._drop(min(self._parsers, key=lambda own: self._parsers[own].is_authenticated))
        if self._inbox.owes_credit and (known := self._authenticated()):
            with contextlib.suppress(OSError):  # the sender will ask
                known[-1].sendall(self._inbox.ack(answers=False))

    def _authenticated(self) -> list[socket.socket]:
        return [own for own, parser in self._parsers.copy().items() if parser.is_authenticated]

    def _drop(self, own: socket.socket) -> None:
        del self._parsers[own]
        self._hang_up(own)

    def _shut_down(self) -> None:
        for own in *self._listeners, *self._parsers:
            own.close()
