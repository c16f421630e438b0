"""What Inspector would log of a simulation."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from paceline.telemetry.nccl.operations import Flags, Operations, Rows, Stream, merge
from simulator import Array, Simulation

_EPOCH_MS = 1.8e12


@dataclass(frozen=True)
class Logging:
    verbose: bool = False
    interval_ms: float = 1000
    clock_skew_ms: float = 20
    ring: int | None = None
    """The most records of one kind that a dump keeps. The earlier ones are lost."""


def host_name(number: int) -> str:
    return f"host-{number:03}"


class SimulatedLogs:
    def __init__(self, simulation: Simulation, logging: Logging, seed: int) -> None:
        random = np.random.default_rng(seed)
        self._simulation, self._logging = simulation, logging
        self._phase_ms = random.uniform(0, logging.interval_ms, len(simulation.hosts))
        skews = random.normal(0, logging.clock_skew_ms, simulation.hosts.max() + 1)
        self._clock_ms = _EPOCH_MS + skews[simulation.hosts]
        self._steps: dict[Stream, np.ndarray[tuple[int], np.dtype[np.int64]]] = {}
        self.operations = merge(self._streams())

    def first_steps(self, count: int) -> Operations:
        """Each log as it stands after the dump that completes that many steps."""
        ends = {stream: np.searchsorted(steps, count) for stream, steps in self._steps.items()}
        return {stream: self.operations[stream][:end] for stream, end in ends.items() if end}

    def _streams(self) -> Iterator[Operations]:
        hosts = self._simulation.hosts
        for (axis, operation), track in self._simulation.tracks.items():
            began, ended = np.array(track.began), np.array(track.ended)
            steps, sizes = np.array(track.steps), np.array(track.sizes)
            for group, members in enumerate(track.members):
                nodes = len(set(hosts[members].tolist()))
                for position, rank in enumerate(members.tolist()):
                    name, own, kind, peer = f"{axis}-{group}", position, operation, -1
                    if axis == "pp":
                        name, own = f"pp-{members.min()}", int(rank > members.min())
                        kind, peer = ("Send", "Recv")[position], 1 - own
                    where = name, "unknown", own, len(members), nodes
                    stream = Stream(host_name(hosts[rank]), 100 + int(rank), *where, kind, peer)
                    times = began[:, group, position], ended[:, group, position]
                    rows = self._rows(rank, sizes, *times)
                    kept = self._kept(rows)
                    dump_began = self._dump_ms(rank, times[1]) - self._logging.interval_ms
                    ended_by = np.searchsorted(self._simulation.step_ends, dump_began, "right")
                    self._steps[stream] = np.minimum(steps, ended_by)[kept]
                    yield {stream: rows[kept]}

    def _kept(self, rows: Rows) -> Flags:
        dump_ends = np.searchsorted(rows.logged_us, rows.logged_us + 2000, "right")
        return dump_ends - np.arange(len(rows)) <= (self._logging.ring or len(rows))

    def _dump_ms(self, rank: int, ended: Array) -> Array:
        interval, phase = self._logging.interval_ms, self._phase_ms[rank]
        return np.asarray(np.ceil((ended - phase) / interval) * interval + phase)

    def _rows(self, rank: int, sizes: np.ndarray, began: Array, ended: Array) -> Rows:
        interval, dump = self._logging.interval_ms, self._dump_ms(rank, ended)
        # Lines of one dump are written in order, within a millisecond.
        logged = dump - (dump - ended) / interval + self._clock_ms[rank]
        numbers = np.arange(len(sizes))
        stamps = (ended + self._clock_ms[rank]) * 1000 * self._logging.verbose
        columns = numbers, numbers, sizes, (ended - began) * 1000, logged * 1000, stamps
        return Rows(np.array(columns).astype(np.int64))
