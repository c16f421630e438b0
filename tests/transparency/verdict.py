"""Judges a trial: the two jobs saw the same, and Paceline really did what it was asked."""

import math

from transparency import programs
from transparency.board import Journal
from transparency.comparison import Difference, differences
from transparency.grounds import may_decline
from transparency.programs import CHECKPOINT, ENDINGS, REBALANCE, SUMMING_IN_ANOTHER_ORDER

_LOG_LINES = 30


def judge(trial):
    """All that is wrong, the earliest first."""
    stock, ending = trial.stock, trial.setup.program.ending
    has_ended_well = not stock.has_failed and set(stock.statuses) == {ENDINGS[ending]}
    assert has_ended_well, (
        f"The stock job has failed, so this shows nothing.\n{trial.setup.program}\n{_logs(stock)}"
    )
    found = [*_what_the_job_saw(trial), *_whether_paceline_was_on(trial)]
    for request in trial.director.requests:
        if request.directive and (problem := _problem_with(request, trial)):
            found.append(Difference(request.index, "directive", problem))
    return sorted(found, key=lambda difference: difference.action)


def report(trial, found):
    program = trial.setup.program
    lines = [f"Run it again with: pytest tests/transparency --seeds {program.seed}", str(program)]
    lines += [f"In action {action}, {subject}: {detail}" for action, subject, detail in found[:6]]
    if trial.watched.has_failed or trial.watched.statuses != trial.stock.statuses:
        lines.append(_logs(trial.watched))
    return "\n".join([*lines, f"The journals, logs and records are in {trial.setup.folder}."])


def _what_the_job_saw(trial):
    program = trial.setup.program
    exact_until = _first_in_force(trial, SUMMING_IN_ANOTHER_ORDER)
    if program.deterministic:
        exact_until = math.inf
    reshaped_from = _first_in_force(trial, {REBALANCE})
    for rank in trial.stock.ranks:
        journals = (job.journal(rank).read() for job in (trial.stock, trial.watched))
        for each in differences(*journals, program.dtype, exact_until, reshaped_from):
            yield each._replace(detail=f"rank {rank}: {each.detail}")
    if (statuses := trial.watched.statuses) != trial.stock.statuses:
        yield Difference(len(program.actions), "exit status", str(statuses))


def _first_in_force(trial, remedies):
    """The action that sent the first directive with any of them that the ranks followed."""
    for request in trial.director.requests:
        if remedies & set(request.remedies) and any(trial.director.steps_under(request)):
            return request.index
    return math.inf


def _whether_paceline_was_on(trial):
    end = len(trial.setup.program.actions)
    for rank, heartbeats in enumerate(trial.director.heartbeats):
        failures = [line for line in trial.watched.log(rank).splitlines() if "is off" in line]
        failures += [heartbeat["failure"] for heartbeat in heartbeats if heartbeat["failure"]]
        if failures:
            yield Difference(end, "Paceline", f"rank {rank}: {failures[0]}")
        elif not any(heartbeat["steps_done"] for heartbeat in heartbeats):
            yield Difference(end, "Paceline", f"rank {rank} has reported no step")


def _problem_with(request, trial):
    program = trial.setup.program
    if not request.is_answered:
        return "" if trial.watched.has_failed else "it was neither followed nor declined"
    if request.refusal:
        is_allowed = may_decline(program, request.index)
        return "" if is_allowed else f"it was declined ({request.refusal})"
    if CHECKPOINT in request.remedies:
        return _problem_with_checkpoint(request, trial)
    by_rank = trial.director.steps_under(request)
    steps = [step for steps in by_rank for step in steps]
    for remedy in request.remedies:
        if not any(_shows(step, remedy, request.directive) for step in steps):
            return f"it was followed, and yet no step shows {remedy}"
    return ""


def _problem_with_checkpoint(request, trial):
    saves = [Journal(trial.setup.folder, "saves", rank).read() for rank in trial.stock.ranks]
    if any(own != saves[0] for own in saves):
        return f"the ranks have saved at different steps: {saves}"
    if not any(request.index <= action <= request.settles_at for action, *_ in saves[0]):
        return "the ranks say that they have saved, and have not"
    return ""


def _shows(step, remedy, directive):
    stage, collectives = step["stage"] or {}, step["collectives"] or {}
    match remedy:
        case programs.REPLAN:
            is_directed = stage and stage["order"] == directive.pipeline_order[stage["index"]]
            return is_directed and stage["order"] != stage["own_order"]
        case programs.DELEGATE:
            return stage.get("delegation") == "On"
        case programs.REORDER:
            return collectives.get("avoided_links")
        case programs.MULTIPATH:
            return collectives.get("multipath")
        case programs.RECONNECT:
            record = collectives.get("reconnect", {})
            is_answered = record.get("number") == directive.reconnect.number
            draws = record["draws"] if is_answered else ()
            return any(draw["has_switched"] or "CUDA graph" in draw["cut_short"] for draw in draws)
        case programs.PROBE:
            return collectives.get("probe") == directive.probe.time and collectives["links"]
        case programs.REBALANCE:
            return step["batch"] and step["batch"]["slow_ranks"]
        case programs.REDUCE:
            reduction = step["reduction"] or {}
            was_on_ring = any(reduction.get(name) for name in ("trial", "lost", "redone"))
            return reduction.get("mode") == "aggregator" and not was_on_ring
    raise ValueError(remedy)


def _logs(job):
    parts = []
    for rank, status in enumerate(job.statuses):
        tail = job.log(rank).splitlines()[-_LOG_LINES:]
        parts += [f"--- {job.side} rank {rank} ended with {status}", *tail]
    return "\n".join(parts)
