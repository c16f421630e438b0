"""Pipeline schedules: evaluate, validate and plan. Deterministic, and standard library only."""

from paceline.pipeline.absorption import slack, slack_needed
from paceline.pipeline.bound import lower_bound
from paceline.pipeline.classics import adaptra, one_f_one_b_ms, zero_bubble
from paceline.pipeline.evaluator import (
    PlanError,
    Slot,
    makespan,
    peak_activations,
    timetable,
    validate,
)
from paceline.pipeline.model import Gaps, Operation, Order, Problem, numbered
from paceline.pipeline.planner import plan
from paceline.pipeline.rendezvous import pairings

__all__ = [
    "Gaps",
    "Operation",
    "Order",
    "PlanError",
    "Problem",
    "Slot",
    "adaptra",
    "lower_bound",
    "makespan",
    "numbered",
    "one_f_one_b_ms",
    "pairings",
    "peak_activations",
    "plan",
    "slack",
    "slack_needed",
    "timetable",
    "validate",
    "zero_bubble",
]
