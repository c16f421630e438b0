"""Turns a directive into routes for the job's process groups, and switches to them."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from paceline.wire.directive import TIMED_STEPS, Directive, DirectiveError
from paceline.wire.links import Link
from paceline.wire.records import KEEPS_BITS, MAX_LINKS, MAX_ROUTED_GROUPS, CollectivesRecord
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._agreement.directives import NOT_NOW, PREPARED, Change
from paceline_torch._measure.ddp import is_inside_backward
from paceline_torch._measure.groups import Group
from paceline_torch._measure.waits import Waits
from paceline_torch._plugins.routes import communicator, kernels, reordered
from paceline_torch._plugins.routes.connector import DESTROYED, Connector, check_movable
from paceline_torch._plugins.routes.holders import why_unmovable
from paceline_torch._plugins.routes.plan import GroupProbe, Plan, Setting
from paceline_torch._plugins.routes.reconnect import Reconnector
from paceline_torch._plugins.routes.reduction.reductions import Reductions
from paceline_torch._plugins.routes.reduction.telemetry import ReductionTrace
from paceline_torch._plugins.routes.route import Route
from paceline_torch._plugins.routes.selection import Selection, groups_on, has_ended
from paceline_torch._plugins.routes.switchboard import Switchboard

log = logging.getLogger("paceline")

INSTRUCTIONS = "avoided_links", "multipath", "probe", "reconnect", "reduction"
_INSIDE_BACKWARD = "the optimizer steps inside the backward pass"


class Router:
    """`check` and `prepare` run on the agreement's thread, and all else on the job's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._setting = Setting()
        self.switchboard = Switchboard()
        self._selection = Selection(device)
        self._reductions = Reductions(device)
        self._connector = Connector(device, self._selection, self._reductions)
        self._reconnector = Reconnector(device, self.switchboard)
        self._prepared = ExitStack()
        """Closes what has been made ready for a directive that is not applied yet."""
        self._steps = 0
        self._step_bytes = WeakKeyDictionary[Group, int]()
        self._probed, self._links, self._probes = 0, tuple[Link, ...](), ExitStack()
        self._timed_steps_left, self._was_aided = 0, False
        self._keeps_bits = False
        self._obstacle = ""
        if os.environ.get("LOCAL_WORLD_SIZE") == str(dist.get_world_size()):
            self._obstacle = "all of the job's ranks are on one node"

    @property
    def record(self) -> CollectivesRecord:
        reasons = ((each.name, why_unmovable(each, self._device)) for each in self._selection.busy)
        return CollectivesRecord(
            obstacle=self._obstacle,
            keeps_bits=self._keeps_bits,
            unmovable=tuple(sorted(pair for pair in reasons if pair[1]))[:MAX_ROUTED_GROUPS],
            is_reducible=self._reductions.is_possible,
            was_aided=self._was_aided,
            multipath=self._setting.multipath,
            avoided_links=self._setting.avoided_links,
            probe=self._probed,
            links=self._links,
            reconnect=self._reconnector.record,
        )

    def begin_step(self) -> None:
        self._steps += 1
        for group in groups_on(self._device):
            group.sent_bytes = group.ddp_passes = 0
        if is_inside_backward():  # DDP's reducer may hold its lock, and is using its group
            self._obstacle = _INSIDE_BACKWARD
            return
        self._probes.close()
        self._tend_routes()

    def end_step(self, waits: Waits) -> ReductionTrace | None:
        self._selection.end_step()
        if waits.timing:
            self._reconnector.note(waits.step)
            self._step_bytes.update({group: group.sent_bytes for group in self._selection.busy})
        routes = (detour.route for detour in self.switchboard.detours.values())
        return self._reductions.end_step(routes, waits.step)

    def check(self, directive: Directive) -> None:
        is_drawing = self._reconnector.is_asked_to_draw(directive)
        if not (any(Setting.of(directive)) or directive.probe or is_drawing):
            return
        if self._obstacle:
            raise DirectiveError(f"unfit: {self._obstacle}")
        if any(rank >= dist.get_world_size() for link in directive.avoided_links for rank in link):
            raise DirectiveError("unfit: it names a rank that the job does not have")
        if any(Setting.of(directive)):
            if self._keeps_bits:
                raise DirectiveError(f"unfit: {KEEPS_BITS}")
            kernels.check_schemas()
        if is_drawing:
            self._reconnector.check()
        if directive.avoided_links:
            reordered.check_schemas()
        if directive.reduction:
            self._reductions.check(directive.reduction)

    def prepare(self, directive: Directive, ballot: Ballot) -> Change:
        plan = self._plan(directive)
        self._prepared = plan.resources
        try:
            plan.drawing = self._reconnector.choose(directive, self._selection, ballot)
            self._connector.connect(plan, directive, ballot)
        except (DirectiveError, OSError, RuntimeError) as error:
            objection = str(error)
            if not isinstance(error, DirectiveError):
                objection = f"unreachable: {objection.splitlines()[0]}"
            # The vote comes first, or a rank that is still connecting would blame the closing.
            with plan.resources:
                raise DirectiveError(ballot.vote(PREPARED, objection)) from None
        except BaseException:
            plan.resources.close()
            raise
        apply = partial(self._apply, plan, directive)
        return Change(
            apply, plan.resources.close, partial(self._objection, plan, directive, ballot)
        )

    def close(self) -> None:
        """Lets go of all routes and probes at once, and waits for no other rank."""
        with ExitStack() as closing:
            closing.callback(self._prepared.close)
            closing.callback(self._probes.close)
            closing.callback(self.switchboard.close)
        self._setting = Setting()

    def _plan(self, directive: Directive) -> Plan:
        setting, request = Setting.of(directive), directive.probe
        if request and request.time == self._probed:
            request = None
        # A reduction that is asked for afresh may be one that has been lost, and is made anew.
        is_kept = setting == self._setting and bool(request or not setting.reduction)
        only_timed = bool(request and request.buckets and setting == Setting())
        return Plan(setting, request, only_timed, replaces_routes=only_timed or not is_kept)

    # The switch, between two steps.

    def _objection(self, plan: Plan, directive: Directive, ballot: Ballot) -> str:
        moving = {*plan.detours, *plan.drawing}
        moving.update(self.switchboard.detours if plan.replaces_routes else ())
        moving.update(() if directive.reconnect else self.switchboard.homes)
        if any(map(has_ended, plan.drawing)):
            return DESTROYED
        if (moving or plan.probes) and is_inside_backward():
            return f"unfit: {_INSIDE_BACKWARD}"
        try:
            check_movable(plan.detours, self._device)
        except DirectiveError as error:
            return str(error)
        is_even = all(self._is_even(group, ballot) for group in moving)
        return "" if is_even else NOT_NOW

    def _is_even(self, group: Group, ballot: Ballot) -> bool:
        """Whether all members have begun the same collectives, so that none would go two ways."""
        name, count = group.shared_count(self._device)
        prefix = f"even/{self._steps}/{group.name}"
        counts = {f"{prefix}/{name}": count}
        if group in self.switchboard.homes:  # a receive must not be left there without its send
            counts |= {f"{prefix}/{ends}": own for ends, own in group.transfers.items()}
        return all(ballot.decide(key, str(own)) == str(own) for key, own in counts.items())

    def _apply(self, plan: Plan, directive: Directive) -> None:
        plan.resources.pop_all()
        self._was_aided |= bool(directive.remediation)
        self._reconnector.follow(directive, plan.drawing)
        if plan.replaces_routes:
            self._switch(plan)
        if plan.request:
            self._probed = plan.request.time
            self._links = tuple(self._run(plan.probes))[:MAX_LINKS]

    def _switch(self, plan: Plan) -> None:
        self.switchboard.use({})
        if plan.detours:
            kernels.install()  # a route is tried through them
        started = {group: each for group, each in plan.detours.items() if self._starts(each.route)}
        setting = Setting() if plan.detours and not started else plan.setting
        if setting != self._setting:
            log.warning("Paceline is moving the collectives to %s.", setting.in_words)
        self._setting = setting
        self._timed_steps_left = TIMED_STEPS if plan.only_timed else -1
        self.switchboard.use(started)
        for detour in started.values():
            detour.begin_step()

    def _starts(self, route: Route) -> bool:
        try:
            route.start()
        except communicator.CannotStart as error:
            self._give_up(str(error))
            route.close()
            return False
        return True

    def _give_up(self, reason: str) -> None:
        """No other communicator is tried, since each failure may leave a thread behind."""
        log.warning("%s. Training goes on.", reason)
        self._obstacle = reason

    def _tend_routes(self) -> None:
        detours = self.switchboard.detours
        has_left = any(detour.has_left for detour in detours.values())
        self._keeps_bits |= has_left or torch.are_deterministic_algorithms_enabled()
        self.switchboard.begin_step()
        if detours and not self.switchboard.detours:
            self._setting = Setting()
        self._timed_steps_left -= 1
        if not self._timed_steps_left:  # timing moves nothing, so a rank may stop alone
            self.switchboard.use({})

    def _run(self, probes: Sequence[GroupProbe]) -> Iterator[Link]:
        for group, probe, meeting in probes:
            self._probes.callback(probe.close)
            # The ranks and their devices meet, or a late one's traffic would pass for a slow link.
            timeout = group.timeout(self._device)
            if communicator.try_together(lambda: None, self._device, meeting, group.ranks, timeout):
                continue
            yield from probe.run(self._step_bytes.get(group, 0))
            if probe.failure:
                self._give_up(probe.failure)
