"""The sockets of a stream, and the thread that serves them."""

import contextlib
import json
import os
import selectors
import socket
import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import NamedTuple

from paceline_torch._transport.interfaces import Interface
from paceline_torch._transport.window import Signals

SILENCE_S = 4
"""The kernel gives up on a connection whose peer acknowledges nothing for this long."""

# From Linux's tcp_info: rtt, total_retrans, min_rtt, delivered_ce and dsack_dups.
_SIGNALS = struct.Struct("68xI28xI44xI44xI16xI")
# And snd_mss, sacked, bytes_acked, busy_time and rwnd_limited.
_WORK = struct.Struct("16xI8xI88xQ40xQQ")


@dataclass(frozen=True)
class Offer:
    """Where a receiver can be reached, and the secrets by which both ends know each other."""

    listeners: list[tuple[Interface, int]]
    greeting: str
    answer: str

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str | bytes) -> "Offer":
        fields = json.loads(text)
        listeners = [(Interface(*interface), port) for interface, port in fields.pop("listeners")]
        return cls(listeners, **fields)


class EventLoop(ABC):
    """A daemon thread, which calls each ready socket's handler and then `_tend`."""

    def __init__(self, name: str) -> None:
        self.name, self.failure = name, ""
        self._selector = selectors.DefaultSelector()
        self._alarm = os.fdopen(os.eventfd(0, os.EFD_CLOEXEC), "r+b", buffering=0)
        self._selector.register(self._alarm, selectors.EVENT_READ, lambda: self._alarm.read(8))
        self._thread = threading.Thread(target=self._run, name="paceline-multipath", daemon=True)

    def fail(self, reason: str) -> None:
        """Ends every wait, now and later, and closes all connections."""
        self.failure = self.failure or reason
        self._wake()

    def abort(self) -> None:
        """Like `fail`, and returns once the sockets are closed and the thread has ended."""
        self.fail("it is closed")
        if self._thread is not threading.current_thread():  # a finalizer may run on any thread
            self._thread.join()
            self._alarm.close()

    @abstractmethod
    def _tend(self) -> float | None:
        """Returns how long it may be until the next call."""

    @abstractmethod
    def _shut_down(self) -> None: ...

    def _watch(self, own: socket.socket, events: int, handler: Callable[[], None]) -> None:
        is_known = own in self._selector.get_map()
        (self._selector.modify if is_known else self._selector.register)(own, events, handler)

    def _hang_up(self, own: socket.socket) -> None:
        self._selector.unregister(own)
        own.close()

    def _wake(self) -> None:
        with contextlib.suppress(ValueError):  # it is closed
            self._alarm.write(struct.pack("Q", 1))

    def _run(self) -> None:
        try:
            while not self.failure:
                timeout_s = self._tend()
                for key, _ in self._selector.select(0 if self.failure else timeout_s):
                    key.data()
        except Exception as error:  # such as no memory left to pin
            self.fail(f"{type(error).__name__}: {error}")
        finally:
            self._shut_down()
            self._selector.close()


def socket_on(interface: Interface) -> socket.socket:
    bound = socket.socket(socket.AF_INET6 if ":" in interface.address else socket.AF_INET)
    try:
        # Or routing might pick a dead interface in the same subnet. Before Linux 5.7 it needs root.
        with contextlib.suppress(PermissionError):
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.name.encode())
        bound.bind((interface.address, 0))
        tune(bound)
    except OSError:
        bound.close()
        raise
    return bound


def tune(own: socket.socket) -> None:
    """Signs of life come from the kernel, so a peer that is merely busy never looks dead."""
    own.setblocking(False)
    own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 1),
        (socket.TCP_KEEPINTVL, 1),
        (socket.TCP_USER_TIMEOUT, SILENCE_S * 1000),
    ):
        own.setsockopt(socket.IPPROTO_TCP, option, value)
    # BBR would pace each subflow by its own short bursts, and leave the window unused.
    if own.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
        with contextlib.suppress(OSError):
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def discard_unsent(own: socket.socket) -> None:
    """Closing then resets the connection, and spares a slow path what is still queued for it."""
    own.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


class Work(NamedTuple):
    """What a connection has done, by the kernel's count, which no lack of CPU distorts."""

    acknowledged_bytes: int
    """Those beyond a lost packet included."""
    busy_s: float
    """With something unacknowledged, from the handshake on, and not held up by a slow reader."""


def work_of(own: socket.socket, age_s: float, handshake_s: float) -> Work:
    """The kernel's busy time leaves out the handshake, which is long behind a full queue."""
    segment_bytes, selected, acknowledged, busy_us, unread_us = _unpack_info(own, _WORK)
    if not acknowledged:
        return Work(0, age_s)
    busy_s = handshake_s + (busy_us - unread_us) / 1e6
    return Work(acknowledged + selected * segment_bytes, busy_s)


def _unpack_info(own: socket.socket, fields: struct.Struct) -> tuple[int, ...]:
    info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, fields.size)
    return fields.unpack(info.ljust(fields.size, b"\0"))


def signals_of(own: socket.socket) -> Signals:
    rtt_us, repeats, least_us, marked, needless = _unpack_info(own, _SIGNALS)
    return Signals(rtt_us / 1e6, min(least_us, rtt_us) / 1e6, max(0, repeats - needless), marked)
