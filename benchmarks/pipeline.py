"""Step times of a live pipeline with one slow link, under each schedule in turn."""

import os
import tempfile
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

from paceline_lab.loop import FolderLoop
from rich.progress import track

from hedging import hedged_plan
from live_job import LiveJob, Measured, Setup, live_job
from paceline.api.diagnosis import Health
from paceline.pipeline import Order, Problem, adaptra, makespan, one_f_one_b_ms, zero_bubble
from paceline.wire.directive import Directive
from paceline_lab.delays import DelayTable, both_ways
from paceline_torch._agreement import LAG_STEPS
from results import publish

# The case s4n24-L2_60-cap8, with every time doubled.
STAGES, MICROBATCHES, CAP, OPERATION_MS, SLOW_LINK, DELAY_MS = 4, 24, 8, 20.0, 2, 120.0
HEALTHY = Problem(
    microbatches=MICROBATCHES,
    forward_ms=(OPERATION_MS,) * STAGES,
    backward_ms=(OPERATION_MS,) * STAGES,
    weight_ms=(OPERATION_MS,) * STAGES,
    link_delay_ms=(0.0,) * (STAGES - 1),
    max_activations=(CAP,) * STAGES,
)
SLOW = HEALTHY.with_link(SLOW_LINK, DELAY_MS)
ROUNDS = 7
_MOST_STEPS_TO_SETTLE = 40


@dataclass
class Arm:
    title: str
    slow: bool = True
    order: Order | None = None
    delegated: tuple[int, ...] = ()
    steps: list[Measured] = field(default_factory=list)

    @property
    def ms(self) -> float:
        return median(step.ms for step in self.steps)


def make_arms() -> dict[str, Arm]:
    hedged, all_links = hedged_plan(HEALTHY, DELAY_MS), tuple(range(STAGES - 1))
    return {
        "healthy_unwatched": Arm("Healthy, no telemetry or agreement", slow=False),
        "healthy": Arm("Healthy", slow=False),
        "1f1b": Arm("torch's Schedule1F1B"),
        "zero_bubble": Arm("Fixed zero-bubble", order=zero_bubble(HEALTHY)),
        "delegation": Arm("Delegation alone", order=zero_bubble(HEALTHY), delegated=(SLOW_LINK,)),
        "hedged": Arm("Hedged", order=hedged),
        "hedged_delegated": Arm("Hedged, all links delegated", order=hedged, delegated=all_links),
        "adaptra": Arm("Adaptra's rule, delegated", order=adaptra(SLOW), delegated=(SLOW_LINK,)),
        "repaired": Arm("Repaired"),
    }


class Bench:
    def __init__(self, folder: Path, arms: dict[str, Arm]) -> None:
        self.arms, self.delays, self.loops = arms, folder / "delays.json", {}
        for name in arms.keys() - {"healthy_unwatched", "1f1b"}:
            (folder / name).mkdir()
            self.loops[name] = FolderLoop(folder / name, STAGES)
        self.setups = {
            name: Setup(self.loops[name].environment if name in self.loops else {}, name == "1f1b")
            for name in arms
        }

    def run(self, job: LiveJob) -> None:
        for name, arm in self.arms.items():
            self._settle(job, name, arm)
        self._repair(job)
        for slow in track([False, True] * ROUNDS, "Measuring", auto_refresh=False, transient=True):
            # The healthy arms are quick, and the difference between them is small.
            names = [name for name, arm in self.arms.items() if arm.slow == slow]
            names = names if slow else names + names[::-1]
            self._set_delay(slow)
            for name in names:
                self.arms[name].steps.append(job.step(name))

        for name, loop in self.loops.items():
            _check(self.arms[name], loop)

    def _settle(self, job: LiveJob, name: str, arm: Arm) -> None:
        """Until the first step's set-up is over, and a fixed plan is in force."""
        job.step(name)
        if arm.order:
            loop = self.loops[name]
            order = Directive(
                job_uid=loop.job.metadata.uid,
                attempt=loop.job.status.attempt,
                generation=1,
                pipeline_order=arm.order,
                delegated_links=arm.delegated,
            )
            loop.publish(order.encode())
            for _ in range(LAG_STEPS + 1):
                job.step(name)
            _check(arm, loop)

    def _repair(self, job: LiveJob) -> None:
        """The real detector, planner and policy, which see nothing but the ranks' telemetry."""
        loop, arm = self.loops["repaired"], self.arms["repaired"]
        for slow, health in (False, Health.HEALTHY), (True, Health.MITIGATED):
            self._set_delay(slow)
            for _ in range(_MOST_STEPS_TO_SETTLE):
                job.step("repaired")
                loop.catch_up()
                if loop.job.status.health is health:
                    break
            else:
                raise RuntimeError(f"the job never became {health}: {loop.notices}")
        plan = loop.remediations[-1].spec.proposal.pipeline
        assert plan
        arm.order, arm.delegated = plan.order, plan.delegated_links

    def _set_delay(self, slow: bool) -> None:
        DelayTable(self.delays).write(both_ways(SLOW_LINK, SLOW_LINK + 1, DELAY_MS * slow))
        time.sleep(2 * DELAY_MS / 1000)  # for the relays to empty, and to notice


