"""Infers training steps from the repeating sequence of operations.

It works on one process at a time, so hosts' clocks are never compared. Ranks still agree on the
step numbers, because those come from NCCL's own sequence numbers.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from paceline.telemetry.nccl.operations import Floats, Integers, Operations, Rows, Stream

SAME_DUMP_US = 2000
_DUMPS_APART = 6
_SAMPLED_OPERATIONS = 1024
_LEAST_REPEATS = 6
# Smaller operations carry losses and flags, often on a slower beat than the step.
_PAYLOAD_BYTES = 8192
# An operation sets the pace only if it runs through most of the log, and moves some of its bytes.
_LEAST_SPAN, _LEAST_BYTES = 0.7, 0.01
_STEADY_WITHIN_STEPS = 2.5
_STEPS_FOR_A_RATE = 30


@dataclass(frozen=True)
class Cadence:
    """One process's beat, as one of its streams keeps it."""

    per_step: int
    first: int
    """The ordinal that the log begins with."""
    ordinals: Integers
    times_us: Integers
    """When that many operations were known to be done."""
    stride: float
    """How far apart the logged ones lie: 1, unless the plugin dropped some."""

    @property
    def step_us(self) -> float:
        done = self.ordinals[-1] - self.ordinals[0]
        return float(self.times_us[-1] - self.times_us[0]) * self.per_step / max(1, int(done))

    @property
    def steps(self) -> float:
        return float(self.ordinals[-1] - self.first) / self.per_step

    def slowed_to(self, slowest: "Cadence") -> "Cadence":
        """A stage that only sends and receives may repeat itself with every microbatch."""
        ratio = min(slowest.step_us / max(1.0, self.step_us), self.steps / slowest.steps)
        return replace(self, per_step=self.per_step * max(1, round(ratio)))

    def time_at(self, steps: Integers) -> Floats:
        """When these steps began, in microseconds."""
        return _extended(steps * self.per_step, self.ordinals, self.times_us)

    def readings(self, dump_interval_us: float) -> tuple[Floats, Integers]:
        """Steps done and the time then, at moments far enough apart to measure a step by."""
        # Where steps outlast dumps, a reading may be a whole dump late.
        apart_us = max(1, self.step_us / 2, _DUMPS_APART * min(dump_interval_us, self.step_us))
        _, chosen = np.unique((self.times_us - self.times_us[0]) // apart_us, return_index=True)
        if len(chosen) < 3:
            chosen = np.arange(len(self.times_us))
        return self.ordinals[chosen] / self.per_step, self.times_us[chosen]

    def steps_of(self, rows: Rows, ordinals: Integers) -> tuple[Integers, float]:
        """The step of each of these operations of a stream, and how many it has in a step."""
        done, times = _progress(rows)
        # What is logged after the beat's last operation belongs to the step after it at most.
        known = self.first, self.ordinals[-1] + self.per_step * self.stride
        at = np.clip(_extended(times, self.times_us, self.ordinals), *known) / self.per_step
        if self.times_us[0] == self.times_us[-1]:  # no timestamps, so counting is all there is
            whole = max(1, round((done[-1] - numbering(rows)[0]) / self.steps))
            return ordinals // whole, whole
        if len(rows) < 2:
            return np.full(len(ordinals), int(at[0])), 1.0
        if at[-1] - at[0] >= _STEPS_FOR_A_RATE:
            rate = float((done[-1] - done[0]) / (at[-1] - at[0]))
        else:
            rate = float(done[-1] - numbering(rows)[0]) / max(
                1, at[-1] - self.first / self.per_step
            )
        whole = max(1, round(rate))
        low, offset, high = np.quantile(at - done / whole, [0.02, 0.5, 0.98])
        if high - low <= _STEADY_WITHIN_STEPS * max(1, self.stride / self.per_step):
            # Counting is exact, where dump times are good only to a step or so.
            shift = round(offset) if abs(offset) > _STEADY_WITHIN_STEPS * self.stride else 0
            return ordinals // whole + shift, whole
        return np.floor(_extended(ordinals + 0.5, done, at)).astype(np.int64), rate


def find_cadence(own: Operations, periods: dict[tuple[str, ...], int]) -> Cadence | None:
    """The slowest beat among a process's streams. `periods` spares its peers the search."""
    moved = {stream: _bytes_moved(rows) for stream, rows in own.items() if len(rows) >= 3}
    spans = {s: int(own[s].logged_us[-1] - own[s].logged_us[0]) for s in moved}
    least_bytes, least_span = sum(moved.values()), max(spans.values(), default=0)
    families = defaultdict(list)
    for stream in moved:
        if (
            moved[stream] >= _LEAST_BYTES * least_bytes
            and spans[stream] >= _LEAST_SPAN * least_span
        ):
            families[stream.communicator, stream.is_p2p].append(stream)

    cadences = []
    for streams in families.values():
        lead = max(streams, key=moved.__getitem__)
        rows = own[lead]
        stride = float(np.diff(numbering(rows)).mean())
        key = lead.communicator, lead.operation, str(lead.rank) if lead.is_p2p else ""
        if key not in periods:
            periods[key] = _per_period(lead, {s: own[s] for s in streams}) if stride < 1.1 else 1
        cadences.append(Cadence(periods[key], int(numbering(rows)[0]), *_progress(rows), stride))
    return min(cadences, key=lambda cadence: cadence.steps, default=None)


def dump_interval_us(own: Operations) -> float:
    """How coarse a process's sense of time is. Verbose logs have each operation's own."""
    if all(rows.ended_us.all() for rows in own.values()):
        return 0.0
    gaps = np.diff(np.sort(np.concatenate([rows.logged_us for rows in own.values()])))
    between_dumps = gaps[gaps > SAME_DUMP_US]
    return float(np.quantile(between_dumps, 0.1)) if len(between_dumps) else np.inf


def step_lengths_ms(clock_steps: Floats, clock_us: Integers) -> list[float]:
    """Between each two readings of a clock."""
    steps = np.maximum(np.diff(clock_steps), 1e-9)
    return list((np.diff(clock_us) / 1000 / steps).tolist())


def numbering(rows: Rows) -> Integers:
    if rows.ordinal.min() >= 0:
        return rows.ordinal
    if (rows.ordinal == -1).any():
        return np.arange(len(rows))
    return np.maximum.accumulate(np.maximum(rows.ordinal, -2 - rows.ordinal))


def _bytes_moved(rows: Rows) -> float:
    ordinals = numbering(rows)
    return (1 + float(rows.size_bytes.mean())) * float(ordinals[-1] - ordinals[0] + 1)


def _per_period(lead: Stream, family: Operations) -> int:
    """How many of the lead's operations there are in one round of a communicator's pattern."""
    if not family[lead].logged_us.any():  # then the order among streams is unknown
        family = {lead: family[lead]}
    latest = [rows[-_SAMPLED_OPERATIONS:] for rows in family.values()]
    order = np.concatenate([r.sequence if lead.is_p2p else r.logged_us for r in latest])
    sizes = np.concatenate([rows.size_bytes for rows in latest])
    streams = np.repeat(np.arange(len(latest)), [len(rows) for rows in latest])
    chosen = np.argsort(order, kind="stable")[-_SAMPLED_OPERATIONS:]
    is_lead = streams[chosen] == list(family).index(lead)
    payload = sizes[chosen] >= min(_PAYLOAD_BYTES, sizes.max())
    tokens = (sizes * len(latest) + streams)[chosen][payload]
    if len(np.unique(tokens)) > len(tokens) // 4:  # sizes that never repeat tell nothing
        tokens = streams[chosen][payload]

    misses = []
    for lag in range(1, max(2, len(tokens) // _LEAST_REPEATS + 1)):
        misses.append(np.count_nonzero(tokens[lag:] != tokens[:-lag]))
        if not misses[-1]:
            break
    period = 1 + int(np.argmax(np.array(misses) <= 1.5 * min(misses) + 1))
    return max(1, round(period * np.count_nonzero(is_lead) / max(1, len(tokens))))


def _progress(rows: Rows) -> tuple[Integers, Integers]:
    """Counts of finished operations, each with a time by which it was reached."""
    done = numbering(rows) + 1
    if rows.ended_us.all():
        return done, np.maximum.accumulate(rows.ended_us)
    stamped = rows.logged_us > 0 if rows.logged_us.any() else slice(None)
    done, times = done[stamped], np.maximum.accumulate(rows.logged_us[stamped])
    last_of_dump = np.append(np.diff(times) > SAME_DUMP_US, True)
    return (done[last_of_dump], times[last_of_dump]) if last_of_dump.sum() > 1 else (done, times)


def _extended(x: Floats | Integers, known_x: Integers, known_y: Floats | Integers) -> Floats:
    """Interpolates, and carries the usual slope on beyond both ends."""
    slopes = np.sort(np.diff(known_y) / np.maximum(1, np.diff(known_x)))
    slope = slopes[len(slopes) // 2] if len(slopes) else 0
    beyond = x - np.clip(x, known_x[0], known_x[-1])
    return np.asarray(np.interp(x, known_x, known_y) + slope * beyond)
