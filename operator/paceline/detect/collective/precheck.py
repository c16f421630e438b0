"""Tells cheaply that a job goes on as before. Comparing all ranks, which is costly, can wait."""

import math
from collections.abc import Sequence
from statistics import median

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from paceline.api.diagnosis import FindingKind
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.diagnosis import Diagnosis
from paceline.telemetry.nccl.cadence import dump_interval_us, find_cadence, step_lengths_ms
from paceline.telemetry.nccl.operations import Process, merge
from paceline.telemetry.store import GangWindow

_STEADY_STEPS, _LOOK_EVERY_STEPS = 12, 64
_LOOK_EVERY_US = 60 * 10**6
_LEAST_SHARE_OF_A_STEP = 0.75


def steady_steps_ms(
    gang: GangWindow, before: Diagnosis, policy: StragglerPolicySpec
) -> Sequence[float]:
    """The recent steps' times if a closer look would find nothing new, and otherwise none."""
    unplaced = any(f.kind is FindingKind.NETWORK and not f.port for f in before.findings)
    if not before.baseline or (unplaced and any(node.recent for node in gang.anomalies.values())):
        return ()
    if gang.step_ms:
        return _by_heartbeats(gang, policy)

    # A late rank waits for nobody, so it takes two hosts to be sure of seeing a wait.
    news = gang.new_operations
    if not news or (first := min(news)).host == (last := max(news)).host:
        return ()
    minutes = gang.arrived[first].logged_us[-news[first] - 1 :] // _LOOK_EVERY_US
    if minutes[0] != minutes[-1] or not _by_operations(gang, last.process, policy):
        return ()
    steps_ms = _by_operations(gang, first.process, policy)
    # One stage alone may mistake a microbatch for a step.
    known_ms = before.baseline.step_ms + max((f.cost_ms or 0 for f in before.findings), default=0)
    return steps_ms if steps_ms and steps_ms[-1] >= _LEAST_SHARE_OF_A_STEP * known_ms else ()


def _by_heartbeats(gang: GangWindow, policy: StragglerPolicySpec) -> Sequence[float]:
    count = policy.persistence.steps + _STEADY_STEPS + gang.new_steps
    due = gang.steps[0].steps_done % _LOOK_EVERY_STEPS < gang.new_steps
    if due or len(recent := gang.step_ms[-count:]) < count:
        return ()
    level = median(recent)
    even = all(abs(ms - level) <= level * policy.slowdown_share / 2 for ms in recent)
    return gang.step_ms if even else ()


def _by_operations(
    gang: GangWindow, process: Process, policy: StragglerPolicySpec
) -> Sequence[float]:
    """Dumps blur a step's length, but not the time that it spends in operations."""
    news = {s: count for s, count in gang.new_operations.items() if s.process == process}
    own = merge([{stream: gang.arrived[stream] for stream in news}])
    # Before 2.30 a plugin does not log the waits in Send and Recv.
    if not all(stream.name for stream in own) or not (cadence := find_cadence(own, {})):
        return ()
    per_step = {stream: round(len(rows) / max(1, cadence.steps)) for stream, rows in own.items()}
    if not (repeats := {stream: count for stream, count in per_step.items() if count}):
        return ()
    new_steps = math.ceil(max(news[stream] / count for stream, count in repeats.items()))
    steps = policy.persistence.steps + _STEADY_STEPS + new_steps
    if any(len(own[stream]) < steps * count for stream, count in repeats.items()):
        return ()

    in_operations_us = np.zeros(steps)
    for stream, count in repeats.items():
        in_operations_us += own[stream].duration_us[-steps * count :].reshape(steps, -1).sum(axis=1)
    spells = sliding_window_view(in_operations_us, policy.persistence.steps + 1)
    moved_us = spells.min(axis=1).max() - spells.max(axis=1).min()
    if moved_us > cadence.step_us * policy.slowdown_share / 2:
        return ()
    return step_lengths_ms(*cadence.readings(dump_interval_us(own)))
