"""Sound objects for tests to vary."""

from datetime import UTC, datetime
from itertools import accumulate

from paceline.api import TrainingJob
from paceline.pipeline import Problem
from paceline.wire.records import LinkEnd, StageRecord, StepRecord

NOW = datetime(2026, 1, 1, tzinfo=UTC)
LEAD_MS = 1000
"""How long before its step's first send every receive of a link is posted."""


def problem(stages=4, microbatches=12, cap=8, delays=None, operation_ms=20.0):
    times = (operation_ms,) * stages
    return Problem(
        microbatches=microbatches,
        forward_ms=times,
        backward_ms=times,
        weight_ms=times,
        link_delay_ms=tuple(delays or [0.0] * (stages - 1)),
        max_activations=(cap,) * stages,
    )


def training_job(status=None, pod=None, **spec):
    template = {"spec": pod or {"containers": [{"name": "trainer", "image": "trainer"}]}}
    return TrainingJob.model_validate(
        {
            "metadata": {"name": "llama", "namespace": "team", "uid": "job-uid"},
            "spec": {"nodes": 4, "template": template, **spec},
            "status": status or {},
        }
    )


def stage_record(index=0, **changes):
    fields = {
        "index": index,
        "stages": 2,
        "microbatches": 2,
        "max_activations": 2,
        "peak_activations": 1,
        "order": "FBWFBW",
        "own_order": "FBWFBW",
        "forward_ms": 1,
        "backward_ms": 1,
        "weight_ms": 1,
        "wait_ms": 0,
    }
    return StageRecord(**fields | changes)


def link_ends(delay_ms, gaps_ms=(0, 0), sent_ms=(0, 20, 40, 60), clock_offset_ms=5000):
    """The upstream end and the downstream one, with a gap for activations and for gradients."""

    def across(times, gap):
        return list(accumulate((ms + delay_ms for ms in times), lambda a, b: max(a + gap, b)))

    arrived = across(sent_ms, gaps_ms[0])
    answered = [ms + 40 for ms in arrived]
    posted = [-LEAD_MS] * len(sent_ms)

    def end(sent, arrived, offset_ms):
        sent, arrived, early = (
            tuple(ms + offset_ms for ms in times) for times in (sent, arrived, posted)
        )
        return LinkEnd(sent_ms=sent, arrived_ms=arrived, posted_ms=early)

    return end(sent_ms, across(answered, gaps_ms[1]), 0), end(answered, arrived, clock_offset_ms)


def step_record(step=0, rank=0, **changes):
    fields = {"run": "0.0", "rank": rank, "world_size": 2, "step": step, "step_ms": 100.0}
    return StepRecord(**fields | changes)


def pod(index, exit_code=None, at="", restarts=0, **status):
    """On a node, with its trainer running unless it has an exit code."""
    ended = {"terminated": {"exitCode": exit_code, "finishedAt": at}}
    state = {"running": {}} if exit_code is None else ended
    trainer = {"name": "trainer", "state": state, "restartCount": restarts}
    phase = {None: "Running", 0: "Succeeded"}.get(exit_code, "Failed")
    annotations = {"batch.kubernetes.io/job-completion-index": str(index)}
    return {
        "metadata": {"name": f"pod-{index}", "uid": f"uid-{index}", "annotations": annotations},
        "spec": {"nodeName": f"node-{index}", "containers": [{"name": "trainer"}]},
        "status": {"phase": phase, "containerStatuses": [trainer], **status},
    }
