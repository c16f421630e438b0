"""The end of a stream that dials. It keeps its subflows open, and reopens those that are bad."""

import contextlib
import hmac
import logging
import math
import random
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from paceline_torch._transport import sockets
from paceline_torch._transport.frames import (
    ACK,
    FAREWELL,
    HEADER,
    MAX_MESSAGE_BYTES,
    PEER_HAS_LEFT,
    FrameError,
    LinkError,
)
from paceline_torch._transport.interfaces import Interface, pair_up
from paceline_torch._transport.scheduler import Scheduler, Subflow
from paceline_torch._transport.sockets import EventLoop, Offer, Work
from paceline_torch._transport.window import SUBFLOWS

log = logging.getLogger("paceline")

# A new subflow learns the least round trip afresh, and may find a path that has been mended.
_LIFETIME_S = 30.0
_LEAST_HANDSHAKE_S, _TEND_EVERY_S = 0.2, 0.05
_PAUSE_A_FAILURE_S, _FAILURES_FADE_S = 0.01, 10.0
_MOST_BUFFERS = _MOST_REMEMBERED = 512

_dice = random.Random()  # the job's own generator must not move


@dataclass(eq=False)
class _Route:
    own: Interface
    address: tuple[str, int]
    wanted: int
    connections: int = 0
    heard_at: float = 0.0
    failures: float = 0.0
    failed_at: float = 0.0
    dial_at: float = 0.0


@dataclass(eq=False)
class _Connection:
    socket: socket.socket
    route: _Route
    dialled_at: float
    expires_at: float
    unsent: deque[memoryview]
    unread: bytearray = field(default_factory=bytearray)
    events: int = 0
    is_established: bool = False
    handshake_s: float = 0.0
    subflow: Subflow | None = None
    """Once the peer has answered."""


