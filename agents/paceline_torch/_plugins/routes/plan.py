"""What a directive asks of routes and probes, and what has been made ready for it."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch._C._distributed_c10d import Store

from paceline.wire.directive import Directive, ProbeRequest, Reduction
from paceline_torch._measure.groups import Group
from paceline_torch._plugins.routes.detour import Detour
from paceline_torch._plugins.routes.probe import Probe


class Setting(NamedTuple):
    """What a directive says of routes."""

    reduction: Reduction | None = None
    multipath: bool = False
    avoided_links: tuple[tuple[int, int], ...] = ()
    groups: tuple[str, ...] = ()

    @classmethod
    def of(cls, directive: Directive) -> "Setting":
        reduction = directive.reduction and replace(directive.reduction, ticket="")
        setting = cls(reduction, directive.multipath, directive.avoided_links)
        return setting._replace(groups=directive.groups) if any(setting) else setting

    @property
    def in_words(self) -> str:
        if self.reduction:
            return f"the {self.reduction.mode}"
        other = "a ring in another order" if self.avoided_links else "the job's own ring"
        return "many paths" if self.multipath else other


class GroupProbe(NamedTuple):
    group: Group
    probe: Probe
    meeting: Store


@dataclass
class Plan:
    """What has been made ready for one directive."""

    setting: Setting
    request: ProbeRequest | None
    """A request for a probe, unless it has been answered already."""
    only_timed: bool
    """Whether all-reduces stay on the job's own connections, and are timed for a few steps."""
    replaces_routes: bool
    detours: dict[Group, Detour] = field(default_factory=dict)
    probes: list[GroupProbe] = field(default_factory=list)
    drawing: dict[Group, Store] = field(default_factory=dict)
    """The groups that are to try fresh connections."""
    resources: ExitStack = field(default_factory=ExitStack)
    """Closes all of these, unless the plan is applied."""
