"""A pipeline's link is slow for 13 s in every 21: the job under Paceline, and the stock job."""

import argparse
import time
from dataclasses import dataclass
from statistics import median

from rich.console import Console

from paceline_lab.demo.local import local_testbed
from paceline_lab.demo.run import DELAY_MS, Run
from paceline_lab.demo.scenario import Audience
from paceline_lab.demo.script import PIPELINE
from paceline_lab.demo.view import View
from results import publish

ON_S, OFF_S, HEALTHY_STEPS = 13, 8, range(4, 20)


@dataclass(frozen=True)
class Measured:
    run: Run
    healthy_ms: float
    flapping_ms: float
    """The mean, from the first episode's start to the end of the last quiet spell."""


def measure(episodes: int, instrument: bool) -> Measured:
    view = View(Console(quiet=True))
    with local_testbed(view, instrument=instrument) as testbed:
        run = Run(testbed.hosts)
        audience = Audience(testbed, view, run)
        audience.watch_steps(HEALTHY_STEPS.stop)
        first, until = run.current_step, time.monotonic()
        for ms, seconds in [(DELAY_MS, ON_S), (0, OFF_S)] * episodes:
            testbed.delay_link(PIPELINE.slow_link, ms)
            until += seconds
            audience.watch_until("the link changes", lambda: time.monotonic() >= until)  # noqa: B023
    flapping = [step.ms for step in run.steps if step.number >= first]
    healthy = median(step.ms for step in run.steps if step.number in HEALTHY_STEPS)
    return Measured(run, healthy, sum(flapping) / len(flapping))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=10)
    episodes = parser.parse_args().episodes
    stock, ours = measure(episodes, instrument=False), measure(episodes, instrument=True)
    status, lost_ms = ours.run.job.status, stock.flapping_ms - stock.healthy_ms
    findings = *status.past_findings, *status.findings
    figures = {
        "healthy_ms": stock.healthy_ms,
        "stock_ms": stock.flapping_ms,
        "paceline_ms": ours.flapping_ms,
        "lost_time_recovered": (stock.flapping_ms - ours.flapping_ms) / lost_ms,
        "findings": len(findings),
        "episodes_counted": max((finding.episodes or 1 for finding in findings), default=0),
        "remediations": len(ours.run.job.remediations),
    }
    title = f"A link is {DELAY_MS} ms slow, {episodes} times; passes are paced"
    rows = ((name, f"{value:.4g}") for name, value in figures.items())
    publish("flap", figures, title, [("Figure", "Value"), *rows])


if __name__ == "__main__":
    main()
