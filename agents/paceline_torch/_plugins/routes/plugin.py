"""The plug-in that probes the links of a job's process groups, and reroutes them."""

from typing import Any, NamedTuple

from paceline.wire.directive import Directive, DirectiveError
from paceline.wire.records import CollectivesRecord
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._agreement.directives import Change
from paceline_torch._measure.timing import TimingEvent
from paceline_torch._plugins import RecordPart
from paceline_torch._plugins.routes import router
from paceline_torch._runtime import Runtime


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
        """None before the first step, and in a job of one rank."""

    @property
    def record(self) -> CollectivesRecord | None:
        return self.router.record if self.router else None

    def check(self, directive: Directive) -> None:
        if self.router:
            self.router.check(directive)
        elif any(getattr(directive, name) for name in self.instructions):
            raise DirectiveError("unfit: the job has no collectives yet")

    def prepare(self, directive: Directive, ballot: Ballot) -> Change:
        return self.router.prepare(directive, ballot) if self.router else Change(lambda: None)

    def begin_step(self) -> None:
        runtime = self._runtime
        if not self.router and runtime.device and runtime.run.ranks > 1:
            self.router = router.Router(runtime.device)
        if self.router:
            self.router.begin_step()

    def end_step(self) -> RecordPart | None:
        waits = self._runtime.waits
        if not (self.router and waits):
            return None
        return _Part(self.record, self.router.end_step(waits), self)

    def close(self) -> None:
        if self.router:
            self.router.close()
