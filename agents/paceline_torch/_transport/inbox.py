"""Puts messages together from chunks that come in any order, and any number of times."""

import hmac
from collections.abc import Callable
from dataclasses import dataclass

from paceline_torch._transport.frames import (
    ACK,
    BLOCK_BYTES,
    FAREWELL,
    HEADER,
    Chunk,
    FrameError,
)

_DISCARDED = memoryview(bytearray(16 * BLOCK_BYTES))


@dataclass
class _Message:
    data: memoryview
    has_block: bytearray


class Inbox:
    """It holds at most `most_messages` that have not been consumed."""

    def __init__(
        self,
        most_messages: int,
        allocate: Callable[[int], memoryview],
        deliver: Callable[[memoryview], None],
    ) -> None:
        self._most_messages, self._allocate, self._deliver = most_messages, allocate, deliver
        self._messages: dict[int, _Message] = {}
        self._delivered = self._told = self.consumed = 0
        self.has_ended = False

    @property
    def owes_credit(self) -> bool:
        """Whether the sender waits to hear of room, and no acknowledgement will tell it."""
        return self.consumed > self._told and self._delivered - self._told >= self._most_messages

    def ack(self, answers: bool) -> bytes:
        self._told = self.consumed
        return ACK.pack(answers, self._told)

    def place_for(self, chunk: Chunk) -> memoryview | None:
        """None once another copy has come. The loser must never touch a delivered message."""
        if not chunk.length or chunk.message < self._delivered:
            return None
        if chunk.message >= self.consumed + self._most_messages:
            raise FrameError("it has sent more messages than there is room for")
        if not (message := self._messages.get(chunk.message)):
            blocks = bytearray(-(-chunk.message_bytes // BLOCK_BYTES))
            message = _Message(self._allocate(chunk.message_bytes), blocks)
            self._messages[chunk.message] = message
        if len(message.data) != chunk.message_bytes:
            raise FrameError("it has given one message two sizes")
        is_wanted = 0 in message.has_block[_blocks(chunk)]
        return message.data[chunk.offset : chunk.end] if is_wanted else None

    def landed(self, chunk: Chunk) -> None:
        if chunk.length and (message := self._messages.get(chunk.message)):
            blocks = _blocks(chunk)
            message.has_block[blocks] = b"\1" * (blocks.stop - blocks.start)
        while (first := self._messages.get(self._delivered)) and 0 not in first.has_block:
            del self._messages[self._delivered]
            self._delivered += 1
            self._deliver(first.data)


class Parser:
    """Reads one subflow. The caller fills the start of `buffer()`, and says how far."""

    def __init__(self, inbox: Inbox, greeting: bytes, answer: bytes) -> None:
        self._inbox, self._greeting, self._answer = inbox, greeting, answer
        self._head, self._filled = bytearray(len(greeting)), 0
        self._chunk: Chunk | None = None
        self.is_authenticated = False

    def buffer(self) -> memoryview:
        if not (chunk := self._chunk):
            return memoryview(self._head)[self._filled :]
        place = self._inbox.place_for(chunk)
        return place[self._filled :] if place else _DISCARDED[: chunk.length - self._filled]

    def advance(self, count: int) -> bytes:
        """Returns what is to be sent back, if anything. Raises FrameError."""
        self._filled += count
        if self._filled < (self._chunk.length if self._chunk else len(self._head)):
            return b""
        self._filled = 0
        if not self.is_authenticated:
            if not hmac.compare_digest(self._head, self._greeting):
                raise FrameError("it does not know the secret")
            self._head, self.is_authenticated = bytearray(HEADER.size), True
            return self._answer
        if chunk := self._chunk:
            self._chunk = None
            self._inbox.landed(chunk)
        elif (chunk := Chunk.decode(self._head)).length:
            self._chunk = chunk
            return b""
        self._inbox.has_ended |= chunk == FAREWELL
        return self._inbox.ack(answers=True)


def _blocks(chunk: Chunk) -> slice:
    return slice(chunk.offset // BLOCK_BYTES, -(-chunk.end // BLOCK_BYTES))
