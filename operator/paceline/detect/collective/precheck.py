"""Tells cheaply that a job goes on as before. Comparing all ranks, which is costly, can wait."""

import math
from collections.abc import Sequence
from statistics import median

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from paceline.api.diagnosis import FindingKind
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.base import Prior
from paceline.telemetry.nccl.cadence import dump_interval_us, find_cadence, step_lengths_ms
from paceline.telemetry.nccl.operations import Process, merge
from paceline.telemetry.sources.heartbeats import Heartbeats
from paceline.telemetry.sources.inspector import InspectorLogs
from paceline.telemetry.store import Telemetry

_STEADY_STEPS, _COMPARE_EVERY_STEPS = 12, 64
_COMPARE_EVERY_US = 60 * 10**6
_LEAST_SHARE_OF_A_STEP = 0.75


def steady_steps_ms(
    telemetry: Telemetry, prior: Prior, policy: StragglerPolicySpec
) -> Sequence[float]:
    """The recent steps' times if comparing all ranks would find nothing new, and otherwise none."""
    unplaced = any(f.kind is FindingKind.NETWORK and not f.port for f in prior.findings)
    if not prior.baseline or (unplaced and any(node.recent for node in telemetry.nics.values())):
        return ()
    if telemetry.heartbeats.step_ms:
        return _by_heartbeats(telemetry.heartbeats, policy)

    # A late rank waits for nobody, so it takes two hosts to be sure of seeing a wait.
    logs = telemetry.inspector
    news = logs.new
    if not news or (first := min(news)).host == (last := max(news)).host:
        return ()
    minutes = logs.operations[first].logged_us[-news[first] - 1 :] // _COMPARE_EVERY_US
    if minutes[0] != minutes[-1] or not _by_operations(logs, last.process, policy):
        return ()
    steps_ms = _by_operations(logs, first.process, policy)
    # One stage alone may mistake a microbatch for a step.
    known_ms = prior.baseline.step_ms + max((f.cost_ms or 0 for f in prior.findings), default=0)
    return steps_ms if steps_ms and steps_ms[-1] >= _LEAST_SHARE_OF_A_STEP * known_ms else ()


def _by_heartbeats(heartbeats: Heartbeats, policy: StragglerPolicySpec) -> Sequence[float]:
    count = policy.persistence.steps + _STEADY_STEPS + heartbeats.new_steps
    due = heartbeats.steps[0].steps_done % _COMPARE_EVERY_STEPS < heartbeats.new_steps
    if due or len(recent := heartbeats.step_ms[-count:]) < count:
        return ()
    level = median(recent)
    even = all(abs(ms - level) <= level * policy.slowdown_share / 2 for ms in recent)
    return heartbeats.step_ms if even else ()


def _by_operations(
    logs: InspectorLogs, process: Process, policy: StragglerPolicySpec
) -> Sequence[float]:
    """Dumps blur a step's length, but not the time that it spends in operations."""
    news = {s: count for s, count in logs.new.items() if s.process == process}
    own = merge([{stream: logs.operations[stream] for stream in news}])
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
