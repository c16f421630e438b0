"""The plug-in that probes the links of a job's DDP and FSDP2 models, and reroutes them."""

from dataclasses import replace
from typing import Any, NamedTuple

from paceline.wire.directive import Directive, DirectiveError
from paceline.wire.records import CollectivesRecord
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._agreement.directives import Change
from paceline_torch._measure.groups import all_groups
from paceline_torch._measure.timing import TimingEvent
from paceline_torch._plugins import RecordPart
from paceline_torch._plugins.routes import router
from paceline_torch._plugins.routes.models import count_models
from paceline_torch._runtime import Runtime

_CAPTURED = "a CUDA graph holds its collectives, and would replay them the old way"


class _Part(NamedTuple):
    record: CollectivesRecord | None
    buckets: RecordPart | None
    routes: "Routes"

    @property
    def reached(self) -> bool:
        return not self.buckets or self.buckets.reached

    def fields(self, began: TimingEvent) -> dict[str, Any]:
        """A probe runs between two steps, and need not wait a whole step to be reported."""
        record, latest = self.record, self.routes.record
        if record and latest:
            record = record.with_probe_of(latest)
        return {"collectives": record} | (self.buckets.fields(began) if self.buckets else {})


class Routes:
    instructions = router.INSTRUCTIONS

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.router: router.Router | None = None
        """None until the job has such a model."""

    @property
    def record(self) -> CollectivesRecord | None:
        record = self.router.record if self.router else None
        return replace(record, obstacle=_CAPTURED) if record and _is_captured() else record

    def check(self, directive: Directive) -> None:
        if objection := self._objection(directive):
            raise DirectiveError(objection)
        if self.router:
            self.router.check(directive)

    def prepare(self, directive: Directive, ballot: Ballot) -> Change:
        if not self.router:
            return Change(lambda: None)
        change = self.router.prepare(directive, ballot)
        return change._replace(objection=lambda: self._objection(directive) or change.objection())

    def begin_step(self) -> None:
        if not self.router and self._runtime.device and count_models():
            self.router = router.Router(self._runtime.device)
        if self.router:
            self.router.begin_step()

    def end_step(self) -> RecordPart | None:
        waits = self._runtime.waits
        if not (self.router and waits):
            return None
        return _Part(self.record, self.router.end_step(waits.timing), self)

    def close(self) -> None:
        if self.router:
            self.router.close()

    def _objection(self, directive: Directive) -> str:
        if not any(getattr(directive, name) for name in self.instructions):
            return ""
        if not self.router:
            return "unfit: it has no such model"
        return f"unfit: {_CAPTURED}" if _is_captured() else ""


def _is_captured() -> bool:
    return any(group.is_captured for group in all_groups())
