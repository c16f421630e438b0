"""Prints a plan."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from statistics import median

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from paceline.analysis.plans.study import Classic, Study, holder
from paceline.analysis.terminal import plain
from paceline.pipeline import Order, Problem, Slot, peak_activations, slack, slack_needed, timetable

_STYLES = {"F": "black on bright_blue", "B": "black on bright_green", "W": "black on yellow"}
_IDLE = "·"
_SHADES = f"{_IDLE}▁▂▃▄▅▆▇█"
_MOST_ROWS = 24
_LINKS_EXPLAINED = 4


def print_study(name: str, study: Study, console: Console) -> None:
    problem = study.problem
    ranks = f" on {problem.ranks} ranks" * bool(problem.stage_ranks)
    shape = f": {problem.stages} stages{ranks}, {problem.microbatches} microbatches"
    console.print(plain(name, "bold") + Text(shape, "not bold"), end="\n\n")
    for line in _gantt(study, console.width):
        console.print(line, no_wrap=True)

    def beside(classic: Classic) -> str:
        ratio = f"{classic.ms / study.makespan_ms:.2f} times as long" if study.makespan_ms else ""
        return ratio + f", holding {_peak(classic.order)}" * bool(problem.stage_ranks)

    held = f"a {holder(problem)} holds at most {_peak(study.order)} activations"
    verdict = f"the plan is at most {study.gap:.2%} from the best" if study.gap else "it is optimal"
    _table(
        console,
        "Step time",
        ("This plan", _ms(study.makespan_ms), held),
        *((name, _ms(classic.ms), beside(classic)) for name, classic in study.classics.items()),
        ("Lower bound", _ms(study.lower_bound_ms), verdict),
    )
    if links := list(_slow_links(study)):
        console.print("\nSlow links", style="bold")
        for sentence in links:
            console.print(Padding(sentence, (0, 2), expand=False))


def print_memory(study: Study, gains: list[tuple[int, float]], console: Console) -> None:
    rows = [
        (
            f"{extra} more a {holder(study.problem)}",
            _ms(ms),
            f"{1 - ms / study.makespan_ms:.1%} less",
        )
        for extra, ms in gains
    ]
    _table(console, "With room for more activations", *rows or [("No gain.", "", "")])


def _gantt(study: Study, width: int) -> Iterator[Text]:
    """In several bands if need be. Where even that leaves operations no column, it shows load."""
    problem, total_ms = study.problem, study.makespan_ms or 1.0
    stages, digits = _by_stage(study), len(str(problem.stages - 1))
    labels = [
        f"rank {problem.placement[stage]:<{digits}} " * bool(problem.stage_ranks)
        + f"stage {stage:<{digits}} "
        for stage in stages
    ]
    width = max(10, width - len(labels[0]))
    lengths = (slot.end_ms - slot.start_ms for slots in stages.values() for slot in slots)
    columns = math.ceil(total_ms / median(list(filter(None, lengths)) or [total_ms]) - 1e-6)
    if columns <= width * max(1, _MOST_ROWS // (len(stages) + 1)):
        bands = math.ceil(columns / width)
        columns *= max(1, width * bands // columns)
        backward = "backward" if problem.whole_backward else "input gradient, W weight gradient"
        draw, key = _letters, f"F forward, B {backward}, {_IDLE} idle"
    else:
        columns, draw, key = width, _load, f"Share of the time at work, from {_IDLE} to █"

    rows = [draw(slots, total_ms / columns, columns) for slots in stages.values()]
    for first in range(0, columns, width):
        for label, row in zip(labels, rows, strict=True):
            cells = ((cell, _STYLES.get(cell, "")) for cell in row[first : first + width])
            yield Text.assemble(label, *cells)
        yield Text()
    yield Text(f"{key}; {_ms(total_ms / columns)} a column", "dim")


def _by_stage(study: Study) -> dict[int, list[Slot]]:
    """A rank's stages come together."""
    ranks = enumerate(timetable(study.problem, study.order))
    return {
        stage: [slot for slot in slots if slot.stage == stage]
        for rank, slots in ranks
        for stage in study.problem.stages_on(rank)
    }


def _letters(slots: list[Slot], column_ms: float, columns: int) -> str:
    starts = [slot.start_ms for slot in slots]

    def at(ms: float) -> str:
        begun = bisect_right(starts, ms)
        return slots[begun - 1].operation if begun and ms < slots[begun - 1].end_ms else _IDLE

    return "".join(at((column + 0.5) * column_ms) for column in range(columns))


def _load(slots: list[Slot], column_ms: float, columns: int) -> str:
    busy = [0.0] * (columns + 1)
    for slot in slots:
        start, end = slot.start_ms / column_ms, slot.end_ms / column_ms
        for column in range(int(start), int(end) + 1):
            busy[column] += min(end, column + 1) - max(start, column)
    return "".join(_SHADES[round(share * (len(_SHADES) - 1))] for share in busy[:columns])


def _slow_links(study: Study) -> Iterator[str]:
    problem = study.problem
    if not study.zero_bubble:
        yield from _shared_links(problem)
        return
    needed = slack_needed(problem)
    delays, gaps = problem.link_delay_ms, list(map(max, problem.link_gap_ms))
    unaware, planned = slack(study.zero_bubble.order), slack(study.order)
    busiest_ms = max(map(problem.microbatch_ms, range(problem.stages)))
    slow = sorted((link for link, ms in enumerate(delays) if ms), key=lambda link: -delays[link])

    for link in slow[:_LINKS_EXPLAINED]:
        place = f"Stage {link} to {link + 1}"
        if gaps[link] > busiest_ms:
            yield (
                f"{place} carries one transfer in {_ms(gaps[link])}, and a stage needs at most "
                f"{_ms(busiest_ms)} a microbatch. No order can hide that."
            )
        else:
            yield (
                f"{place}: hiding {_ms(delays[link])} takes a slack of {needed[link]} warm-up "
                f"forwards. Zero-bubble has {unaware[link]}, and this plan {planned[link]}."
            )
    if rest := slow[_LINKS_EXPLAINED:]:
        yield f"And {len(rest)} more, of at most {_ms(delays[rest[0]])}."
    wanted, room = min(1 + sum(needed), problem.microbatches), problem.max_activations[0]
    if slow and wanted > room:
        yield f"Enough slack on every link takes {wanted} activations on stage 0, which has {room}."


def _shared_links(problem: Problem) -> Iterator[str]:
    busiest_ms = max(map(problem.rank_ms, range(problem.ranks)))
    slow = sorted(enumerate(problem.link_delay_ms), key=lambda link: -link[1])
    for link, delay in (link for link in slow[:_LINKS_EXPLAINED] if link[1]):
        count, (here, there) = problem.transfers_over(link), problem.link_ends(link)
        narrow = count * max(problem.link_gap_ms[link]) > busiest_ms
        yield (
            f"Rank {here} to {there}: a microbatch takes {2 * count} crossings of {_ms(delay)}."
            + " That takes longer than any rank's work on it, which no order can hide." * narrow
        )


def _peak(order: Order) -> int:
    return max(map(peak_activations, order))


def _table(console: Console, title: str, *rows: tuple[str, str, str]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    console.print(f"\n{title}", style="bold")
    console.print(Padding(table, (0, 2), expand=False))


def _ms(ms: float) -> str:
    return f"{ms:,.0f} ms" if ms >= 1000 else f"{ms:.4g} ms"
