"""Pipeline schedules: evaluate, validate and plan. Deterministic, and standard library only."""

from paceline.pipeline.absorption import slack, slack_needed
from paceline.pipeline.bound import lower_bound
from paceline.pipeline.classics import (
    adaptra,
    interleaved_one_f_one_b,
    one_f_one_b,
    one_f_one_b_ms,
    whole_backward_ms,
    zero_bubble,
)
from paceline.pipeline.evaluator import (
    PlanError,
    Slot,
    makespan,
    peak_activations,
    timetable,
    validate,
)
from paceline.pipeline.model import (
    Action,
    Gaps,
    Operation,
    Order,
    Problem,
    actions,
    count_links,
    numbered,
    placement_of,
    spell,
)
from paceline.pipeline.planner import plan
from paceline.pipeline.rendezvous import pairings

__all__ = [
    "Action",
    "Gaps",
    "Operation",
    "Order",
    "PlanError",
    "Problem",
    "Slot",
    "actions",
    "adaptra",
    "count_links",
    "interleaved_one_f_one_b",
    "lower_bound",
    "makespan",
    "numbered",
    "one_f_one_b",
    "one_f_one_b_ms",
    "pairings",
    "peak_activations",
    "placement_of",
    "plan",
    "slack",
    "slack_needed",
    "spell",
    "timetable",
    "validate",
    "whole_backward_ms",
    "zero_bubble",
]
