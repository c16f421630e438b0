"""How well the detector finds and places faults in simulated jobs."""

import argparse
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from statistics import mean, median

import numpy as np
from rich.progress import track

from paceline.api.policy import StragglerPolicySpec
from paceline.detect.collective import find_faults
from paceline.telemetry.nccl.operations import Operations
from paceline.telemetry.nccl.timeline import build_timeline
from results import publish
from scenarios import Culprit, Scenario, draw

# Seeds below this were used for tuning.
FIRST_SEED = 1_000_000
_LOOKS_AFTER_ONSET = 1, 2, 3, 4, 5, 6, 8, 12, 16, 20
_LOOKS_AT_A_HEALTHY_JOB = 8, 12, 16, 24, 40, 80, 250

Detector = Callable[[Operations], list[Culprit]]


def paceline(operations: Operations) -> list[Culprit]:
    timeline = build_timeline(operations)
    faults = find_faults(timeline, StragglerPolicySpec()).faults if timeline else []
    return [Culprit(fault.kind, fault.hosts) for fault in faults]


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
    found: bool = False
    exact: bool = False
    wrong: bool = False
    steps_to_detect: int | None = None


def judge(scenario: Scenario, detect: Detector) -> Outcome:
    """The detector sees the logs as they grow, as it does live."""
    logs, truth = scenario.logs, scenario.culprits
    if not truth:
        looks = *_LOOKS_AT_A_HEALTHY_JOB, scenario.steps
        return Outcome(True, any(detect(logs.first_steps(count)) for count in looks))

    def finds(said: list[Culprit]) -> bool:
        return all(any(one.kind in (culprit.kind, "any") for one in said) for culprit in truth)

    def innocent(one: Culprit) -> bool:
        return not any(set(one.hosts) <= set(culprit.hosts) for culprit in truth)

    said, early, delay = detect(logs.operations), [], None
    for steps in _LOOKS_AFTER_ONSET:
        early += (now := detect(logs.first_steps(scenario.onset + steps)))
        if finds(now):
            delay = steps
            break
    return Outcome(
        healthy=False,
        raised=bool(said),
        found=finds(said),
        exact={one.hosts for one in said} == {culprit.hosts for culprit in truth} and finds(said),
        wrong=any(map(innocent, said + early)),
        steps_to_detect=delay or scenario.steps - scenario.onset,
    )


def figures_of(outcomes: Sequence[Outcome]) -> dict[str, float]:
    faulty = [outcome for outcome in outcomes if not outcome.healthy]
    return {
        "recall": mean(outcome.found for outcome in faulty),
        "placed_exactly": mean(outcome.exact for outcome in faulty),
        "wrong_culprit_rate": mean(outcome.wrong for outcome in faulty),
        "false_alarm_rate": mean(outcome.raised for outcome in outcomes if outcome.healthy),
        "median_steps_to_detect": median(outcome.steps_to_detect or 0 for outcome in faulty),
    }


def run_job(seed: int) -> tuple[Outcome, Outcome]:
    scenario = draw(seed)
    return judge(scenario, paceline), judge(scenario, lowest_bandwidth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=600)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.jobs)
    with ProcessPoolExecutor() as pool:
        outcomes = list(track(pool.map(run_job, seeds), "Simulated jobs", total=len(seeds)))
    ours, baseline = map(figures_of, zip(*outcomes, strict=True))
    publish(
        "detect",
        {"jobs": len(seeds), **ours, **{f"lowest_bandwidth_{k}": v for k, v in baseline.items()}},
        f"{len(seeds)} simulated jobs",
        [("Figure", "Paceline", "Lowest bandwidth")]
        + [(name, f"{ours[name]:.3f}", f"{baseline[name]:.3f}") for name in ours],
    )


if __name__ == "__main__":
    main()
