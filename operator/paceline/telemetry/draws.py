"""Joins what a job's ranks say of fresh connections."""

from collections.abc import Sequence

from paceline.wire.reconnect import MAX_DRAWS, ReconnectRecord


def join_draws(records: Sequence[ReconnectRecord]) -> ReconnectRecord:
    """One record for the job, with one draw for each group. Those that have switched come first."""
    number = min(record.number for record in records)
    answers = [record for record in records if record.number == number]
    by_group = {draw.group: draw for record in answers for draw in record.draws}
    draws = sorted(by_group.values(), key=lambda draw: (not draw.has_switched, draw.group))
    return ReconnectRecord(
        obstacle=next((record.obstacle for record in records if record.obstacle), ""),
        connections_a_link=max(record.connections_a_link for record in records),
        number=number,
        stall_ms=max(record.stall_ms for record in answers),
        draws=tuple(draws[:MAX_DRAWS]),
    )
