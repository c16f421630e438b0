"""DDP and FSDP2 jobs with a slow pair of nodes or a slow spine, and the transport alone."""

import argparse
import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import permutations
from statistics import median

from rich.console import Console

from paceline.api.diagnosis import Health
from paceline.api.policy import RemedyName
from paceline_lab.cluster import faults, routes
from paceline_lab.cluster.topology import NODES, SPINES
from paceline_lab.demo.on_cluster import ClusterTestbed, cluster_testbed, start_job
from paceline_lab.demo.run import Run
from paceline_lab.demo.scenario import Audience
from paceline_lab.demo.script import MULTIPATH, SLOW_MEGABITS, SPINE_MEGABITS
from paceline_lab.demo.view import View
from paceline_lab.host import LabError
from results import publish
from streams import measure_streams

_STEPS, _OVERHEAD_STEPS, _STOCK_STEPS = 10, 60, 2
_PARTS = "streams", "spine", "pair"
_NO_FLAPPING = '--patch={"spec": {"flapWindow": "0s"}}'

Fault = Callable[[bool], None]
"""Turns it on or off."""


@dataclass(frozen=True)
class Trial:
    healthy_ms: float
    degraded_ms: float
    """Before the repair, when nothing of Paceline's lies in the collectives' way."""
    repaired_ms: float
    steps_to_repair: int

    @property
    def recovered(self) -> float:
        return (self.degraded_ms - self.repaired_ms) / (self.degraded_ms - self.healthy_ms)


class Bench:
    def __init__(self, testbed: ClusterTestbed, view: View) -> None:
        self.testbed, self._site, self._run = testbed, testbed.site, Run(testbed.hosts, MULTIPATH)
        self._audience, self._view = Audience(testbed, view, self._run), view
        self._audience.watch_steps(_STEPS)

    def step_ms(self, steps: int) -> float:
        self._audience.watch_steps(1 + steps)
        return median(step.ms for step in self._run.steps[-steps:])

    def slow_pair(self, placement: int) -> Fault:
        hosts, first = self.testbed.hosts, random.Random(placement).randrange(len(NODES))
        a, b = (faults.node_named(hosts[n % len(hosts)]) for n in (first, first + 1))
        return lambda on: faults.throttle_pair(self._site, a, b, SLOW_MEGABITS if on else None)

    def slow_spine(self, placement: int) -> Fault:
        """The busiest, once all flows have been hashed anew."""
        self._await_own_ring()
        dice = random.Random(placement)
        for node, peer in permutations(NODES, 2):
            routes.lay_out(self._site, node, peer, dice.sample(SPINES, len(SPINES)))
        before = routes.forwarded_bytes(self._site)
        self._audience.watch_steps(2)
        spine = routes.busiest_spine(self._site, before)
        return lambda on: faults.throttle_spine(
            self._site, spine, SLOW_MEGABITS if on else SPINE_MEGABITS
        )

    def trial(self, fault: Fault, remedy: RemedyName) -> Trial:
        """One with no repair recovers nothing, and has all its slow steps counted."""
        run, audience = self._run, self._audience
        self._await_own_ring()
        healthy_ms, began, known = self.step_ms(_STEPS), run.current_step, len(run.switches)
        fault(True)
        try:
            audience.watch_until("it is repaired", lambda: len(run.switches) > known)
            switch = run.switches[-1]
            if run.job.remediations[-1].spec.remedy is not remedy:
                self._view.tell(f"The remedy is {run.job.remediations[-1].spec.remedy}.")
        except LabError as error:
            self._view.tell(f"No repair: {error}")
            switch = run.current_step
        degraded_ms = median(step.ms for step in run.steps if began < step.number < switch)
        trial = Trial(healthy_ms, degraded_ms, self.step_ms(_STEPS), switch - began)
        fault(False)
        self._view.tell(str(trial))
        return trial

    def _await_own_ring(self) -> None:
        """The job is healthy a few steps before its ranks have left the last trial's route."""
        self._audience.watch_job_become(Health.HEALTHY)
        self._audience.watch_steps(_STEPS)


def _jobs(placements: range, parts: Collection[str]) -> Iterator[tuple[str, float]]:
    view, trials = View(Console(highlight=False), MULTIPATH), {}
    with cluster_testbed(view, edit=lambda spec: spec.update(instrument=False)) as testbed:
        site, bench = testbed.site, Bench(testbed, view)
        site.kubectl("patch", "stragglerpolicy", "default", "--type=merge", _NO_FLAPPING)
        stock_ms = bench.step_ms(_OVERHEAD_STEPS)
        (fault := bench.slow_pair(0))(True)
        yield from {"stock_ms": stock_ms, "stock_slow_pair_ms": bench.step_ms(_STOCK_STEPS)}.items()
        fault(False)

        for name, flags in [("ddp", []), ("fsdp", ["--fsdp"])][: 1 + ("pair" in parts)]:
            bench.testbed.delete_job()
            bench = Bench(start_job(site, view, name, flags), view)
            if name == "ddp":
                yield "healthy_overhead", bench.step_ms(_OVERHEAD_STEPS) / stock_ms - 1
            if name == "ddp" and "spine" in parts:
                own = [bench.trial(bench.slow_spine(n), RemedyName.MULTIPATH) for n in placements]
                trials["multipath_{}"] = own
            if "pair" in parts:
                own = [bench.trial(bench.slow_pair(n), RemedyName.REORDER_RING) for n in placements]
                trials[f"ring_{{}}_{name}"] = own
    for name, own in trials.items():
        worst = min(own, key=lambda trial: trial.recovered)
        for figure in "recovered", "healthy_ms", "degraded_ms", "repaired_ms":
            yield name.format(figure), getattr(worst, figure)
        yield name.format("steps_to_repair"), max(trial.steps_to_repair for trial in own)
    yield "steps_to_repair", max(trial.steps_to_repair for own in trials.values() for trial in own)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--placements", type=int, default=5)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    options = parser.parse_args()
    parts = options.parts
    figures = measure_streams(options.placements) if "streams" in parts else {}
    if {"spine", "pair"} & set(parts):
        figures |= _jobs(range(options.placements), parts)
    rows = ((name, f"{value:.4g}") for name, value in figures.items())
    title = "The worst of the placements; compute is paced"
    publish("collectives", figures, title, [("Figure", "Value"), *rows])


if __name__ == "__main__":
    main()
