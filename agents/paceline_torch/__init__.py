"""Paceline inside the training process. It needs nothing but torch."""

from paceline_torch._observe import observe
from paceline_torch._reduction.hook import adapt_reduction
from paceline_torch._schedule import AdaptiveSchedule

__all__ = ["AdaptiveSchedule", "adapt_reduction", "observe"]
