"""Makes a link's connections, over whichever interfaces work. One end listens, the other dials."""

import contextlib
import hmac
import itertools
import math
import secrets
import selectors
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from paceline_torch._delegation.interfaces import Interface

SILENCE_S = 4
"""The kernel gives up on a connection whose peer acknowledges nothing for this long."""

_HANDSHAKE_S = 2.0
_POLL_S = 0.2
_SECRET_BYTES = 16


@dataclass(frozen=True)
class Offer:
    """Where the listening end can be reached. Only its neighbour is told."""

    listeners: list[tuple[Interface, int]]
    greeting: str
    answer: str


class Connection(NamedTuple):
    socket: socket.socket
    interface: str
    """This end's."""
    route: tuple[str, str]
    """Both ends' addresses."""


class Connector(Protocol):
    connections: float
    """How many to keep open."""

    def attempts(self) -> Iterator[Connection | None]:
        """Tries for one more connection, for ever. Each try is brief, and None if it failed."""

    def close(self) -> None: ...


class Listener:
    connections = math.inf  # the dialler may notice a loss first

    def __init__(self, interfaces: list[Interface]) -> None:
        self._listeners = selectors.DefaultSelector()
        listeners = []
        for interface in interfaces:
            with contextlib.suppress(OSError):
                listener = _socket_on(interface)
                listener.listen()
                listener.setblocking(False)
                self._listeners.register(listener, selectors.EVENT_READ, (listener, interface))
                listeners.append((interface, listener.getsockname()[1]))
        self.offer = Offer(listeners, *(secrets.token_hex(_SECRET_BYTES) for _ in range(2)))

    def attempts(self) -> Iterator[Connection | None]:
        while True:
            for key, _ in self._listeners.select(_POLL_S):
                yield self._admit(*key.data)
            yield None

    def close(self) -> None:
        for key in list(self._listeners.get_map().values()):
            key.data[0].close()
        self._listeners.close()

    def _admit(self, listener: socket.socket, interface: Interface) -> Connection | None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_admitted:
            connection, (peer, *_) = listener.accept()
            unless_admitted.enter_context(connection)
            connection.settimeout(_HANDSHAKE_S)
            _hear(connection, self.offer.greeting)
            connection.sendall(self.offer.answer.encode())
            call = Connection(_watched(connection), interface.name, (interface.address, peer))
            unless_admitted.pop_all()
            return call
        return None


class Dialer:
    connections = 4.0

    def __init__(self, interfaces: list[Interface], offer: Offer) -> None:
        self._offer = offer
        routes = [(own, *listener) for listener in offer.listeners for own in interfaces]
        # On a fabric of rails, only like interfaces reach each other.
        self._routes = sorted(
            routes, key=lambda r: r[0].network != r[1].network and r[0].name != r[1].name
        )

    def attempts(self) -> Iterator[Connection | None]:
        for route in itertools.cycle(self._routes):
            while call := self._dial(*route):
                yield call
            yield None
        yield from itertools.repeat(None)  # there is no route at all

    def close(self) -> None:
        """It holds nothing between attempts."""

    def _dial(self, own: Interface, peer: Interface, port: int) -> Connection | None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_answered:
            connection = unless_answered.enter_context(_socket_on(own))
            connection.settimeout(_HANDSHAKE_S)
            connect(connection, (peer.address, port))
            connection.sendall(self._offer.greeting.encode())
            _hear(connection, self._offer.answer)
            call = Connection(_watched(connection), own.name, (own.address, peer.address))
            unless_answered.pop_all()
            return call
        return None


def connect(connection: socket.socket, address: tuple[str, int]) -> None:
    """The lab replaces this, to lead connections through a relay."""
    connection.connect(address)


def read_exactly(connection: socket.socket, into: memoryview) -> None:
    while into:
        if not (count := connection.recv_into(into, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError("the peer has closed the connection")
        into = into[count:]


def _hear(connection: socket.socket, secret: str) -> None:
    read_exactly(connection, heard := memoryview(bytearray(len(secret))))
    if not hmac.compare_digest(heard, secret.encode()):
        raise ConnectionRefusedError("it is not the neighbour")


def _socket_on(interface: Interface) -> socket.socket:
    bound = socket.socket(socket.AF_INET6 if ":" in interface.address else socket.AF_INET)
    try:
        # Or routing might pick a dead interface in the same subnet. Before Linux 5.7 it needs root.
        with contextlib.suppress(PermissionError):
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.name.encode())
        bound.bind((interface.address, 0))
    except OSError:
        bound.close()
        raise
    return bound


def _watched(connection: socket.socket) -> socket.socket:
    """Signs of life come from the kernel, so a peer that is merely busy never looks dead."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 1),
        (socket.TCP_KEEPINTVL, 1),
        (socket.TCP_USER_TIMEOUT, SILENCE_S * 1000),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection
