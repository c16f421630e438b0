"""Draws a plan as a Gantt chart."""

import math
from collections.abc import Iterator
from html import escape

from paceline.analysis.plans.study import Study, holder
from paceline.analysis.terminal import plain
from paceline.pipeline import Problem, Slot, timetable

_SPLIT = {
    "F": ("forward", "#7fb2f0"),
    "B": ("input gradient", "#7fd1a0"),
    "W": ("weight gradient", "#f2cf78"),
}
_WHOLE = {"F": _SPLIT["F"], "B": ("backward", "#7fd1a0")}
_PALEST = 0.4
_LEFT, _TOP, _ROW, _MARGIN = 76, 84, 30, 28
_NARROWEST, _WIDEST, _OPERATION_WIDTH = 900, 16_000, 16


def render_svg(name: str, study: Study) -> str:
    problem, total_ms = study.problem, study.makespan_ms or 1.0
    ranks = timetable(problem, study.order)
    plot = min(_WIDEST, max(_NARROWEST, _OPERATION_WIDTH * len(ranks[0]) * 5 // 4))
    scale, bottom = plot / total_ms, _TOP + _ROW * len(ranks)
    size = f'width="{_LEFT + plot + _MARGIN}" height="{bottom + 36}"'
    title = escape(f"{plain(name)}: {study.makespan_ms:,.6g} ms a step")
    others = {name: classic.ms for name, classic in study.classics.items()}
    others["Lower bound"] = study.lower_bound_ms
    beside = ". ".join(f"{name} {ms:,.6g} ms" for name, ms in others.items())
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        f"<title>{title}</title>",
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="16" y="26" font-size="16" font-weight="bold">{title}</text>',
        f'<text x="16" y="46" fill="#555">{beside}</text>',
        *_legend(problem),
        *_axis(total_ms, scale, bottom),
    ]
    for rank, slots in enumerate(ranks):
        top = _TOP + _ROW * rank
        parts.append(f'<text x="16" y="{top + 17}">{holder(problem)} {rank}</text>')
        parts += (_bar(problem, slot, scale, top) for slot in slots)
    return "\n".join([*parts, "</svg>\n"])


def _kinds(problem: Problem) -> dict[str, tuple[str, str]]:
    return _WHOLE if problem.whole_backward else _SPLIT


def _legend(problem: Problem) -> Iterator[str]:
    for place, (meaning, colour) in enumerate(_kinds(problem).values()):
        left = _LEFT + 130 * place
        yield f'<rect x="{left}" y="60" width="12" height="12" fill="{colour}"/>'
        yield f'<text x="{left + 18}" y="70">{meaning}</text>'
    if problem.stage_ranks:
        left = _LEFT + 130 * len(_kinds(problem))
        yield f'<text x="{left}" y="70" fill="#555">Later stages on a rank are paler.</text>'


def _axis(total_ms: float, scale: float, bottom: int) -> Iterator[str]:
    least = 90 / scale
    decade = 10 ** math.floor(math.log10(least))
    step = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= least)
    for tick in range(int(total_ms / step) + 1):
        x = f"{_LEFT + tick * step * scale:.1f}"
        yield f'<path d="M{x} {_TOP - 4}V{bottom + 4}" stroke="#ddd"/>'
        yield f'<text x="{x}" y="{bottom + 20}" text-anchor="middle">{tick * step:,g} ms</text>'


def _bar(problem: Problem, slot: Slot, scale: float, top: int) -> str:
    meaning, colour = _kinds(problem)[slot.operation]
    chunk, chunks = slot.stage // problem.ranks, problem.stages // problem.ranks
    opacity = 1 - (1 - _PALEST) * chunk / max(1, chunks - 1)
    left, width = _LEFT + slot.start_ms * scale, (slot.end_ms - slot.start_ms) * scale
    bar = (
        f'<rect x="{left:.1f}" y="{top}" width="{width:.1f}" height="{_ROW - 5}" fill="{colour}" '
        f'fill-opacity="{opacity:.2g}" stroke="white" stroke-width="{min(1.0, width / 8):.1f}">'
        f"<title>{meaning} of microbatch {slot.microbatch} on stage {slot.stage}: "
        f"{slot.start_ms:,g} to {slot.end_ms:,g} ms</title></rect>"
    )
    if width < 6 * len(str(slot.microbatch)) + 2:
        return bar
    place = f'x="{left + width / 2:.1f}" y="{top + 16}" text-anchor="middle"'
    return f'{bar}<text {place} font-size="10">{slot.microbatch}</text>'
