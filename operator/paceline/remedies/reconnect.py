"""Reconnect: a process group moves to fresh connections, which ECMP hashes onto other paths.

The new connections are as much the job's own as the old, so steps go on showing their faults. No
probe can show that the old ones are good again, and timing them could hang the job on a dead path.
So a verified draw stays for the rest of the attempt, or until a later one takes its place.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

from paceline.api.diagnosis import Finding, FindingKind, Loss
from paceline.api.remediation import Proposal, ReconnectPlan, Remediation, Result
from paceline.api.remediation import RemediationPhase as Phase
from paceline.api.units import in_words, span
from paceline.detect.places import paying_links
from paceline.remedies.base import (
    Cause,
    Context,
    Declined,
    Effects,
    Observation,
    Reason,
    Remedy,
    Ticket,
    switch_of,
    trial_of,
)
from paceline.remedies.groups import choose_groups, why_unmovable
from paceline.remedies.reconnect_odds import (
    NO_COLLISION,
    candidates_needed,
    chance_of_success,
    odds_by_group,
)
from paceline.remedies.reroute import NOT_DATA_PARALLEL
from paceline.telemetry.collectives import CollectivesStep
from paceline.telemetry.probes import ProbeResult
from paceline.wire.reconnect import MAX_CANDIDATES, Draw, Reconnection, ReconnectRecord

NO_WINNER = "NoWinner"

_BUDGET = timedelta(seconds=20)
_LEAST_CHANCE = 0.5
_GOOD_ENOUGH = 0.95
"""The share of the lost time that a candidate must win back to end the draw early."""
_COLLISION_LASTS = timedelta(minutes=1)
"""Nothing shows a collision but a draw, so other remedies have this long to answer it first."""
_PROBE_TAKES, _PROBE_TAKES_STEPS = timedelta(seconds=10), 5
_REST_OVER_STALL, _LEAST_REST, _MOST_DOUBLINGS = 40, timedelta(minutes=1), 6


class Reconnect(Remedy):
    instructions = ("reconnect",)
    is_gamble = hands_over = hides_cause = True

    def unavailable(self, context: Context) -> str | None:
        route = context.steps[-1].collectives if context.steps else None
        if not route:
            return NOT_DATA_PARALLEL
        return route.obstacle or route.reconnect.obstacle or None

    def propose(
        self, context: Context, history: Sequence[Remediation]
    ) -> Proposal | Declined | None:
        latest, pace = context.steps[-1], context.pace
        finding = next(filter(_may_need_other_paths, context.unanswered), None)
        route = latest.collectives
        is_under_way = any(r.phase is Phase.PROPOSED or r.phase.on_trial for r in history)
        if not (finding and route and pace) or is_under_way or route.is_rerouted:
            return None
        if latest.reduction_mode != "ring":
            return Declined("the gradients are summed in the network")
        if finding.stages and "delegated_links" in latest.instructions:
            return Declined(
                "the pipeline's slow links are delegated, and so bypass its connections"
            )
        if why_not_again := _why_not_again(history, route.reconnect, context):
            return Declined(why_not_again)
        predicted_ms = _healthy_step_ms(finding, context)
        if predicted_ms > (1 - context.least_gain) * pace.step_ms:
            return Declined(f"better paths would not gain {context.policy.least_gain}")
        prospect = Proposal(
            summary="try fresh connections",
            findings=(finding,),
            degraded_step_ms=round(pace.step_ms),
            predicted_step_ms=round(predicted_ms),
        )
        probe = route.probe
        if not (probe and (finding.extent or probe.time >= int(finding.since.timestamp()))):
            # A new plan needs no probe, and would answer the fault though it hid little of it.
            probe_takes = max(
                _PROBE_TAKES, _PROBE_TAKES_STEPS * timedelta(milliseconds=pace.step_ms)
            )
            is_awaited = finding.stages and context.now - finding.since < probe_takes
            why = "the ranks have yet to probe their links"
            return Declined(why, prospect if is_awaited else None)
        if isinstance(plan := _plan(finding, route, probe, context), Declined):
            return plan
        summary = (
            f"try up to {plan.candidates} sets of fresh connections within "
            f"{plan.budget_seconds} s, each with odds of {plan.odds_percent}%, and keep the best"
        )
        return prospect.replace(summary=summary, reconnect=plan)

    def request(self, proposal: Proposal) -> str:
        return "Asked all ranks to time fresh connections beside their own, between two steps."

    def effects(self, remediation: Remediation, ticket: Ticket) -> Effects:
        plan = _planned(remediation)
        request = Reconnection(
            number=remediation.number,
            groups=plan.groups,
            candidates=plan.candidates,
            budget_ms=1000 * plan.budget_seconds,
            healthy_percent=plan.healthy_percent,
        )
        return Effects(instructions={"reconnect": request})

    def observe(self, remediation: Remediation, context: Context) -> Observation:
        proposal, phase = remediation.spec.proposal, remediation.phase
        if not (context.steps and (route := context.steps[-1].collectives)):
            return Observation(Cause.UNKNOWN)
        seen, record = switch_of(remediation, context.steps[-1]), route.reconnect
        has_drawn = bool(seen.applied) and record.number == remediation.number
        winners = [draw for draw in record.draws if draw.has_switched]
        if has_drawn and not winners:
            return Observation(obstacle=Reason(NO_WINNER, _why_no_winner(record)))
        if why := _why_unmovable([draw.group for draw in winners], route):
            return Observation(obstacle=Reason("Unfit", why))
        if phase is Phase.ACTIVE:
            return Observation()
        if phase is not Phase.VERIFYING and not has_drawn:
            if not context.still_finds(proposal):
                return Observation(Cause.GONE)
            if why := self.unavailable(context):
                return Observation(obstacle=Reason("Unfit", why))
            return Observation(applied=False, failure=seen.failure)
        if has_drawn:
            stall = f"Training stood still for {record.stall_ms / 1000:.1f} s"
            seen = replace(seen, detail=f"{seen.detail} {stall}, and {_times(winners[0])}.")
        trial = trial_of(remediation, context)
        if not (trial and proposal.degraded_step_ms):
            return seen
        result = Result(step_ms=round(trial.step_ms), without_remedy_ms=proposal.degraded_step_ms)
        return replace(seen, result=result)


def _may_need_other_paths(finding: Finding) -> bool:
    """Latency on a pipeline's link is left to a new plan, and a Fabric's path to its driver."""
    is_pipelines_latency = bool(finding.stages) and finding.loss is Loss.LATENCY
    return finding.kind is FindingKind.NETWORK and not (finding.path or is_pipelines_latency)


def _planned(remediation: Remediation) -> ReconnectPlan:
    plan = remediation.spec.proposal.reconnect
    assert plan, "every proposal of this remedy has a plan"
    return plan


def _plan(
    finding: Finding, route: CollectivesStep, probe: ProbeResult, context: Context
) -> ReconnectPlan | Declined:
    if why := _why_no_path_is_better(finding, probe):
        return Declined(why)
    if isinstance(groups := choose_groups(context, finding, probe, transfers=True), Declined):
        return groups
    links = [link for link in probe.troubled_links if link.group in groups or not groups]
    if odds := odds_by_group(links, route.reconnect.connections_a_link):
        if chance_of_success(odds, MAX_CANDIDATES) < _LEAST_CHANCE:
            return Declined(_poor_odds(odds, probe))
        groups = tuple(sorted(filter(None, odds)))
    elif why := _why_no_collision(finding, probe, context):
        return Declined(why)

    best_odds = {group: own * NO_COLLISION for group, own in (odds or {"": 1.0}).items()}
    budget = min(_BUDGET, span(context.policy.hang_timeout) / 2)
    return ReconnectPlan(
        groups=groups,
        odds_percent=round(100 * min(odds.values(), default=NO_COLLISION)),
        candidates=candidates_needed(best_odds),
        budget_seconds=max(1, int(budget.total_seconds())),
        healthy_percent=round(100 * _healthy_share(finding, context)),
    )


def _why_no_path_is_better(finding: Finding, probe: ProbeResult) -> str | None:
    troubled = {link.ranks for link in probe.troubled_links}
    for link in paying_links(probe, finding):
        if link.ranks not in troubled:
            first, second = link.ranks
            return f"all of the probe's connections between ranks {first} and {second} were slow"
    return None


def _why_no_collision(finding: Finding, probe: ProbeResult, context: Context) -> str | None:
    """For a probe whose connections were all alike. Only the job's own can then be unlucky."""
    baseline = context.job.status.baseline
    if baseline and probe.usual_ms >= baseline.step_ms:
        return "the probe's fresh connections were all slow too"
    if context.now - finding.since < _COLLISION_LASTS:
        lasts = in_words(_COLLISION_LASTS)
        return f"no path is slow, and a fault is taken for a collision only after {lasts}"
    return None


