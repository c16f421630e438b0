"""Pipeline schedules: evaluate, validate and plan. Deterministic, and standard library only."""

from paceline.pipeline.evaluator import PlanError, makespan, peak_activations, validate
from paceline.pipeline.model import Operation, Order, Problem, numbered
from paceline.pipeline.planner import plan

__all__ = [
    "Operation",
    "Order",
    "PlanError",
    "Problem",
    "makespan",
    "numbered",
    "peak_activations",
    "plan",
    "validate",
]
