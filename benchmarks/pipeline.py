"""Step times of a live pipeline with one slow link, under each schedule in turn."""

import os
import tempfile
import time
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

from rich.progress import track

from hedging import hedged_plan
from live_job import LiveJob, Measured, Setup, live_job
from paceline.api.diagnosis import Health
from paceline.local.job import LocalJob
from paceline.pipeline import Order, Problem, adaptra, makespan, one_f_one_b
from paceline.wire.directive import Directive
from paceline_lab.delays import DelayTable, both_ways
from paceline_lab.host import wait_until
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
WHOLE = replace(HEALTHY, backward_ms=(2 * OPERATION_MS,) * STAGES, weight_ms=(0.0,) * STAGES)
ROUNDS = 7
_MOST_STEPS_TO_SETTLE = 40


@dataclass
class Arm:
    title: str
    slow: bool = True
    watched: bool = True
    zero_bubble: bool = False
    """On torch's ScheduleInterleavedZeroBubble, with one stage a rank. Otherwise Schedule1F1B."""
    order: Order | None = None
    delegated: tuple[int, ...] = ()
    steps: list[Measured] = field(default_factory=list)

    @property
    def ms(self) -> float:
        return median(step.ms for step in self.steps)


def make_arms() -> dict[str, Arm]:
    hedged, all_links = hedged_plan(WHOLE, DELAY_MS), tuple(range(STAGES - 1))
    slow_link, whole_and_slow = (SLOW_LINK,), WHOLE.with_link(SLOW_LINK, DELAY_MS)
    return {
        "healthy_unwatched": Arm("Healthy, without Paceline", slow=False, watched=False),
        "healthy": Arm("Healthy", slow=False),
        "1f1b": Arm("torch's Schedule1F1B", watched=False),
        "delegation": Arm("Delegation alone", order=one_f_one_b(WHOLE), delegated=slow_link),
        "hedged": Arm("Hedged", order=hedged),
        "hedged_delegated": Arm("Hedged, all links delegated", order=hedged, delegated=all_links),
        "adaptra": Arm("Adaptra's rule", order=adaptra(whole_and_slow), delegated=slow_link),
        "repaired": Arm("Repaired"),
        "zero_bubble": Arm("torch's zero-bubble", zero_bubble=True),
        "zero_bubble_repaired": Arm("Zero-bubble, repaired", zero_bubble=True),
    }


class Bench:
    def __init__(self, folder: Path, arms: dict[str, Arm]) -> None:
        self.arms, self.delays, self.jobs = arms, folder / "delays.json", {}
        for name in (name for name, arm in arms.items() if arm.watched):
            (folder / name).mkdir()
            self.jobs[name] = LocalJob(folder / name)
        self.setups = {
            name: Setup(self.jobs[name].variables if arm.watched else {}, arm.zero_bubble)
            for name, arm in arms.items()
        }

    def run(self, live: LiveJob) -> None:
        for name, arm in self.arms.items():
            self._settle(live, name, arm)
        for name in "repaired", "zero_bubble_repaired":
            self._repair(live, name)
        for slow in track([False, True] * ROUNDS, "Measuring", auto_refresh=False, transient=True):
            # The healthy arms are quick, and the difference between them is small.
            names = [name for name, arm in self.arms.items() if arm.slow == slow]
            names = names if slow else names + names[::-1]
            self._set_delay(slow)
            for name in names:
                self.arms[name].steps.append(live.step(name))

        for name, job in self.jobs.items():
            if not _follows(self.arms[name], job):
                raise RuntimeError(f"the arm {name} has not run its plan")

    def _settle(self, live: LiveJob, name: str, arm: Arm) -> None:
        """Until the first step's set-up is over, and a fixed plan is in force."""
        live.step(name)
        if arm.order:
            job = self.jobs[name]
            order = Directive(
                job_uid=job.job.metadata.uid,
                attempt=job.job.status.attempt,
                generation=1,
                pipeline_order=arm.order,
                delegated_links=arm.delegated,
            )
            job.publish(order.encode())
            wait_until(f"{name} is in force", lambda: live.step(name) and _follows(arm, job))

    def _repair(self, live: LiveJob, name: str) -> None:
        """The real detector, planner and policy, which see nothing but the ranks' telemetry."""
        job, arm = self.jobs[name], self.arms[name]
        for slow, health in (False, Health.HEALTHY), (True, Health.MITIGATED):
            self._set_delay(slow)
            for _ in range(_MOST_STEPS_TO_SETTLE):
                live.step(name)
                job.catch_up()
                if job.job.status.health is health:
                    break
            else:
                raise RuntimeError(f"the job never became {health}: {job.events}")
        plan = job.remediations[-1].spec.proposal.pipeline
        assert plan
        arm.order, arm.delegated = plan.order, plan.delegated_links

    def _set_delay(self, slow: bool) -> None:
        DelayTable(self.delays).write(both_ways(SLOW_LINK, SLOW_LINK + 1, DELAY_MS * slow))
        time.sleep(2 * DELAY_MS / 1000)  # for the relays to empty, and to notice


