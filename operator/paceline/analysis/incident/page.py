"""Draws an incident as one page that loads nothing and runs no script."""

import base64
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from importlib.resources import files
from itertools import groupby

import numpy as np
from jinja2 import Environment, StrictUndefined

from paceline.analysis.incident.history import History, Sample, Stretch
from paceline.analysis.manifests import as_yaml
from paceline.api.base import Manifest
from paceline.telemetry.nccl.operations import Floats
from paceline.wire.reports import REPORT_PERIOD_S

_MOST_COLUMNS, _SHADES, _TICKS = 240, 8, 5
_MOST_LANES, _LABELLED_ROWS = 24, 16
_OPEN_PHASES = "Proposed", "Held", "Applying", "Verifying", "Active"


@dataclass(frozen=True, kw_only=True)
class Ticket:
    title: str
    story: Sequence[tuple[str, str]]
    notices: Sequence[str]
    healthy_ms: float | None
    objects: Sequence[Manifest]
    recording: bytes
    history: History
    now: datetime


class _Axis:
    """Places times between 0 and 1."""

    def __init__(self, first: datetime, last: datetime) -> None:
        self.first, self.length = first, max(last - first, timedelta(seconds=1))
        self.columns = int(np.clip(self.length.total_seconds() / REPORT_PERIOD_S, 1, _MOST_COLUMNS))

    def at(self, time: datetime | None) -> float:
        return float(np.clip((time - self.first) / self.length, 0, 1)) if time else 1.0

    def ticks(self) -> list[tuple[float, str]]:
        shares = np.linspace(0, 1, _TICKS).tolist()
        return [(share, f"{self.first + share * self.length:%H:%M:%S}") for share in shares]

    def binned(self, samples: Sequence[Sample]) -> Floats:
        """Each column's median. A value stands until the next, since a steady job reports few."""
        cells = defaultdict(list)
        for time, value in samples:
            cells[
                min(self.columns - 1, int((time - self.first) / self.length * self.columns))
            ].append(value)
        values, latest = np.full(self.columns, np.nan), np.nan
        for column in range(max(cells, default=-1) + 1):
            own = sorted(cells.get(column, ()))
            values[column] = latest = own[len(own) // 2] if own else latest
        return values


def draw_page(ticket: Ticket) -> str:
    history = ticket.history
    axis = _Axis(history.first or ticket.now, history.last or ticket.now)
    steps_ms = axis.binned(history.steps_ms)
    rows = sorted(history.own_ms, key=lambda row: row if history.by_rank else row[::-1])
    own_ms = np.array([axis.binned(history.own_ms[row]) for row in rows]).reshape(-1, axis.columns)
    for began, until in history.gaps:
        silent = slice(*(round(axis.at(time) * axis.columns) for time in (began, until)))
        steps_ms[silent] = own_ms[:, silent] = np.nan
    findings = [finding for finding, _ in history.findings.values() if not finding.likely]
    at_fault = {
        number
        for number, (rank, node) in enumerate(rows)
        for finding in findings
        if node in finding.nodes
        and (rank in finding.ranks or not (finding.ranks and history.by_rank))
    }
    low_ms, high_ms = _scale(own_ms)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = environment.from_string(
        files(__package__).joinpath("page.html.j2").read_text("utf-8")
    )
    return template.render(
        ticket=ticket,
        axis=axis,
        steps_ms=[(column, ms) for column, ms in enumerate(steps_ms.tolist()) if not np.isnan(ms)],
        top_ms=1.1 * float(np.nanmax(steps_ms, initial=ticket.healthy_ms or 1)),
        rows=rows,
        labelled=_labelled(len(rows), at_fault),
        at_fault=at_fault,
        low_ms=low_ms,
        high_ms=high_ms,
        shades=_shades(own_ms, low_ms, high_ms),
        lanes=list(_lanes(history))[-_MOST_LANES:],
        objects=as_yaml(*ticket.objects),
        recording=base64.b64encode(ticket.recording).decode(),
    )


def _scale(own_ms: Floats) -> tuple[float, float]:
    """It spans at least half the usual time, so that jitter looks like jitter."""
    if not (known := own_ms[~np.isnan(own_ms)]).size:
        return 0.0, 1.0
    low, usual = np.quantile(known, [0.02, 0.5]).tolist()
    lasting = max(
        float(np.quantile(row[~np.isnan(row)], 0.97)) for row in own_ms if (row >= 0).any()
    )
    return low, max(lasting, low + usual / 2, low + 1)


def _shades(own_ms: Floats, low_ms: float, high_ms: float) -> list[tuple[float, str]]:
    """One path for each shade, in columns and rows. A rectangle a cell would choke a browser."""
    levels = np.clip((own_ms - low_ms) / (high_ms - low_ms) * _SHADES, 0, _SHADES - 1)
    paths = defaultdict(list)
    for row, cells in enumerate(np.where(np.isnan(levels), -1, levels).astype(int).tolist()):
        column = 0
        for level, run in groupby(cells):
            length = len(list(run))
            paths[level].append(f"M{column} {row}h{length}v1h-{length}z")
            column += length
    return [((level + 1) / _SHADES, "".join(paths[level])) for level in range(_SHADES)]


def _labelled(rows: int, at_fault: set[int]) -> list[int]:
    """Those at fault come first, and no two labels overlap."""
    apart, chosen = max(1, rows // (2 * _LABELLED_ROWS)), list[int]()
    for row in (*sorted(at_fault), *range(0, rows, max(1, rows // _LABELLED_ROWS))):
        if all(abs(row - other) >= apart for other in chosen):
            chosen.append(row)
    return chosen


def _lanes(history: History) -> Iterable[tuple[str, str, list[Stretch]]]:
    lanes = [
        (
            finding.path or " and ".join(dict.fromkeys(finding.nodes)) or "unknown place",
            "fault",
            own,
        )
        for finding, own in history.findings.values()
    ]
    lanes += (
        (name.partition(" ")[0] + " r" + name.rpartition("-r")[2][:-1], "remedy", shown)
        for name, phases in history.remedies.items()
        if (shown := [phase for phase in phases if phase.text in _OPEN_PHASES])
    )
    return sorted(lanes, key=lambda lane: lane[2][0].began)