def _check(arm: Arm, loop: FolderLoop) -> None:
    """Applied means observed, here too. An arm with no order takes on the job's own."""
    loop.listen()
    window = loop.recorder.history.window(datetime.now(UTC))
    pipeline = window and window.steps[-1].pipeline
    assert pipeline, "its ranks have reported"
    arm.order = arm.order or pipeline.own_order
    delegated = tuple(rank for rank, state in pipeline.delegation.items() if state == "On")
    if (pipeline.order, delegated) != (arm.order, arm.delegated):
        raise RuntimeError(f"the arm {arm.title!r} has not run its plan")


def main() -> None:
    arms = make_arms()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), arms)
        with live_job(HEALTHY, bench.setups, bench.delays) as job:
            bench.run(job)
    proposal = bench.loops["repaired"].remediations[-1].spec.proposal
    assert proposal.pipeline
    assert proposal.predicted_step_ms

    def model_ms(name: str, arm: Arm) -> float:
        timings, order = SLOW if arm.slow else HEALTHY, arm.order or arms["healthy"].order
        assert order
        return one_f_one_b_ms(timings) if name == "1f1b" else makespan(timings, order)

    repaired_ms = arms["repaired"].ms
    ratios = {
        "speedup_vs_1f1b": arms["1f1b"].ms / repaired_ms,
        "speedup_vs_hedged": min(arms["hedged"].ms, arms["hedged_delegated"].ms) / repaired_ms,
        "repaired_over_healthy": repaired_ms / arms["healthy"].ms,
        "healthy_overhead": arms["healthy"].ms / arms["healthy_unwatched"].ms - 1,
        "measured_delay_ms": proposal.pipeline.link_delay_ms[SLOW_LINK],
        "predicted_step_ms": proposal.predicted_step_ms,
        "load_average": os.getloadavg()[0],
    }
    figures, rows = dict(ratios), [("Arm", "Step, ms", "Range", "Model, ms", "Activations")]
    for name, arm in arms.items():
        held, times = max(s.activations for s in arm.steps), sorted(s.ms for s in arm.steps)
        model = model_ms(name, arm)
        figures |= {f"{name}_ms": arm.ms, f"{name}_model_ms": model, f"{name}_activations": held}
        spread = f"{times[0]:.0f} to {times[-1]:.0f}"
        rows.append((arm.title, f"{arm.ms:.0f}", spread, f"{model:.0f}", str(held)))
    publish("pipeline", figures, f"{DELAY_MS:g} ms on the last link; operations are paced", rows)
    for name, value in ratios.items():
        print(f"{name:24}{value:.3f}")


if __name__ == "__main__":
    main()
