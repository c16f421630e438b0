"""Tells from the pace alone that comparing all ranks, which is costly, would find nothing new."""

import numpy as np

from paceline.api.diagnosis import FindingKind
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.base import Prior
from paceline.detect.collective.series import rolling
from paceline.telemetry.store import Telemetry
from paceline.telemetry.sums import Steps
from paceline.wire.sampling import LARGE_JOB_RANKS, LARGE_JOB_STRIDE

_STEADY_STEPS, _COMPARE_EVERY_STEPS = 12, 64
# A rank that is late from the start takes this many to prove.
_ALWAYS_COMPARED_STEPS = 24


def is_steady(
    steps: Steps, judged: int, telemetry: Telemetry, prior: Prior, policy: StragglerPolicySpec
) -> bool:
    """`steps` are one process's, and `judged` is the last of them that an earlier pass had."""
    baseline, last = prior.baseline, int(steps.number[-1])
    unplaced = any(f.kind is FindingKind.NETWORK and not f.port for f in prior.findings)
    if not baseline or (unplaced and any(node.recent for node in telemetry.nics.values())):
        return False
    # Jobs that began together are compared at different moments.
    large = len(telemetry.heartbeats.latest) >= LARGE_JOB_RANKS
    phase = round(1000 * baseline.step_ms)
    every = _COMPARE_EVERY_STEPS * (LARGE_JOB_STRIDE if large else 1)
    if (last + phase) // every != (judged + phase) // every:
        return False
    # Each comparison of a large job takes long, and adds few steps to the last.
    too_soon = judged >= 0 and large and last // _STEADY_STEPS == judged // _STEADY_STEPS
    if judged - steps.number[0] < _ALWAYS_COMPARED_STEPS or (too_soon and prior.findings):
        return too_soon

    if steps.blur_us[-1]:  # one process's dumps tell the time too coarsely to show a move
        return last == judged

    persistence, share = policy.persistence.steps, policy.slowdown_share / 2
    # By count, since the steps before a move may have been thinned.
    first = int(np.searchsorted(steps.number, judged, "right")) - persistence - _STEADY_STEPS
    recent_us = steps.duration_us[max(0, first) :]
    steps_ms = recent_us[recent_us > 0] / 1000
    if not (levels := rolling(steps_ms, min(persistence, max(1, len(steps_ms))), 0.5)).size:
        return False
    # Every fault costs step time, so a job that is on pace has no new one.
    on_pace = not prior.findings and levels.max() <= baseline.step_ms * (1 + share)
    even = np.ptp(levels) <= share * levels.min()
    faster = levels.max() < baseline.step_ms * (1 - share)
    return bool((on_pace or even) and not faster)
