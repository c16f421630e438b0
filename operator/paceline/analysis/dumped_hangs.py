"""Places a hang from the dumps of torch's flight recorder."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from paceline.analysis.flight_recorder import FlightDump, Unfinished
from paceline.detect.laggards import find_lag
from paceline.wire.records import Progress

_RANKS_LISTED = 8

_Dumps = Mapping[int, FlightDump]
_Verdict = tuple[tuple[int, ...], str]


def explain(dumps: _Dumps) -> _Verdict | None:
    """The ranks that the others waited for, if they are known, and why. None if nothing hung."""
    waiting = {
        rank: dump.unfinished[0].progress for rank, dump in sorted(dumps.items()) if dump.unfinished
    }
    # Ranks dump at different moments, so some are behind in a healthy job too.
    if not waiting:
        return None
    idle = sorted(dumps.keys() - waiting.keys())
    if lag := find_lag(_progress(dumps), idle):
        return lag.ranks, lag.evidence

    rank, (group, link, number, operation, _) = next(iter(waiting.items()))
    stuck = f"rank {rank} waits in {operation if link else f'collective {number} ({operation})'}"
    stuck += f" of process group {group}"
    known = {r for dump in dumps.values() for members in dump.members.values() for r in members}
    if absent := sorted(known - dumps.keys()):
        return (), f"{stuck}; ranks without a dump may have died first: {_listed(absent)}"
    if not idle and (failed := _failed_devices(dumps)):
        return failed
    if idle and all(each.link for each in waiting.values()):
        return (), f"{stuck}; ranks that wait for nothing: {_listed(idle)}"
    return (), f"{stuck}, and no rank is known to be behind the others"


def _unfinished_collectives(dumps: _Dumps) -> Iterator[tuple[int, Unfinished]]:
    for rank, dump in sorted(dumps.items()):
        yield from ((rank, each) for each in dump.unfinished if not each.progress.link)


def _progress(dumps: _Dumps) -> dict[int, list[Progress]]:
    """What each rank has begun, also where a dump lists only the operations that had not ended.

    A rank that waits for nothing then has no entry, but only a count for each of its groups. Ranks
    number their groups by themselves, so a count is used only if it is just short of the awaited.
    """
    progress = {rank: list(dump.progress) for rank, dump in dumps.items()}
    awaited = {each: dumps[rank].members for rank, each in _unfinished_collectives(dumps)}
    for (collective, name, group_id), members in awaited.items():
        just_short = collective.begun - 1
        for rank in dumps.keys() & members.get(name, ()):
            if not dumps[rank].progress and dumps[rank].enqueued.get(group_id) == just_short:
                progress[rank].append(collective._replace(begun=just_short))
    return progress


def _failed_devices(dumps: _Dumps) -> _Verdict | None:
    """The ranks that have not seen the end of collectives which their peers have long finished.

    A peer can end a collective only once this rank's device has begun it, and so has ended the one
    before. A rank that has not noticed that has lost its device.
    """
    by_group = defaultdict[str, dict[int, Progress]](dict)
    for rank, each in _unfinished_collectives(dumps):
        by_group[each.group_name][rank] = each.progress
    evidence: dict[int, str] = {}
    for first_unfinished in by_group.values():
        last_ended = max(each.begun for each in first_unfinished.values()) - 1
        for rank, (group, _, number, operation, _) in first_unfinished.items():
            if number < last_ended:
                evidence[rank] = (
                    f"it has not seen the end of collective {number} ({operation}) of process "
                    f"group {group}, where a peer has finished {last_ended}"
                )
    is_minority = 0 < 2 * len(evidence) <= len(dumps)
    return (tuple(sorted(evidence)), evidence[min(evidence)]) if is_minority else None


def _listed(ranks: list[int]) -> str:
    return ", ".join(map(str, ranks[:_RANKS_LISTED])) + " and others" * (len(ranks) > _RANKS_LISTED)
