"""Marks the time of each operation and transfer in one step, whichever order runs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from paceline.pipeline import Operation
from paceline_torch._failsafe import guarded
from paceline_torch._measure.timing import TimingEvent
from paceline_torch._measure.waits import Waits, WorkSpan
from paceline_torch._plugins.pipeline import schedules


class Receive(NamedTuple):
    posted: TimingEvent
    arrived: Future[TimingEvent]


@dataclass
class Traffic:
    """With one neighbour, in the order sent."""

    sent: list[TimingEvent] = field(default_factory=list)
    received: list[Receive] = field(default_factory=list)
    sent_bytes: int = 0


class Trace:
    def __init__(self, device: torch.device, waits: Waits | None) -> None:
        self._device, self.ready = device, TimingEvent(device)
        self._stalls = waits.step.stalls if waits else []
        self.times_stalls = bool(waits and waits.timing)
        self.spans = defaultdict[tuple[int, Operation | None], list[WorkSpan]](list)
        """By stage and operation, with None for the loss. None includes waiting for an input."""
        self.traffic = defaultdict[int, Traffic](Traffic)
        """By the neighbour's global rank."""
        self.last_ended = self.ready
        self.peak_activations = 0
        self.synchronized = False
        """Whether operations held collectives, and so may have waited for other pipelines."""

    def wrap(
        self,
        stages: Sequence[Any],
        method: Callable[..., Any],
        stage: int,
        operation: Operation | None,
    ) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            began, earlier_stalls = self.mark(), len(self._stalls)
            result = method(*args, **kwargs)
            self._note(stages, stage, operation, began, earlier_stalls)
            return result

        return timed

    @guarded
    def mark(self) -> TimingEvent:
        return TimingEvent(self._device)

    @guarded
    def note_send(self, peer: int, tensors: Sequence[torch.Tensor], at: TimingEvent) -> None:
        self.traffic[peer].sent.append(at)
        self.traffic[peer].sent_bytes += sum(tensor.nbytes for tensor in tensors)

    @guarded
    def _note(
        self,
        stages: Sequence[Any],
        stage: int,
        operation: Operation | None,
        began: TimingEvent | None,
        earlier_stalls: int,
    ) -> None:
        assert began, "Paceline is never turned on again"
        self.last_ended = TimingEvent(self._device)
        span = WorkSpan(began, self.last_ended, self._stalls[earlier_stalls:])
        self.spans[stage, operation].append(span)
        self.peak_activations = max(self.peak_activations, schedules.activations_held(stages))
