"""Paceline inside the training process. It needs nothing but torch."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paceline_torch._observe import observe
    from paceline_torch._plugins.batches.loop import balanced
    from paceline_torch._plugins.batches.trainer import BalancedTrainerMixin
    from paceline_torch._plugins.pipeline.adaptive_schedule import AdaptiveSchedule
    from paceline_torch._plugins.routes.reduction.options import adapt_reduction

__all__ = ["AdaptiveSchedule", "BalancedTrainerMixin", "adapt_reduction", "balanced", "observe"]

# Loaded on first use, so that a job with no pipeline never pays for importing torch's.
_MODULES = {
    "AdaptiveSchedule": "_plugins.pipeline.adaptive_schedule",
    "adapt_reduction": "_plugins.routes.reduction.options",
    "balanced": "_plugins.batches.loop",
    "BalancedTrainerMixin": "_plugins.batches.trainer",
    "observe": "_observe",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
