"""An unmodified all-reduce with its busiest spine spoilt: ECMP, by hand, Flow, Spray."""

import argparse
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import yaml
from rich.console import Console

from paceline_lab.cluster import faults, routes
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import NODES, SPINES, Spine
from paceline_lab.demo.on_cluster import ClusterTestbed, cluster_testbed
from paceline_lab.demo.run import Step
from paceline_lab.demo.script import PATHS, SLOW_MEGABITS, SPINE_MEGABITS
from paceline_lab.demo.view import View
from paceline_lab.host import LabError, wait_until
from paceline_lab.paths import FABRIC_EXAMPLES
from results import publish

FAULTS: dict[str, Callable[[Site, Spine], None]] = {
    "slow": lambda site, spine: faults.throttle_spine(site, spine, SLOW_MEGABITS),
    "delayed": lambda site, spine: faults.delay_spine(site, spine, 20),
    "lossy": lambda site, spine: faults.spoil(site, spine, loss=10),
}
STRATEGIES = "Flow", "Spray"
_MOST_STEPS, _LEAST_STEPS, _ENOUGH_S = 20, 3, 7.0
_STEPS_WATCHED_BEFORE = 30  # some ten seconds, in which the agents learn where the flows are
_LEAST_COST = 0.1  # a share of a smaller loss than this is mostly noise
_WORSE = {"lost_time_recovered": min, "over_best_manual": max, "seconds_to_repair": max}
_PATIENCE_S = 60
# A run asks for 30 repairs of one job, and the default policy allows 20 in an hour.
_MORE_BUDGET = '--patch={"spec": {"remedies": {"reweightPaths": {"budget": {"actions": 1000}}}}}'
_PAIRS = [(node, peer) for node in NODES for peer in NODES if node != peer]


@dataclass(frozen=True)
class Repair:
    step_ms: float
    seconds: float
    """From the start of the fault to the end of the first whole step under the plan."""


@dataclass(frozen=True)
class Trial:
    healthy_ms: float
    ecmp_ms: float
    manual_ms: float
    repairs: dict[str, Repair]

    def figures(self, strategy: str) -> dict[str, float]:
        repair = self.repairs[strategy]
        lost_ms = self.ecmp_ms - self.healthy_ms
        figures = {
            "over_best_manual": repair.step_ms / self.manual_ms,
            "seconds_to_repair": repair.seconds,
        }
        if lost_ms >= _LEAST_COST * self.healthy_ms:
            figures["lost_time_recovered"] = (self.ecmp_ms - repair.step_ms) / lost_ms
        return figures