class Sender(EventLoop):
    def __init__(
        self, name: str, interfaces: Sequence[Interface], offer: Offer, most_messages: int
    ) -> None:
        super().__init__(name)
        ports, pairs = dict(offer.listeners), pair_up(interfaces, [i for i, _ in offer.listeners])
        self._routes = [
            _Route(own, (peer.address, ports[peer]), wanted=max(2, SUBFLOWS // len(pairs)))
            for own, peer in pairs
        ]
        """The first is the one that the job's own transport takes."""
        self._offer, self._most_messages = offer, most_messages
        self.scheduler = Scheduler(most_messages)
        self._connections: set[_Connection] = set()
        self._carriers: dict[Subflow, _Connection] = {}
        self._posts, self._posted = deque[memoryview](), 0
        self._news = threading.Condition()
        self._review_at = 0.0
        self.work_done = deque[Work](maxlen=_MOST_REMEMBERED)
        """By the latest connections on the first route that have ended."""
        self.acknowledged_bytes = 0
        """What the peer's kernel has taken over all connections that have ended."""
        self.keeps_bad_subflows = False
        """Set for a probe, which is to count them."""
        self._says_farewell = True
        self.failed_over = False
        """The first route has fallen silent while another worked."""
        self._thread.start()

    @property
    def is_connected(self) -> bool:
        return bool(self._carriers)

    def await_connection(self, timeout_s: float) -> bool:
        with self._news:
            self._news.wait_for(lambda: self.is_connected or self.failure, timeout_s)
        return self.is_connected

    def await_room(self, timeout_s: float) -> None:
        self._await(lambda: self._posted - self.scheduler.consumed < self._most_messages, timeout_s)

    def post(self, data: memoryview) -> None:
        """Queues a message, once `await_room` has returned. Its bytes must not change any more."""
        if not 0 < len(data) <= MAX_MESSAGE_BYTES:
            raise LinkError(f"{self.name} cannot carry a message of {len(data)} bytes")
        self._posts.append(data)
        self._posted += 1
        self._wake()

    def flush(self, timeout_s: float) -> None:
        """Waits until the peer has every message, so that this process may end.

        A peer that has left counts as served. It may have had all that it needed, and have ended
        before its acknowledgement was out. If it has died, the next wait for it fails.
        """

        def is_through() -> bool:
            is_drained = self.scheduler.posted == self._posted and self.scheduler.is_drained
            return is_drained or self.failure == PEER_HAS_LEFT

        self._await(is_through, timeout_s)

    def reset(self) -> None:
        """Like `abort`, and what the kernel still holds is not sent."""
        self._says_farewell = False
        self.abort()

    def _await(self, is_ready: Callable[[], bool], timeout_s: float) -> None:
        """Waits through any outage until the time-out, but not for a peer that has left."""
        deadline = time.monotonic() + timeout_s
        with self._news:
            while not is_ready():
                if self.failure:
                    raise LinkError(f"{self.name} has failed: {self.failure}")
                if time.monotonic() > deadline:
                    self.fail(f"the peer has taken nothing for {timeout_s:g} s")
                self._news.wait(_TEND_EVERY_S)

    def _tend(self) -> float | None:
        scheduler = self.scheduler
        while self._posts:
            scheduler.post(self._posts.popleft())
        if (now := time.monotonic()) >= self._review_at:
            self._review(now)
            self._review_at = now + min(scheduler.late_s, _TEND_EVERY_S)
        while transmission := scheduler.next_transmission(time.monotonic()):
            subflow, chunk, payload = transmission
            connection = self._carriers[subflow]
            connection.unsent.append(memoryview(HEADER.pack(*chunk)))
            connection.unsent.extend(filter(None, [payload]))
            self._guarded(self._write, connection)
        if not scheduler.is_drained:
            return min(scheduler.late_s / 2, _TEND_EVERY_S)
        is_short = len(self._carriers) < sum(route.wanted for route in self._routes)
        return _TEND_EVERY_S if is_short or scheduler.awaits_credit else None

    def _review(self, now: float) -> None:
        heard_at = max((route.heard_at for route in self._routes), default=0.0)
        patience_s = max(self.scheduler.stalled_s, _LEAST_HANDSHAKE_S)
        for each in list(self._connections):
            if not (subflow := each.subflow):
                if each.dialled_at < min(heard_at, now - patience_s):
                    self._give_up(each, now)
            elif self.scheduler.is_bad(subflow) and not self.keeps_bad_subflows:
                self._give_up(each, now)
            elif heard_at > each.expires_at and not subflow.in_flight and len(self._carriers) > 1:
                self._close(each)
                break  # one at a time, since all expire together in a long pause
        for route in self._routes:
            while route.connections < route.wanted and now >= route.dial_at:
                self._dial(route, now)

    def _dial(self, route: _Route, now: float) -> None:
        try:
            own = sockets.socket_on(route.own)
        except OSError:
            _note_failure(route, now)
            return
        greeting = deque([memoryview(self._offer.greeting.encode())])
        expires_at = now + _LIFETIME_S * _dice.uniform(0.5, 1.5)
        self._connections.add(connection := _Connection(own, route, now, expires_at, greeting))
        route.connections += 1
        route.dial_at = now + _PAUSE_A_FAILURE_S * int(route.failures)
        own.connect_ex(route.address)  # a failure shows when the greeting is sent
        self._await_events(connection)

    def _serve(self, connection: _Connection) -> None:
        self._write(connection)
        with contextlib.suppress(BlockingIOError):
            if not (data := connection.socket.recv(4096)):
                raise ConnectionResetError
            connection.unread += data
            self._read(connection, time.monotonic())

    def _write(self, connection: _Connection) -> None:
        unsent = connection.unsent
        with contextlib.suppress(BlockingIOError):
            sent = connection.socket.sendmsg(list(unsent)[:_MOST_BUFFERS]) if unsent else 0
            if not connection.is_established:
                connection.is_established = True
                connection.handshake_s = sockets.signals_of(connection.socket).rtt_s
            while unsent and sent >= len(unsent[0]):
                sent -= len(unsent.popleft())
            if sent:
                unsent[0] = unsent[0][sent:]
        self._await_events(connection)

    def _read(self, connection: _Connection, now: float) -> None:
        unread, answer, scheduler = connection.unread, self._offer.answer.encode(), self.scheduler
        if not connection.subflow:
            if len(unread) < len(answer):
                return
            if not hmac.compare_digest(unread[: len(answer)], answer):
                raise FrameError("it does not know the secret")
            del unread[: len(answer)]
            connection.subflow = Subflow()
            self._carriers[connection.subflow] = connection
            scheduler.subflows.append(connection.subflow)
        connection.route.heard_at, signals = now, sockets.signals_of(connection.socket)
        before = scheduler.consumed
        while len(unread) >= ACK.size:
            answers, consumed = ACK.unpack_from(unread)
            del unread[: ACK.size]
            scheduler.consumed = max(scheduler.consumed, consumed)
            if answers:
                scheduler.acknowledge(connection.subflow, signals, now)
        if scheduler.is_drained or scheduler.consumed > before:
            with self._news:
                self._news.notify_all()

    def _await_events(self, connection: _Connection) -> None:
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if connection.unsent else 0)
        if events != connection.events:
            connection.events = events
            self._watch(connection.socket, events, partial(self._guarded, self._serve, connection))

    def _guarded(self, work: Callable[[_Connection], None], connection: _Connection) -> None:
        try:
            work(connection)
        except (OSError, FrameError) as error:
            self._give_up(connection, time.monotonic())
            # Its listener lasts as long as it does.
            has_left = isinstance(error, ConnectionRefusedError) and connection.route.heard_at
            if has_left and not self._carriers:
                self.fail(PEER_HAS_LEFT)

    def _give_up(self, connection: _Connection, now: float) -> None:
        route, subflow = connection.route, connection.subflow
        if route is self._routes[0]:
            asked_at = subflow.in_flight[0][1] if subflow and subflow.in_flight else math.inf
            asked_at = asked_at if subflow else connection.dialled_at
            if route.heard_at < asked_at < max(other.heard_at for other in self._routes):
                if not self.failed_over:
                    log.warning("Failing over: %s goes on without %s.", self.name, route.own.name)
                self.failed_over = True
        _note_failure(route, now)
        self._close(connection)

    def _close(self, connection: _Connection) -> None:
        self._note_work(connection)
        self._connections.remove(connection)
        connection.route.connections -= 1
        if connection.subflow:
            del self._carriers[connection.subflow]
            self.scheduler.remove(connection.subflow)
        sockets.discard_unsent(connection.socket)
        self._hang_up(connection.socket)

    def _note_work(self, connection: _Connection) -> None:
        age_s = time.monotonic() - connection.dialled_at
        work = sockets.work_of(connection.socket, age_s, connection.handshake_s)
        self.acknowledged_bytes += work.acknowledged_bytes
        if connection.route is self._routes[0]:
            self.work_done.append(work)

    def _shut_down(self) -> None:
        for connection in self._connections:
            self._note_work(connection)
            with connection.socket as own, contextlib.suppress(OSError):
                # Unlike a reset, a farewell tells the peer that no new connection will come.
                if self._says_farewell and connection.subflow and not connection.unsent:
                    own.send(HEADER.pack(*FAREWELL))
                else:
                    sockets.discard_unsent(own)
        self._carriers.clear()
        self._connections.clear()


def _note_failure(route: _Route, now: float) -> None:
    """The more have failed lately, the less often a route is dialled."""
    route.failures = 1 + route.failures * math.exp((route.failed_at - now) / _FAILURES_FADE_S)
    route.failed_at = now
    route.dial_at = max(route.dial_at, now + _PAUSE_A_FAILURE_S * route.failures)
