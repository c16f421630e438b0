"""What a subflow carries, after its handshake: chunks one way, and acknowledgements back."""

import struct
from typing import NamedTuple

BLOCK_BYTES = 16 * 1024
"""A chunk is a run of whole blocks, unless its message ends sooner."""
MAX_CHUNK_BYTES = 64 * BLOCK_BYTES
MAX_MESSAGE_BYTES = 2**33

HEADER = struct.Struct("!QQQI")
ACK = struct.Struct("!?Q")
"""Whether it answers the subflow's oldest chunk, and how many messages have been consumed."""

PEER_HAS_LEFT = "the peer has closed it"


class LinkError(RuntimeError):
    """A stream cannot go on."""


class FrameError(ValueError):
    """The other end has broken the protocol. Its subflow is closed."""


class Chunk(NamedTuple):
    message: int
    message_bytes: int
    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length

    @classmethod
    def decode(cls, header: bytes | bytearray) -> "Chunk":
        chunk = cls(*HEADER.unpack(header))
        aligned = chunk.offset % BLOCK_BYTES == 0
        whole = chunk.length % BLOCK_BYTES == 0 or chunk.end == chunk.message_bytes
        fits = chunk.end <= chunk.message_bytes <= MAX_MESSAGE_BYTES
        sound = aligned and whole and fits and 0 < chunk.length <= MAX_CHUNK_BYTES
        if not sound and chunk not in (POLL, FAREWELL):
            raise FrameError(f"{chunk} is no part of a message")
        return chunk


POLL, FAREWELL = Chunk(0, 0, 0, 0), Chunk(1, 0, 0, 0)
"""One asks for an acknowledgement alone. The other says that no more messages will come."""
