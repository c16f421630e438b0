"""The remedies. Each is a plug-in of the runtime, and any of them may be in force together."""

from collections.abc import Sequence
from typing import Any, Protocol

from paceline.wire.directive import Directive
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._agreement.directives import Change
from paceline_torch._measure.timing import TimingEvent


class RecordPart(Protocol):
    """What a plug-in has to say about one step."""

    @property
    def reached(self) -> bool:
        """Whether the device has got far enough for `fields` to be read without waiting."""

    def fields(self, began: TimingEvent) -> dict[str, Any]:
        """Fields of the step's record. `began` is the step's start."""


class Plugin(Protocol):
    """All ranks must add the same plug-ins, in the same order."""

    @property
    def instructions(self) -> Sequence[str]:
        """The fields of a directive that it follows."""

    def check(self, directive: Directive) -> None:
        """Raises DirectiveError or PlanError to object. It runs in the background."""

    def prepare(self, directive: Directive, ballot: Ballot) -> Change:
        """Like `check`, on all ranks at once. Training is not affected until the change applies."""

    def begin_step(self) -> None:
        """It runs on the training thread, before any change that is due."""

    def end_step(self) -> RecordPart | None: ...

    def close(self) -> None:
        """Lets go of every group, connection and thread, since the run has ended."""