class Bench:
    def __init__(self, testbed: ClusterTestbed) -> None:
        self._site, self._log = testbed.site, testbed.log
        self._fabric = yaml.safe_load((FABRIC_EXAMPLES / "linux.yaml").read_text())
        self._site.kubectl("patch", "stragglerpolicy", "default", "--type=merge", _MORE_BUDGET)
        self._next_step()

    def trial(self, fault: str, placement: int) -> Trial:
        site = self._site
        self._place(placement)
        before = routes.forwarded_bytes(site)
        healthy_ms, spine = self._step_ms(), routes.busiest_spine(site, before)

        FAULTS[fault](site, spine)
        ecmp_ms = self._step_ms()
        manual_ms = min(self._drained_ms(spine, placement), self._pinned_ms(spine))
        self._mend(spine)
        repairs = {name: self._repair(name, fault, spine, placement) for name in STRATEGIES}
        return Trial(healthy_ms, ecmp_ms, manual_ms, repairs)

    def _repair(self, strategy: str, fault: str, spine: Spine, placement: int) -> Repair:
        """Paceline runs as installed, and is told nothing."""
        site, kubectl = self._site, self._site.kubectl
        self._place(placement)
        self._fabric["spec"]["strategy"] = strategy
        kubectl.apply(self._fabric)
        kubectl("wait", "fabric/lab", "--for=condition=PathsHealthy", "--timeout=60s")
        for _ in range(_STEPS_WATCHED_BEFORE):
            self._next_step()

        began = time.monotonic()
        FAULTS[fault](site, spine)

        def moved() -> bool:
            self._next_step()
            return all(share < 1 for share in routes.shares(site, spine))

        try:
            wait_until("every node has moved its traffic", moved, _PATIENCE_S, period_s=0)
        except LabError:  # it then counts as a repair that has taken so long, and won nothing
            issues = kubectl.get("fabric", "lab")["status"].get("faults")
            print(f"No repair under {strategy}. The Fabric's faults are: {issues}")
        seconds = self._next_step().seen_at - began
        repair = Repair(self._step_ms(), seconds)
        self._mend(spine)
        kubectl("delete", "fabric", "lab")
        return repair

    def _drained_ms(self, bad: Spine, placement: int) -> float:
        self._place(placement, without=bad)
        return self._step_ms()

    def _pinned_ms(self, bad: Spine) -> float:
        """Each node's flows to each peer get a good spine to themselves, out and in."""
        good = [spine for spine in SPINES if spine != bad]
        for node, peer in _PAIRS:
            own = good[(peer.number - node.number) % len(NODES) - 1]
            routes.lay_out(self._site, node, peer, [own])
        return self._step_ms()

    def _place(self, placement: int, without: Spine | None = None) -> None:
        dice = random.Random(placement)
        for node, peer in _PAIRS:
            order = dice.sample(SPINES, len(SPINES))
            routes.lay_out(self._site, node, peer, [spine for spine in order if spine != without])

    def _mend(self, spine: Spine) -> None:
        faults.throttle_spine(self._site, spine, SPINE_MEGABITS)
        faults.delay_spine(self._site, spine, 0)
        faults.spoil(self._site, spine)

    def _step_ms(self) -> float:
        """The median, as the script timed it, from the step after the one under way."""
        self._next_step()
        steps: list[Step] = []
        enough_at = time.monotonic() + _ENOUGH_S
        while len(steps) < (_MOST_STEPS if time.monotonic() < enough_at else _LEAST_STEPS):
            steps += wait_until("a step ends", self._log.new_steps, period_s=0.02)
        return median(step.ms for step in steps)

    def _next_step(self) -> Step:
        self._log.new_steps()
        return wait_until("a step ends", self._log.new_steps, period_s=0.02)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--placements", type=int, default=5)
    parser.add_argument("--fault", choices=FAULTS, action="append")
    options = parser.parse_args()

    view, trials = View(Console(highlight=False), PATHS), {}
    with cluster_testbed(view) as testbed:
        bench = Bench(testbed)
        for fault in options.fault or FAULTS:
            for placement in range(options.placements):
                trial = trials[fault, placement] = bench.trial(fault, placement)
                view.tell(f"A {fault} spine, placement {placement + 1}: {_in_words(trial)}")
    _report(trials)


def _in_words(trial: Trial) -> str:
    times = {"healthy": trial.healthy_ms, "ECMP": trial.ecmp_ms, "by hand": trial.manual_ms}
    words = [f"{name} {ms:.0f} ms" for name, ms in times.items()]
    words += [
        f"{name} {r.step_ms:.0f} ms in {r.seconds:.1f} s" for name, r in trial.repairs.items()
    ]
    return ", ".join(words)


def _report(trials: dict[tuple[str, int], Trial]) -> None:
    figures: dict[str, float] = {}
    rows = [["Spine", "Arm", "Step, ms", "Recovered", "Over best manual", "Repair, s"]]

    def add(fault: str, arm: str, times: list[float], *cells: str) -> None:
        figures[f"{fault}_{arm.lower()}_worst_ms"] = max(times)
        rows.append([fault, arm, f"{min(times):.0f} to {max(times):.0f}", *cells])

    for fault in dict.fromkeys(fault for fault, _ in trials):
        own = [trial for (name, _), trial in trials.items() if name == fault]
        add(fault, "Healthy", [trial.healthy_ms for trial in own])
        add(fault, "ECMP", [trial.ecmp_ms for trial in own])
        add(fault, "Manual", [trial.manual_ms for trial in own])
        for strategy in STRATEGIES:
            each = [trial.figures(strategy) for trial in own]
            worst = {
                name: worse(values)
                for name, worse in _WORSE.items()
                if (values := [one[name] for one in each if name in one])
            }
            times = [trial.repairs[strategy].step_ms for trial in own]
            add(fault, strategy, times, *(f"{worst[n]:.2f}" if n in worst else "" for n in _WORSE))
            prefix = "" if (fault, strategy) == ("slow", "Flow") else f"{fault}_{strategy.lower()}_"
            figures |= {prefix + name: value for name, value in worst.items()}
    if "slow_spray_lost_time_recovered" in figures:
        figures["spray_recovered"] = figures["slow_spray_lost_time_recovered"]
    publish("paths", figures, "The worst of the placements; compute is paced", rows)


if __name__ == "__main__":
    main()
