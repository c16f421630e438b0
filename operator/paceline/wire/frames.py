"""Process to aggregator, and back: frames over TCP, which keeps its own reliability.

    process     HELLO                DATA 0, DATA 1, ...
    aggregator         WELCOME            SUM 0, SUM 1, ...     GOODBYE, with a reason

WELCOME's number is the window: DATA n may be sent once SUM n - window has arrived. DATA and SUM
hold little-endian integers.
"""

import json
import socket
import struct
from collections import deque
from dataclasses import asdict, dataclass
from enum import IntEnum
from typing import NamedTuple

MESSAGE_BYTES = 128 * 1024
TEXT_BYTES = 1024
MAX_WINDOW = 256

HEADER = struct.Struct("<3sBIQ")
MAGIC = b"PL\x01"


class Kind(IntEnum):
    HELLO = 1
    WELCOME = 2
    DATA = 3
    SUM = 4
    GOODBYE = 5


class FrameError(ValueError):
    pass


class OversizedFrame(FrameError):
    pass


class Frame(NamedTuple):
    kind: int
    number: int
    size: int


@dataclass(frozen=True, kw_only=True)
class Hello:
    ticket: str
    generation: int
    """Of the directive. A job's later session replaces its earlier one."""
    seat: int
    bits: int

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, payload: bytes) -> "Hello":
        try:
            match json.loads(payload):
                case {"ticket": str(t), "generation": int(g), "seat": int(s), "bits": int(b)}:
                    if b in (16, 32):
                        return cls(ticket=t, generation=g, seat=s, bits=b)
        except (ValueError, RecursionError):
            pass
        raise FrameError("the greeting cannot be read")


class FrameSocket:
    """Never blocks, and copies nothing. It reads into one buffer, and sends from the caller's."""

    def __init__(self, connection: socket.socket, capacity: int) -> None:
        self.socket = connection
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # With data both ways, acknowledgements queue, and BBR halves the rate. Credits already
        # keep the queues short, and Reno is the one algorithm that every process may choose.
        if connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        self.payload = memoryview(bytearray(capacity))
        """The last frame's, until the next is read."""
        self.frames_sent = 0
        self._header = memoryview(bytearray(HEADER.size))
        self._header_read = self._payload_read = 0
        self._frame: Frame | None = None
        self._wakes_at = 1
        self._unsent = deque[list[bytes | memoryview]]()

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def read(self) -> Frame | None:
        """The next frame, if all of it has come. Raises FrameError, EOFError or OSError."""
        try:
            frame = self._frame = self._frame or self._read_header()
            while self._payload_read < frame.size:
                # The next header comes in the same call, if it is there.
                rest = self.payload[self._payload_read : frame.size]
                count = _some(self.socket.recvmsg_into([rest, self._header])[0])
                self._payload_read += min(count, len(rest))
                self._header_read = max(0, count - len(rest))
        except BlockingIOError:
            self._wake_at(self._frame.size - self._payload_read if self._frame else 1)
            return None
        self._frame, self._payload_read = None, 0
        return frame

    def queue(self, kind: Kind, number: int, payload: bytes | memoryview = b"") -> None:
        """The payload must stay as it is until it has been sent."""
        self._unsent.append([HEADER.pack(MAGIC, kind, len(payload), number), payload])

    def flush(self) -> None:
        """Send as much as the kernel will take. Raises OSError."""
        while self._unsent:
            header, payload = parts = self._unsent[0]
            try:
                count = self.socket.sendmsg(parts, (), socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return
            if count < len(header) + len(payload):
                parts[:] = header[count:], payload[max(0, count - len(header)) :]
                return
            self._unsent.popleft()
            self.frames_sent += 1

    def _read_header(self) -> Frame:
        while self._header_read < HEADER.size:
            self._header_read += _some(self.socket.recv_into(self._header[self._header_read :]))
        self._header_read = 0
        magic, kind, size, number = HEADER.unpack(self._header)
        if magic != MAGIC:
            raise FrameError("the other end does not speak this version of the protocol")
        if size > len(self.payload):
            raise OversizedFrame(f"a frame has {size} bytes, and the limit is {len(self.payload)}")
        return Frame(kind, number, size)

    def _wake_at(self, count: int) -> None:
        """On a slow link, waking for each packet would cost more than all else together."""
        if count != self._wakes_at:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, count)
            self._wakes_at = count


def _some(count: int) -> int:
    if not count:
        raise EOFError("the connection was closed")
    return count
