"""One job's sums in progress. It knows nothing of sockets."""

from collections.abc import Iterator
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from paceline.wire.frames import MESSAGE_BYTES

Memory = NDArray[np.uint8]


class Reason(StrEnum):
    """Why the aggregator closed a connection."""

    UNAUTHORIZED = "unauthorized"
    MALFORMED = "malformed"
    OVERSIZED = "oversized"
    DUPLICATE = "duplicate"
    OVERDRAWN = "overdrawn"
    STALLED = "stalled"
    FULL = "full"
    REPLACED = "replaced"
    PEER_LEFT = "peer_left"


class Violation(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Pool:
    """All slots, made once. A job gets two windows of them, and never more.

    Message n + window may arrive while sum n is still on its way to a slower node. Message
    n + 2 * window cannot: it needs sum n + window, for which every node must have had sum n.
    """

    def __init__(self, jobs: int, window: int) -> None:
        self.window = window
        self._free = list(np.zeros((jobs, 2 * window, MESSAGE_BYTES), np.uint8))

    def take(self) -> Memory:
        if not self._free:
            raise Violation(Reason.FULL, "it has no slots for another job")
        slots: Memory = self._free.pop()
        return slots

    def give_back(self, slots: Memory) -> None:
        self._free.append(slots)


class _Slot:
    __slots__ = "bytes", "integers", "seats", "size"

    def __init__(self, memory: Memory, dtype: np.dtype[np.signedinteger]) -> None:
        self.bytes, self.integers = memory.data, memory.view(dtype)
        self.seats = self.size = 0


class Sums:
    def __init__(self, slots: Memory, seats: int, bits: int) -> None:
        self.dtype: np.dtype[np.signedinteger] = np.dtype(f"<i{bits // 8}")
        self._slots = [_Slot(memory, self.dtype) for memory in slots]
        self._everyone = (1 << seats) - 1
        self._done = 0

    def add(self, seat: int, number: int, integers: NDArray[np.signedinteger], sent: int) -> None:
        """`sent` is how many sums have left for that seat, which sets its credit."""
        if number >= sent + len(self._slots) // 2:
            raise Violation(Reason.OVERDRAWN, "a message was sent without credit")
        slot, bit, size = self._slots[number % len(self._slots)], 1 << seat, len(integers)
        if number < self._done or slot.seats & bit:
            raise Violation(Reason.DUPLICATE, "a message was sent twice")
        if not slot.seats:
            slot.integers[:size], slot.size = integers, size
        elif size == slot.size:
            total = slot.integers[:size]
            np.add(total, integers, out=total)
        else:
            raise Violation(Reason.MALFORMED, "the nodes' messages differ in length")
        slot.seats |= bit

    def completed(self) -> Iterator[tuple[int, memoryview]]:
        """Each sum once, in order."""
        while (slot := self._slots[self._done % len(self._slots)]).seats == self._everyone:
            slot.seats = 0
            self._done += 1
            yield self._done - 1, slot.bytes[: slot.size * self.dtype.itemsize]

    def awaited_seats(self) -> int:
        """As bits: those that hold up the next sum, if any has been begun."""
        if not any(slot.seats for slot in self._slots):
            return 0
        return self._everyone & ~self._slots[self._done % len(self._slots)].seats
