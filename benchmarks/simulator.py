"""Training jobs as ranks that wait on one another. It shares no code with the detector.

Each rank has a clock for its compute, and one for a stream of operations that overlap it. An
operation ends only when its ranks have all arrived. Nothing here knows how a fault will look:
signatures come out of the waiting.
"""

import gzip
import json
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Ranks = NDArray[np.int64]

MIB = 2**20
CAPTURE = Path(__file__).parents[1] / "tests/inspector/st-230-healthy-verbose"
_NETWORK_BYTES_PER_MS, _NVLINK_BYTES_PER_MS = 2.3e6, 100e6
_HOP_MS = 0.002


@cache
def captured_noise() -> Array:
    """How the quickest rank's time varied from step to step, in a real healthy capture."""
    quickest: defaultdict[tuple[str, str, int], dict[int, int]] = defaultdict(dict)
    for log in sorted(CAPTURE.glob("*.gz")):
        for line in map(json.loads, gzip.decompress(log.read_bytes()).splitlines()):
            if (perf := line.get("coll_perf")) and line["header"]["n_ranks"] == 4:
                times = quickest[line["header"]["id"], perf["coll"], perf["coll_msg_size_bytes"]]
                us = perf["coll_exec_time_us"]
                times[perf["coll_sn"]] = min(us, times.get(perf["coll_sn"], us))
    series = (np.array([times[sn] for sn in sorted(times)][1:]) for times in quickest.values())
    return np.concatenate([times / np.median(times) for times in series])


@dataclass(frozen=True)
class Compute:
    ms: float
    imbalance: float = 0.0
    """How much it varies from rank to rank each time, as experts' shares of the tokens do."""


@dataclass(frozen=True)
class Collective:
    axis: str
    """`tp`, `dp` or `world`."""
    operation: str
    size: int
    overlapped: bool = False
    """Compute goes on meanwhile, until an `Await`."""


@dataclass(frozen=True)
class Await:
    """Compute waits for the overlapped operations."""


@dataclass(frozen=True)
class Handover:
    """Each stage receives, computes, and sends on."""

    size: int
    ms: float
    backward: bool = False


Phase = Compute | Collective | Await | Handover


@dataclass(frozen=True, kw_only=True)
class Layout:
    tp: int
    dp: int
    pp: int
    ranks_per_host: int
    step: tuple[Phase, ...]

    @property
    def ranks(self) -> int:
        return self.tp * self.dp * self.pp

    @property
    def grid(self) -> Ranks:
        return np.arange(self.ranks).reshape(self.pp, self.dp, self.tp)

    def groups(self, axis: str) -> Ranks:
        """A row for each communicator, in ring order."""
        if axis == "world":
            return self.grid.reshape(1, -1)
        moved = np.moveaxis(self.grid, ("pp", "dp", "tp").index(axis), -1)
        return moved.reshape(-1, moved.shape[-1])


@dataclass(frozen=True, kw_only=True)
class Trouble:
    """Slow ranks, or a slow link from one host to another."""

    steps: range
    slow_ranks: tuple[int, ...] = ()
    host_side: bool = False
    """The delay comes before the step, and not spread through its compute."""
    link: tuple[int, int] | None = None
    adds_latency: bool = False
    strength: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Habits:
    """What makes a healthy job awkward."""

    warm_up_steps: int = 1
    sequence_spread: float = 0.01
    speed_spread: float = 0.008
    """Between healthy GPUs."""
    collections: float = 0.0
    """The chance that one of the ranks stops to collect garbage in a step."""
    growth: float = 0.0
    """The share by which all work grows from step 100 on."""
    stage_weights: tuple[float, ...] = ()
    checkpoint_every: int = 0
    evaluate_every: int = 0


@dataclass
class Track:
    """One kind of operation on many ranks. Lists go by instance, and arrays by communicator."""

    members: Ranks
    sizes: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    began: list[Array] = field(default_factory=list)
    ended: list[Array] = field(default_factory=list)