def _why_unmovable(groups: Sequence[str], route: CollectivesStep) -> str | None:
    """None unless there are such groups, and none of them can be moved."""
    reasons = dict(route.unmovable)
    if groups and all(group in reasons for group in groups):
        return why_unmovable(groups[0], reasons[groups[0]])
    return None


def _poor_odds(odds: dict[str, float], probe: ProbeResult) -> str:
    group = min(odds, key=odds.__getitem__)
    links = [link for link in probe.troubled_links if link.group == group]
    slow = sum(link.slow_connections for link in links)
    probed = sum(link.connections for link in links)
    chance = chance_of_success(odds, MAX_CANDIDATES)
    return (
        f"the odds are poor: {slow} of {probed} connections were slow, on {len(links)} of the "
        f"links of process group {group}, so a fresh set has odds of {100 * odds[group]:.2g}%, "
        f"and {MAX_CANDIDATES} sets would repair the job with a chance of {100 * chance:.2g}%"
    )


def _why_not_again(
    history: Sequence[Remediation], record: ReconnectRecord, context: Context
) -> str | None:
    """A draw that has won nothing is followed by a rest, of 40 times its length or more."""
    on_this_fault = [r for r in history if context.still_finds(r.spec.proposal)]
    if failed := next((r for r in on_this_fault if r.ruled_out or r.phase is Phase.FAILED), None):
        return f"{failed.metadata.name} ended as {failed.phase} on this fault"
    last = next((r for r in reversed(history) if r.status and r.status.started_at), None)
    if not (last and last.status and last.reason in (NO_WINNER, "NoGain")):
        return None
    stall = timedelta(milliseconds=record.stall_ms) if record.number == last.number else _BUDGET
    earlier = sum(1 for r in on_this_fault if r.reason == NO_WINNER and r is not last)
    rest = max(_LEAST_REST, _REST_OVER_STALL * stall) * 2 ** min(earlier, _MOST_DOUBLINGS)
    until = last.status.last_transition_time + rest
    if context.now >= until:
        return None
    return f"{last.metadata.name} found nothing better, so it waits until {until:%H:%M:%S} UTC"


