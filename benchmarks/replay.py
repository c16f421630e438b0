"""`paceline replay` on an hour of a simulated 64-rank job, for each kind of telemetry."""

import gzip
import importlib
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from paceline.api.base import Metadata
from paceline.api.job import JobPhase, TrainingJob, TrainingJobSpec, TrainingJobStatus
from paceline.engine.in_memory import InMemoryJob
from paceline.telemetry.nccl.operations import Rows, Stream
from paceline.telemetry.nccl.pod_summer import PodSummer
from paceline.telemetry.sources.base import Host
from paceline.wire.records import Heartbeat, Wait
from paceline.wire.reports import PodReport
from results import publish
from simulated_logs import Logging, SimulatedLogs, host_name
from simulator import MIB, Collective, Compute, Habits, Layout, Simulation, Trouble

RANKS, NODES, SECONDS = 64, 8, 3600
FAULTS_S = range(900, 1200), range(2400, 2700)
_BUDGET_S, _ROUNDS, _TURN_EVERY_S = 10, 3, 2
_BEGAN = datetime(2026, 1, 1, tzinfo=UTC)
_LAYOUT = Layout(
    tp=1,
    dp=RANKS,
    pp=1,
    ranks_per_host=RANKS // NODES,
    step=(Compute(230), Collective("world", "AllReduce", 64 * MIB)) * 4,
)

Reports = Callable[[int, int], PodReport]
"""What a node sends in a second."""


def pipeline() -> bytes:
    """Four stages in 16 replicas. A link slows twice, and is repaired each time."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    job = importlib.import_module("simulation").PipelineJob(jitter=0.02, replicas=RANKS // 4)
    began = job.now
    while (second := int((job.now - began).total_seconds())) < SECONDS:
        job.recover()
        if any(second in fault for fault in FAULTS_S):
            job.delay(2, 60)
        job.run(1).recording()
    return bytes(job.recording())


def observed() -> Reports:
    """One step a second. One rank is late twice."""
    random = np.random.default_rng(0)

    def report(node: int, second: int) -> PodReport:
        late_ms = 300 * any(second in fault for fault in FAULTS_S)
        heartbeat = partial(Heartbeat, run="0", world_size=RANKS, steps_done=second + 1)
        heartbeats = (
            heartbeat(
                rank=rank,
                pid=rank,
                step_ms=round(1000 + late_ms + random.uniform(0, 20), 2),
                waits=(Wait("world", "all_reduce", rank, RANKS, ms, ms),),
            )
            for rank in range(node * RANKS // NODES, (node + 1) * RANKS // NODES)
            if (ms := round(30 + late_ms * (rank != 21) + random.uniform(0, 5), 2))
        )
        return PodReport(pod_uid="", pulses=tuple(heartbeats))

    return report


def inspected() -> Reports:
    """About one step a second, of four all-reduces. One rank is late twice."""
    troubles = [Trouble(steps=fault, slow_ranks=(21,), strength=0.3) for fault in FAULTS_S]
    simulation = Simulation(_LAYOUT, Habits(), troubles, round(1.1 * SECONDS), seed=0)
    operations = SimulatedLogs(simulation, Logging(), seed=0).operations
    by_host: defaultdict[str, dict[Stream, Rows]] = defaultdict(dict)
    for stream, rows in operations.items():
        by_host[stream.host][stream] = rows
    first_us = min(rows.logged_us[0] for rows in operations.values())
    agents = defaultdict[int, PodSummer](PodSummer)

    def report(node: int, second: int) -> PodReport:
        edges_us = first_us + 10**6 * np.array([second, second + 1])
        own = by_host[host_name(node)].items()
        news = {s: rows[slice(*np.searchsorted(rows.logged_us, edges_us))] for s, rows in own}
        return PodReport(pod_uid="", sums=tuple(agents[node].add(news)))

    return report


def watched(source: Callable[[], Reports]) -> bytes:
    """At the agents' and the operator's own periods."""
    spec, running = TrainingJobSpec(nodes=NODES), JobPhase.RUNNING
    job = TrainingJob(
        metadata=Metadata(name="job"), spec=spec, status=TrainingJobStatus(phase=running)
    )
    loop, report = InMemoryJob(job), source()
    for second in range(SECONDS):
        now = _BEGAN + timedelta(seconds=second)
        for node in range(NODES):
            loop.engine.ingest(report(node, second), (), Host(f"p{node}", f"n{node}"), now)
        if second % _TURN_EVERY_S == 0:
            loop.reconcile(now)
    return b"".join(chunk.encode() for chunk in loop.engine.recorder.drain())


def replay_seconds(file: Path) -> tuple[float, int, int]:
    """Of the whole command. With it, the numbers of findings and decisions."""
    command = [str(Path(sys.executable).with_name("paceline")), "replay", str(file), "--json"]
    began = time.perf_counter()
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    seconds = time.perf_counter() - began
    if not result["matches_live"] or len(result["findings"]) < len(FAULTS_S):
        raise SystemExit(f"{file.name}: the replay is not the live run, or misses a fault")
    return seconds, len(result["findings"]), len(result["decisions"])


def main() -> None:
    jobs: dict[str, tuple[str, Callable[[], bytes]]] = {
        "pipeline": ("A pipeline", pipeline),
        "observe": ("observe()", partial(watched, observed)),
        "inspector": ("Inspector alone", partial(watched, inspected)),
    }
    figures: dict[str, float] = {}
    rows: list[tuple[str, ...]] = [("Telemetry", "Recording", "Findings", "Decisions", "Replay")]
    with tempfile.TemporaryDirectory() as folder:
        for key, (title, record) in jobs.items():
            file = Path(folder, f"{key}.jsonl.gz")
            mib = file.write_bytes(gzip.compress(record(), 1)) / MIB
            seconds, *counts = replay_seconds(file)
            more = _ROUNDS - 1 if seconds < _ROUNDS * _BUDGET_S else 0
            times = [seconds, *(replay_seconds(file)[0] for _ in range(more))]
            figures |= {f"{key}_replay_s": round(median(times), 2), f"{key}_mib": round(mib, 1)}
            rows.append((title, f"{mib:.1f} MiB", *map(str, counts), f"{median(times):.1f} s"))
    publish("replay", figures, f"An hour of {RANKS} ranks; the budget is {_BUDGET_S} s", rows)


if __name__ == "__main__":
    main()
