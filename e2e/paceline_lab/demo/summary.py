"""A finished run's figures."""

import json
from dataclasses import asdict, dataclass
from statistics import median

from paceline.detect.pipeline.baseline import WARM_UP_STEPS
from paceline_lab.demo.run import Run


@dataclass(frozen=True, kw_only=True)
class Summary:
    healthy_step_ms: float
    degraded_step_ms: float
    repaired_step_ms: float
    seconds_to_repair: float
    """From the start of the fault to the end of the first repaired step."""
    pod_restarts: int

    @property
    def share_won_back(self) -> float:
        lost_ms = self.degraded_step_ms - self.healthy_step_ms
        return (self.degraded_step_ms - self.repaired_step_ms) / lost_ms

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"


def summarize(run: Run) -> Summary:
    """Medians of whole steps. A step in which the fault or the plan changed counts for neither."""
    assert run.fault_began_in is not None
    assert run.fault_ended_in is not None
    began, switches = run.fault_began_in, run.switches
    # Routes change in the middle of a step, and a pipeline's plan between two.
    last_degraded = switches[0] - 1 - bool(run.rerouted_from)

    def typical_ms(after: int, before: int) -> float:
        return round(median(step.ms for step in run.steps if after < step.number < before), 1)

    first_repaired = next(step for step in run.steps if step.number == switches[-1])
    return Summary(
        healthy_step_ms=typical_ms(WARM_UP_STEPS, began),
        degraded_step_ms=typical_ms(began, max(last_degraded, began + 1) + 1),
        repaired_step_ms=typical_ms(switches[-1], run.fault_ended_in),
        seconds_to_repair=round(first_repaired.seen_at - run.fault_started_at, 1),
        pod_restarts=run.job.restarts,
    )
