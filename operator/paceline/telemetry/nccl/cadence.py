"""Infers training steps from one process's operations.

A step is marked by the rarest kind of operation that recurs regularly. Steps are counted from
NCCL's own sequence numbers, so ranks agree on them whatever each has lost, and whenever its agent
began to read.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from paceline.telemetry.nccl.operations import Integers, Operations, Stream
from paceline.telemetry.sums import size_classes

LEAST_REPEATS = 6
_REMEMBERED, _SAMPLED_TRANSFERS, _MOST_KINDS = 13, 4096, 1024
_CLASSES_A_DOUBLING = 8
# Operations that move less carry losses and flags, often on a slower beat than the step.
_LEAST_BYTES = 0.005
_CLEARLY_RARER, _MOSTLY, _STRAY_TRANSFERS = 1.8, 0.7, 0.1
# A layer repeats as regularly as a step does. Until the log has run for long, a beat counts only
# if it holds several operations or is slow, and if no rarer operation may yet turn out to recur.
SURE_AFTER_US, SLOW_STEP_US, _SEVERAL, _LEAST_US = 60 * 10**6, 250_000, 3, 10**6


@dataclass(frozen=True)
class Cadence:
    lead: Stream
    period: int
    """The lead's sequence numbers in a step. Sends and receives are numbered together."""
    step_us: float = field(compare=False)
    operations: float = field(compare=False)
    """Of all kinds, in a step. It says which cadence is rarer, however the pace has changed."""

    @property
    def name(self) -> str:
        operation = "transfers" if self.lead.is_p2p else self.lead.operation
        return f"{self.period} {operation} among {self.lead.ranks}"

    @property
    def reduces(self) -> bool:
        return "Reduce" in self.lead.operation

    def counts(self, stream: Stream) -> bool:
        lead = self.lead
        together = stream.is_p2p and lead.is_p2p and stream.communicator == lead.communicator
        return together or stream == lead


@dataclass
class _Kind:
    moved_bytes: float = 0
    count: int = 0
    latest: deque[tuple[int, int, int]] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    """Each one's sequence number, its time, and how many operations came before it."""


class CadenceFinder:
    def __init__(self) -> None:
        self._kinds: defaultdict[Stream, dict[int | None, _Kind]] = defaultdict(dict)
        """By size class, with None for all of a stream."""
        self._moved_bytes, self._count = 0.0, 0
        self._spans: dict[Stream, tuple[int, int]] = {}

    def add(self, operations: Operations) -> None:
        """Their end times must be filled in."""
        every, earlier = _end_times(operations), self._count
        self._count += len(every)
        for stream, rows in operations.items():
            self._moved_bytes += float(rows.size_bytes.sum(dtype=float))
            first_us, _ = self._spans.get(stream, (int(rows.ended_us[0]), 0))
            self._spans[stream] = first_us, int(rows.ended_us[-1])
            if stream.is_p2p or stream.ranks == 1:
                continue
            kinds, classes = self._kinds[stream], size_classes(rows.size_bytes, _CLASSES_A_DOUBLING)
            for key in None, *np.unique(classes).tolist()[:_MOST_KINDS]:
                own, kind = (
                    rows if key is None else rows[classes == key],
                    kinds.setdefault(key, _Kind()),
                )
                kind.moved_bytes += float(own.size_bytes.sum(dtype=float))
                kind.count += len(own)
                last = own[-_REMEMBERED:]
                before = earlier + np.searchsorted(every, last.ended_us)
                kind.latest += map(
                    tuple, np.array([last.sequence, last.ended_us, before]).T.tolist()
                )

    def first(self, seen: Operations, complete: bool) -> Cadence | None:
        """From all that has been logged so far. None while that could mislead."""
        ended = _end_times(seen)
        patient = not complete and int(np.ptp(ended)) < SURE_AFTER_US
        best = self.rarer_than(None)
        # Within a host it may be a layer's, of which a round of transfers holds several.
        for cadence in () if best and best.lead.nodes > 1 else _of_transfers(seen, exactly=patient):
            best = cadence if _is_rarer(cadence, best) else best
        if not (best and patient):
            return best
        recent = np.count_nonzero(ended > ended.max() - LEAST_REPEATS * best.step_us)
        plain = recent < (_SEVERAL - 0.5) * LEAST_REPEATS and best.step_us < SLOW_STEP_US
        brief = self._lasted_us(best) < _LEAST_US
        return None if plain or brief or self.doubts(best) else best

    def doubts(self, cadence: Cadence) -> bool:
        """Whether a rarer operation has begun to recur, early in the log."""
        rare = (kind for _, _, kind in self._weighty() if 2 <= kind.count < LEAST_REPEATS)
        early = self._lasted_us(cadence) < SURE_AFTER_US
        return early and any(rare) and not self._is_sparse(cadence.lead)

    def _lasted_us(self, cadence: Cadence) -> int:
        first, last = self._spans[cadence.lead]
        return last - first

    def rarer_than(self, known: Cadence | None) -> Cadence | None:
        found = [cadence for each in self._weighty() if (cadence := self._beat(*each))]
        # What is rarer than a slow reduction between hosts is a checkpoint's, or an evaluation's.
        if any(c.reduces and c.lead.nodes > 1 and c.step_us > SLOW_STEP_US for c in found):
            found = [cadence for cadence in found if cadence.reduces]
        slowest = max(found, key=lambda cadence: cadence.operations, default=None)
        if not (slowest and _is_rarer(slowest, known)):
            return None
        # Evaluation runs forward passes alone, and so repeats gathers but no reductions.
        return max(
            (cadence for cadence in found if not _is_rarer(slowest, cadence)),
            key=lambda c: (c.reduces, -c.period, c.lead.ranks, c.lead.operation),
        )

    def _weighty(self) -> Iterator[tuple[Stream, int | None, _Kind]]:
        for stream, kinds in self._kinds.items():
            for key, kind in kinds.items():
                if kind.moved_bytes >= _LEAST_BYTES * self._moved_bytes:
                    yield stream, key, kind

    def _is_sparse(self, stream: Stream) -> bool:
        """Plugins before 2.30 keep only the last operation of each dump."""
        if not (kind := self._kinds[stream].get(None)):
            return False
        apart = np.diff([sequence for sequence, *_ in kind.latest])
        return len(apart) > 1 and bool(np.mean(apart > 1) > 0.5) and len(set(apart)) > 2

    def _beat(self, stream: Stream, size_class: int | None, kind: _Kind) -> Cadence | None:
        if kind.count < LEAST_REPEATS:
            return None
        sequence, ended_us, before = np.array(kind.latest).T
        if (apart := np.diff(sequence)).min() <= 0:
            return None
        period = 1
        if size_class is not None and len(self._kinds[stream]) > 2:
            period = (not self._is_sparse(stream) and _repeat(sequence)) or int(
                np.gcd.reduce(apart)
            )
        step_us, operations = np.median(np.diff([ended_us, before]) / apart, axis=1) * period
        return Cadence(stream, period, float(step_us), float(operations))