class Simulation:
    def __init__(
        self, layout: Layout, habits: Habits, troubles: list[Trouble], steps: int, seed: int
    ) -> None:
        self.layout, self._habits, self._troubles = layout, habits, troubles
        self._random = np.random.default_rng(seed)
        self.hosts = np.arange(layout.ranks) // layout.ranks_per_host
        self.tracks: dict[tuple[str, str], Track] = {}
        self._clock, self._stream = np.zeros((2, layout.ranks))
        self._weights = np.repeat(habits.stage_weights or (1.0,) * layout.pp, layout.dp * layout.tp)
        self._weights = self._weights * self._random.lognormal(0, habits.speed_spread, layout.ranks)
        self.step_ends = np.array([self._run_step(step) for step in range(steps)])

    def _run_step(self, step: int) -> float:
        layout, habits = self.layout, self._habits
        self._step, self._active = step, [t for t in self._troubles if step in t.steps]
        lengths = self._random.lognormal(0, habits.sequence_spread, layout.dp)
        self._pace = self._weights * np.tile(np.repeat(lengths, layout.tp), layout.pp)
        self._pace *= 1 + habits.growth * (step >= 100)
        self._clock += 150 * (self._random.random(layout.ranks) < habits.collections / layout.ranks)
        for trouble in self._active:
            if trouble.host_side:
                self._clock[list(trouble.slow_ranks)] += 100 * trouble.strength
            else:
                self._pace[list(trouble.slow_ranks)] *= 1 + trouble.strength

        began = self._clock.max()
        self._run(layout.step)
        took = self._clock.max() - began
        if habits.evaluate_every and step % habits.evaluate_every == habits.evaluate_every - 1:
            forward = layout.step[: max(2, len(layout.step) // 3)]
            self._run(tuple(p for p in forward if getattr(p, "axis", "tp") == "tp") * 20)
        if (
            habits.checkpoint_every
            and step % habits.checkpoint_every == habits.checkpoint_every - 1
        ):
            self._clock[0] += 30 * took
        return float(self._clock.max())

    def _run(self, phases: tuple[Phase, ...]) -> None:
        for phase in phases:
            if isinstance(phase, Compute):
                shares = self._random.lognormal(0, phase.imbalance, self.layout.ranks)
                self._clock += phase.ms * self._pace * shares * self._jitter(self.layout.ranks)
            elif isinstance(phase, Await):
                self._clock = np.maximum(self._clock, self._stream)
            elif isinstance(phase, Collective):
                self._ring(phase)
            else:
                self._hand_over(phase)

    def _ring(self, phase: Collective) -> None:
        """A ring moves a chunk a hop. A rank's last chunk crossed a slow link some hops before."""
        groups = self.layout.groups(phase.axis)
        ranks, hosts = groups.shape[1], self.hosts[groups]
        reduces_and_gathers = phase.operation == "AllReduce"
        hops = (ranks - 1) * (2 if reduces_and_gathers else 1)
        chunk = phase.size / ranks if reduces_and_gathers else phase.size
        speed = _NVLINK_BYTES_PER_MS if hosts[0, 0] == hosts[0, -1] else _NETWORK_BYTES_PER_MS
        hop_ms = chunk / speed + _HOP_MS

        took = np.repeat(hops * hop_ms * self._noise(len(groups)), ranks).reshape(groups.shape)
        for trouble in self._active:
            if trouble.link:
                crossing = (np.roll(hosts, 1, 1) == trouble.link[0]) & (hosts == trouble.link[1])
                for group, receiver in zip(*np.nonzero(crossing), strict=True):
                    behind = (np.arange(ranks) - receiver) % ranks
                    took[group] += (hops - behind) * _added_ms(trouble, hop_ms, ranks)
        began = np.maximum(self._clock, self._stream * phase.overlapped)[groups]
        ended = began.max(axis=1, keepdims=True) + took * self._jitter(groups.shape)
        self._record((phase.axis, phase.operation), groups, phase.size, began, ended)
        (self._stream if phase.overlapped else self._clock)[groups] = ended

    def _hand_over(self, phase: Handover) -> None:
        stages = self.layout.grid.reshape(self.layout.pp, -1)[:: -1 if phase.backward else 1]
        pairs = np.stack([stages[:-1], stages[1:]], axis=-1)
        began, ended = np.zeros(pairs.shape), np.zeros(pairs.shape)
        healthy_ms = phase.size / _NETWORK_BYTES_PER_MS
        for stage, ranks in enumerate(stages):
            self._clock[ranks] += phase.ms * self._pace[ranks] * self._jitter(len(ranks))
            if stage < len(pairs):
                took = healthy_ms * self._noise(len(ranks))
                for trouble in self._active:
                    if trouble.link:
                        crossing = (self.hosts[pairs[stage]] == trouble.link).all(axis=1)
                        took += crossing * _added_ms(trouble, healthy_ms, 1)
                began[stage] = self._clock[pairs[stage]]
                ended[stage] = (began[stage].max(axis=1) + took)[:, None]
                self._clock[pairs[stage]] = ended[stage]
        key = "pp", "backward" if phase.backward else "forward"
        self._record(
            key, pairs.reshape(-1, 2), phase.size, began.reshape(-1, 2), ended.reshape(-1, 2)
        )

    def _record(
        self, key: tuple[str, str], members: Ranks, size: int, began: Array, ended: Array
    ) -> None:
        track = self.tracks.setdefault(key, Track(members))
        track.sizes.append(size)
        track.steps.append(self._step)
        track.began.append(began)
        track.ended.append(ended)

    def _noise(self, count: int) -> Array:
        cold = 1 + 4 * max(0.0, 1 - self._step / self._habits.warm_up_steps)
        return np.asarray(cold * self._random.choice(captured_noise(), count))

    def _jitter(self, shape: int | tuple[int, ...]) -> Array:
        """Ranks of the capture leave an operation within about 2% of one another."""
        return 1 + self._random.normal(0, 0.02, shape)


def _added_ms(trouble: Trouble, hop_ms: float, ranks: int) -> float:
    """To one hop. Chunks overlap in flight, so a latency is paid about once a round."""
    return trouble.strength * (10 / ranks if trouble.adds_latency else hop_ms)