def _follows(arm: Arm, job: LocalJob) -> bool:
    """Applied means observed, here too. An arm with no order takes on the job's own."""
    job.listen()
    window = job.engine.store.steps.view(datetime.now(UTC))
    pipeline = window and window.steps[-1].pipeline
    assert pipeline, "its ranks have reported"
    arm.order = arm.order or pipeline.own_order
    delegated = tuple(rank for rank, state in pipeline.delegation.items() if state == "On")
    return (pipeline.order, delegated) == (arm.order, arm.delegated)


def main() -> None:
    arms = make_arms()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), arms)
        with live_job(HEALTHY, bench.setups, bench.delays) as job:
            bench.run(job)
    proposal = bench.jobs["repaired"].remediations[-1].spec.proposal
    assert proposal.pipeline
    assert proposal.predicted_step_ms

    def model_ms(arm: Arm) -> float:
        timings = HEALTHY if arm.zero_bubble else WHOLE
        slowed = timings.with_link(SLOW_LINK, DELAY_MS * arm.slow)
        return makespan(slowed, arm.order or one_f_one_b(WHOLE))

    repaired_ms = arms["repaired"].ms
    ratios = {
        "speedup_vs_1f1b": arms["1f1b"].ms / repaired_ms,
        "speedup_vs_hedged": min(arms["hedged"].ms, arms["hedged_delegated"].ms) / repaired_ms,
        "speedup_vs_zero_bubble": arms["zero_bubble"].ms / arms["zero_bubble_repaired"].ms,
        "repaired_over_healthy": repaired_ms / arms["healthy"].ms,
        "healthy_overhead": arms["healthy"].ms / arms["healthy_unwatched"].ms - 1,
        "measured_delay_ms": proposal.pipeline.link_delay_ms[SLOW_LINK],
        "predicted_step_ms": proposal.predicted_step_ms,
        "load_average": os.getloadavg()[0],
    }
    figures, rows = dict(ratios), [("Arm", "Step, ms", "Range", "Model, ms", "Activations")]
    for name, arm in arms.items():
        held, times = max(s.activations for s in arm.steps), sorted(s.ms for s in arm.steps)
        model = model_ms(arm)
        figures |= {f"{name}_ms": arm.ms, f"{name}_model_ms": model, f"{name}_activations": held}
        spread = f"{times[0]:.0f} to {times[-1]:.0f}"
        rows.append((arm.title, f"{arm.ms:.0f}", spread, f"{model:.0f}", str(held)))
    publish("pipeline", figures, f"{DELAY_MS:g} ms on the last link; operations are paced", rows)
    for name, value in ratios.items():
        print(f"{name:24}{value:.3f}")


if __name__ == "__main__":
    main()