def _end_times(operations: Operations) -> Integers:
    return np.sort(
        np.concatenate([np.empty(0, np.int64), *(r.ended_us for r in operations.values())])
    )


def _is_rarer(cadence: Cadence, other: Cadence | None) -> bool:
    return other is None or cadence.operations > _CLEARLY_RARER * other.operations


def _repeat(sequence: Integers) -> int | None:
    """A kind may come a few times in a step. Lost records skip steps, and evaluation shifts one."""
    for lag in 1, 2, 3:
        distances = sequence[lag:] - sequence[:-lag]
        if np.mean(distances % distances.min() == 0) >= _MOSTLY:
            return int(distances.min())
    return None


def _of_transfers(operations: Operations, exactly: bool) -> Iterator[Cadence]:
    """The round of each communicator's sends and receives, which may be only a microbatch."""
    for communicator in {stream.communicator for stream in operations if stream.is_p2p}:
        family = sorted(s for s in operations if s.is_p2p and s.communicator == communicator)
        sequence = np.concatenate([operations[stream].sequence for stream in family])
        ended_us = np.concatenate([operations[stream].ended_us for stream in family])
        streams = np.repeat(np.arange(len(family)), [len(operations[stream]) for stream in family])
        latest = sequence > sequence.max() - _SAMPLED_TRANSFERS
        places = sequence[latest] - sequence[latest].min()
        pattern = np.full(places.max() + 1, -1)
        pattern[places] = streams[latest]

        misses = []
        for lag in range(1, len(pattern) // LEAST_REPEATS + 1):
            both = (pattern[lag:] >= 0) & (pattern[:-lag] >= 0)
            misses.append(np.mean((pattern[lag:] != pattern[:-lag])[both]) if both.any() else 1)
            if not misses[-1]:
                break
        if misses and min(misses) <= (0 if exactly else _STRAY_TRANSFERS):
            period = 1 + int(np.argmax(np.array(misses) <= 1.5 * min(misses)))
            order = np.argsort(places)
            rounds = np.interp(
                np.arange(0, len(pattern), period), places[order], ended_us[latest][order]
            )
            before = np.searchsorted(_end_times(operations), rounds)
            yield Cadence(family[0], period, *np.median(np.diff([rounds, before]), axis=1).tolist())