def _healthy_step_ms(finding: Finding, context: Context) -> float:
    assert context.pace, "there is no proposal without one"
    baseline, step_ms = context.job.status.baseline, context.pace.step_ms
    without_fault_ms = step_ms - (finding.cost_ms or 0)
    return max(baseline.step_ms if baseline else 0, without_fault_ms)


def _healthy_share(finding: Finding, context: Context) -> float:
    """How much of its present time the slow traffic may take to be good enough. 0 if unknown."""
    baseline, pipeline = context.job.status.baseline, context.steps[-1].pipeline
    if not (baseline and context.pace):
        return 0.0
    if pipeline and finding.stages:
        link = finding.stages[0]
        present_ms = pipeline.measured.link_delay_ms[link]
        lost_ms = present_ms - baseline.link_delay_ms[link]
    else:
        waits = context.waits
        waits_ms = (waits.least_ms(group, "ring") or 0 for group in waits.groups_across_pods)
        present_ms = max(waits_ms, default=0)
        lost_ms = max(finding.cost_ms or 0, context.pace.step_ms - baseline.step_ms)
    if not 0 < lost_ms <= present_ms:
        return 0.0
    return 1 - _GOOD_ENOUGH * lost_ms / present_ms


def _why_no_winner(record: ReconnectRecord) -> str:
    if not record.draws:
        return "none of its process groups could be moved"
    draw = max(record.draws, key=lambda draw: draw.present_ms)
    reasons = [_times(draw)] if draw.candidates_ms else []
    reasons += [draw.cut_short] if draw.cut_short else []
    return f"no fresh connections were clearly better: {'; '.join(reasons)}"


def _times(draw: Draw) -> str:
    best_ms = min(draw.candidates_ms, default=draw.present_ms)
    return (
        f"in process group {draw.group} the best of {len(draw.candidates_ms)} took "
        f"{best_ms:.1f} ms, against {draw.present_ms:.1f} ms"
    )
