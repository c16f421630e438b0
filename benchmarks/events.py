"""The example job under Adaptra's trace of nine delays, with Paceline and with torch's 1F1B."""

import argparse
from collections.abc import Sequence
from operator import methodcaller
from typing import NamedTuple

from rich.console import Console

from paceline_lab.cluster.startup import lack_of_privilege
from paceline_lab.demo.local import local_testbed
from paceline_lab.demo.on_cluster import cluster_testbed
from paceline_lab.demo.run import STAGES, Run
from paceline_lab.demo.scenario import Testbed
from paceline_lab.demo.view import View
from paceline_lab.host import LabError, wait_until
from results import publish

# From arXiv 2504.19232: each event's first iteration, its links among seven, and its delay.
_PAPER_EVENTS = [
    (15, [2], 30),
    (120, [0, 5], 40),
    (230, [6], 20),
    (340, [2, 3, 6], 50),
    (450, [5], 60),
    (560, [1, 6], 60),
    (670, [0, 4], 20),
    (780, [0, 1, 2], 40),
    (890, [4, 5], 50),
]
# The paper goes on with a NIC failure, which 1F1B could only meet with a restart.
_PAPER_LINKS, _PAPER_EVENT_STEPS, _PAPER_STEPS = 7, 70, 1030
_SHORTENED, _OPERATION_MS = 3, 10
_WARM_UP_STEPS = 12


class Event(NamedTuple):
    steps: range
    links: set[int]
    delay_ms: int


EVENTS = [
    Event(
        range(
            first := _WARM_UP_STEPS + start // _SHORTENED, first + _PAPER_EVENT_STEPS // _SHORTENED
        ),
        {link * (STAGES - 1) // _PAPER_LINKS for link in links},
        delay_ms,
    )
    for start, links, delay_ms in _PAPER_EVENTS
]
MEASURED = range(_WARM_UP_STEPS, _WARM_UP_STEPS + _PAPER_STEPS // _SHORTENED)


def play(testbed: Testbed) -> Run:
    run = Run(testbed.hosts)

    def run_to(step: int) -> None:
        def reached() -> bool:
            run.steps += testbed.log.new_steps()
            run.job = testbed.observe()
            if failure := run.job.status.last_failure:
                raise LabError(f"the example job has failed. {failure}")
            return run.current_step >= step

        wait_until(f"step {step} begins", reached, timeout_s=300, period_s=0.05)

    for event in EVENTS:
        for step, ms in (event.steps.start, event.delay_ms), (event.steps.stop, 0):
            run_to(step)
            for link in event.links:
                testbed.delay_link((link, link + 1), ms)
    run_to(MEASURED.stop)
    return run


def seconds(run: Run, steps: Sequence[int]) -> float:
    return sum(step.ms for step in run.steps if step.number in steps) / 1000


def steps_to_repair(run: Run, event: Event) -> int | None:
    applied = (r.status.applied_at_step for r in run.job.remediations if r.status)
    return min((s - event.steps.start for s in applied if s and s in event.steps), default=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--local", action="store_true", help="four processes, and no cluster")
    local = parser.parse_args().local or lack_of_privilege()
    runs = []
    flags = [f"--operation-ms={_OPERATION_MS}"]
    for instrument in True, False:
        view, edit = View(Console()), methodcaller("update", instrument=instrument)
        started = (
            local_testbed(view, flags, instrument) if local else cluster_testbed(view, flags, edit)
        )
        with started as testbed:
            runs.append(play(testbed))
    ours, stock = runs

    def row(name: str, steps: Sequence[int], lag: object = "") -> tuple[str, ...]:
        a, b = seconds(stock, steps), seconds(ours, steps)
        return name, f"{a:.1f}", f"{b:.1f}", f"{a / b:.2f}", str(lag)

    lags = [steps_to_repair(ours, event) for event in EVENTS]
    repaired = [lag for lag in lags if lag is not None]
    calm = [step for step in MEASURED if not any(step in event.steps for event in EVENTS)]
    publish(
        "events",
        {
            "seconds": seconds(ours, MEASURED),
            "1f1b_seconds": seconds(stock, MEASURED),
            "speedup_vs_1f1b": seconds(stock, MEASURED) / seconds(ours, MEASURED),
            "events_repaired": len(repaired),
            "remediations": len(ours.job.remediations),
            "most_steps_to_repair": max(repaired, default=0),
            "restarts": ours.job.restarts,
        },
        f"Nine delays, {'in local processes' if local else 'on the lab'}; operations are paced",
        [
            ("Steps", "1F1B, s", "Paceline, s", "Speed-up", "Steps to repair"),
            *(
                row(f"{event.delay_ms} ms on links {sorted(event.links)}", event.steps, lag)
                for event, lag in zip(EVENTS, lags, strict=True)
            ),
            row("Between events", calm),
            row("All", MEASURED),
        ],
    )
    for remediation in ours.job.remediations:
        if status := remediation.status:
            print(remediation.metadata.name, status.applied_at_step, status.reason, status.result)


if __name__ == "__main__":
    main()
