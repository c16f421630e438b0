"""How well the detector finds and places faults in simulated jobs."""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from statistics import mean, median

import numpy as np
from rich.progress import track

from paceline.api.base import Metadata
from paceline.api.job import JobPhase, TrainingJob, TrainingJobSpec, TrainingJobStatus
from paceline.engine.in_memory import InMemoryJob
from paceline.telemetry.nccl.operations import Operations, Rows, Stream
from paceline.telemetry.nccl.pod_summer import PodSummer
from paceline.telemetry.sources.base import Host
from paceline.wire.reports import REPORT_PERIOD_S, PodReport
from results import publish
from scenarios import HEALTHY_STEPS, Culprit, Scenario, draw

# Seeds below this were used for tuning.
FIRST_SEED = 3_000_000
_COUNTED_STEPS = 12

Detector = Callable[[Operations], list[Culprit]]
"""It is shown the logs again and again as they grow."""


class LiveJob(InMemoryJob):
    """The operator's engine, which is sent an agent's sums of what is new in the logs."""

    def __init__(self, hosts: int) -> None:
        spec, status = TrainingJobSpec(nodes=hosts), TrainingJobStatus(phase=JobPhase.RUNNING)
        super().__init__(TrainingJob(metadata=Metadata(name="job"), spec=spec, status=status))
        self._sent, self._now = Counter[Stream](), datetime(2026, 1, 1, tzinfo=UTC)
        self._agents = defaultdict[str, PodSummer](PodSummer)

    def __call__(self, operations: Operations) -> list[Culprit]:
        self._now += timedelta(seconds=REPORT_PERIOD_S)
        news: defaultdict[str, dict[Stream, Rows]] = defaultdict(dict)
        for stream, rows in operations.items():
            news[stream.host][stream] = rows[self._sent[stream] :]
            self._sent[stream] = len(rows)
        for host, own in news.items():
            report = PodReport(pod_uid="", sums=tuple(self._agents[host].add(own)))
            self.engine.ingest(report, (), Host(host, host), self._now)
        self.reconcile(self._now)
        self.engine.recorder.drain()
        findings = *self.job.status.findings, *self.job.status.past_findings
        return [Culprit(finding.kind, finding.nodes) for finding in findings]


def lowest_bandwidth(operations: Operations) -> list[Culprit]:
    """The obvious rule: when a rank's recent bandwidth is 10% down, blame the lowest."""
    sums: defaultdict[tuple[str, int], np.ndarray] = defaultdict(lambda: np.zeros(2))
    shortest = min(map(len, operations.values()))
    for stream, rows in operations.items():
        recent = rows.duration_us[-4 * len(rows) // shortest :]
        sums[stream.process] += len(rows) * np.array([rows.duration_us.mean(), recent.mean()])
    (host, _), (usual, now) = max(sums.items(), key=lambda item: item[1][1] / item[1][0])
    return [Culprit("any", (host,))] if usual / now < 0.9 else []


@dataclass(frozen=True)
class Outcome:
    healthy: bool
    raised: bool
    from_the_start: bool
    operations_a_step: int
    found: bool = False
    exact: bool = False
    wrong: bool = False
    steps_to_detect: int | None = None


def judge(scenario: Scenario, detect: Detector) -> Outcome:
    """A report every two seconds; but one a step as a fault begins, to count the steps."""
    logs, truth, onset = scenario.logs, scenario.culprits, scenario.onset

    def finds(said: list[Culprit]) -> bool:
        return all(any(one.kind in (culprit.kind, "any") for one in said) for culprit in truth)

    def innocent(one: Culprit) -> bool:
        return not any(set(one.hosts) <= set(culprit.hosts) for culprit in truth)

    stride = max(1, round(1000 * REPORT_PERIOD_S / scenario.step_ms))
    counted = range(onset, onset + _COUNTED_STEPS) if truth else ()
    ever, said, delay = set[Culprit](), [], None
    for steps in sorted({*range(stride, scenario.steps, stride), *counted, scenario.steps}):
        ever.update(said := detect(logs.first_steps(steps)) if steps else [])
        if delay is None and steps > onset and finds(said):
            delay = steps - onset
    return Outcome(
        healthy=not truth,
        raised=bool(ever),
        from_the_start=not onset,
        operations_a_step=scenario.operations_a_step,
        found=finds(said),
        exact={one.hosts for one in said} == {culprit.hosts for culprit in truth} and finds(said),
        wrong=any(map(innocent, ever)),
        steps_to_detect=delay or scenario.steps - onset,
    )


def figures_of(outcomes: Sequence[Outcome]) -> dict[str, float]:
    faulty = [outcome for outcome in outcomes if not outcome.healthy]
    return {
        "recall": mean(outcome.found for outcome in faulty),
        "recall_after_a_healthy_start": mean(o.found for o in faulty if not o.from_the_start),
        "placed_exactly": mean(outcome.exact for outcome in faulty),
        "wrong_culprit_rate": mean(outcome.wrong for outcome in faulty),
        "false_alarm_rate": mean(outcome.raised for outcome in outcomes if outcome.healthy),
        "median_steps_to_detect": median(outcome.steps_to_detect or 0 for outcome in faulty),
    }


def run_job(seed: int) -> tuple[Outcome, Outcome]:
    scenario = draw(seed)
    hosts = len({stream.host for stream in scenario.logs.operations})
    return judge(scenario, LiveJob(hosts)), judge(scenario, lowest_bandwidth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=180)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.jobs)
    with ProcessPoolExecutor() as pool:
        outcomes = list(track(pool.map(run_job, seeds), "Simulated jobs", total=len(seeds)))
    for seed, (own, _) in zip(seeds, outcomes, strict=True):
        if own.wrong or not (own.healthy or own.exact):
            print(f"Seed {seed} is not right: {own}")
    ours, baseline = map(figures_of, zip(*outcomes, strict=True))
    publish(
        "detect",
        {
            "jobs": len(seeds),
            "healthy_steps": HEALTHY_STEPS,
            "most_operations_a_step": max(own.operations_a_step for own, _ in outcomes),
            **ours,
            **{f"lowest_bandwidth_{k}": v for k, v in baseline.items()},
        },
        f"{len(seeds)} simulated jobs",
        [("Figure", "Paceline", "Lowest bandwidth")]
        + [(name, f"{ours[name]:.3f}", f"{baseline[name]:.3f}") for name in ours],
    )


if __name__ == "__main__":
    main()
