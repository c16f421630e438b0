"""Keeps a mailbox supplied with connections, and moves its parcels over them."""

import contextlib
import logging
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Any

from paceline_torch._delegation.mailbox import Chunk, Line, Mailbox
from paceline_torch._delegation.routes import SILENCE_S, Connection, Connector, read_exactly

log = logging.getLogger("paceline")

# The count consumed, whether this is a farewell, and a Chunk, which is all zeros if there is none.
_HEADER = struct.Struct("!Q?QQQ")
_RETRY_S = 0.05


class Channel:
    def __init__(self, mailbox: Mailbox[Any], connector: Connector) -> None:
        self._mailbox, self._connector = mailbox, connector
        self._calls: dict[Line, Connection] = {}
        self._routes: set[tuple[str, str]] = set()
        self._threads: list[threading.Thread] = []
        self._vacancy = threading.Event()
        self._supervisor = _start(self._stay_connected)

    @property
    def failed_over(self) -> bool:
        return len(self._routes) > 1

    @property
    def cut_off(self) -> bool:
        return not self._mailbox.lines

    def await_connection(self, timeout_s: float) -> bool:
        return self._mailbox.await_line(timeout_s)

    def close(self) -> None:
        """Waits until the peer has every message, or never will."""
        self._mailbox.leave()
        self._vacancy.set()
        self._supervisor.join()
        # The peer hangs up when it hears the farewell.
        deadline = time.monotonic() + SILENCE_S
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        for call in list(self._calls.values()):
            _hang_up(call.socket)
        for thread in self._threads:
            thread.join()

    def _stay_connected(self) -> None:
        """After a loss it starts again from the best route, which may not be the one that died."""
        mailbox, attempts = self._mailbox, self._connector.attempts()
        with contextlib.closing(self._connector):
            while not mailbox.ended:
                if mailbox.lines >= self._connector.connections:
                    self._vacancy.wait()
                    self._vacancy.clear()
                    attempts = self._connector.attempts()
                elif call := next(attempts):
                    self._serve(call)
                else:
                    time.sleep(_RETRY_S)

    def _serve(self, call: Connection) -> None:
        if self._routes and call.route not in self._routes:
            log.warning("Failing over: %s now goes through %s.", self._mailbox.name, call.interface)
        self._routes.add(call.route)
        line = self._mailbox.open_line()
        self._calls[line] = call
        alive = filter(threading.Thread.is_alive, self._threads)
        self._threads = [*alive, _start(lambda: self._converse(line, call.socket))]

    def _converse(self, line: Line, connection: socket.socket) -> None:
        writer = _start(lambda: self._until_lost(self._write, line, connection))
        self._until_lost(self._read, line, connection)
        writer.join()
        del self._calls[line]
        connection.close()
        self._vacancy.set()

    def _until_lost(
        self, work: Callable[[Line, socket.socket], None], line: Line, connection: socket.socket
    ) -> None:
        try:
            work(line, connection)
        except Exception as error:
            if not isinstance(error, OSError):  # such as no memory left to pin
                self._mailbox.fail(str(error))
            self._mailbox.drop_line(line)
            _hang_up(connection)

    def _write(self, line: Line, connection: socket.socket) -> None:
        while outgoing := self._mailbox.next_outgoing(line):
            header = _HEADER.pack(
                outgoing.consumed, outgoing.farewell, *(outgoing.chunk or (0, 0, 0))
            )
            connection.sendall(header, socket.MSG_MORE if outgoing.payload else 0)
            connection.sendall(outgoing.payload)
            if outgoing.farewell:
                return
            del outgoing  # or its message would live until the next

    def _read(self, _: Line, connection: socket.socket) -> None:
        header = memoryview(bytearray(_HEADER.size))
        while True:
            read_exactly(connection, header)
            consumed, farewell, *place = _HEADER.unpack(header)
            self._mailbox.peer_has_consumed(consumed)
            if farewell:
                self._mailbox.fail("the peer has closed it")
                raise ConnectionAbortedError
            if (chunk := Chunk(*place)).message_bytes:
                read_exactly(connection, self._mailbox.place_for(chunk))
                self._mailbox.landed(chunk)


def _start(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="paceline-delegate", daemon=True)
    thread.start()
    return thread


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
