"""Recognises what makes a job's steps or ranks uneven by its own doing. No host is at fault."""

from collections.abc import Iterator

import numpy as np

from paceline.api.diagnosis import Trait
from paceline.detect.collective.reference import COMPARABLE_STEPS, Reference
from paceline.detect.collective.series import noise, rolling, typical
from paceline.telemetry.nccl.operations import Flags
from paceline.telemetry.timeline import Timeline

_PAUSE = 1.5
"""Times the steps around it."""
_WARM_UP_STEPS, _AROUND = 3, 7


def find_traits(
    timeline: Timeline, reference: Reference, healthy: Flags, share: float
) -> Iterator[Trait]:
    """From the steps in which no fault was found."""
    healthy = (
        healthy & np.roll(healthy, 1) & np.roll(healthy, -1) & (timeline.steps > _WARM_UP_STEPS)
    )
    steps_ms, waits = reference.steps_ms[healthy], reference.waits_ms[:, healthy]
    if len(steps_ms) < COMPARABLE_STEPS:
        return
    around = rolling(np.pad(steps_ms, _AROUND // 2, mode="reflect"), _AROUND, 0.5)
    if (steps_ms > _PAUSE * around + timeline.blur_ms).any():
        yield Trait.PAUSES

    tolerated_ms = share * reference.step_ms
    turns = np.array([noise(waits[a] - waits[b]) for a, b, *_ in timeline.like_groups])
    # Waits that overlap compute vary in any job, so the steps must vary too.
    varies = noise(steps_ms) > tolerated_ms / 4 + timeline.blur_ms / 10
    if varies and turns.size and typical(turns) > tolerated_ms / 2:
        yield Trait.UNEVEN_BATCHES

    # A heavy stage waits least, and so do all its replicas.
    least = typical(waits).argmin()
    stage = [peer for peer, role in enumerate(timeline.roles) if role == timeline.roles[least]]
    others = np.delete(typical(waits), stage)
    if (
        others.size
        and timeline.has_pipeline
        and others.min() - typical(waits)[stage].max() > tolerated_ms
    ):
        yield Trait.HEAVY_STAGE
