"""Writes a report as one page that loads nothing and runs no script."""

from dataclasses import dataclass
from importlib.resources import files

import numpy as np
from jinja2 import Environment, StrictUndefined

from paceline.analysis.report import Attempt, OfflineFinding, Report
from paceline.analysis.terminal import label
from paceline.detect.collective.series import ranked
from paceline.telemetry.nccl.operations import Floats

_MAX_COLUMNS, _MAX_ROWS, _DISTRIBUTIONS = 160, 64, 12


@dataclass(frozen=True)
class _Mark:
    number: int
    finding: OfflineFinding
    left: float
    width: float
    """As shares of the time axis."""
    rows: list[int]


@dataclass(frozen=True)
class _Charts:
    attempt: Attempt
    first_step: int
    last_step: int
    step_ms: list[float]
    top_ms: float
    row_names: list[str]
    waiting: list[list[float]]
    """By row and column, as a share of `most_waiting_ms`."""
    most_waiting_ms: float
    marks: list[_Mark]


def render_html(report: Report) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = environment.from_string((files(__package__) / "report.html.j2").read_text("utf-8"))
    return template.render(
        report=report,
        charts=[_charts(attempt, report.findings) for attempt in report.attempts],
        buckets=report.views.buckets[:_DISTRIBUTIONS],
        at_fault={host for finding in report.findings for host in finding.hosts},
        label=label,
    )


def _charts(attempt: Attempt, findings: list[OfflineFinding]) -> _Charts:
    timeline, verdict = attempt.timeline, attempt.verdict
    waiting = verdict.waits_ms - ranked(verdict.waits_ms, 0.2)[:, None]
    processes = timeline.processes
    hosts = [process.host for process in processes]
    if len(processes) > _MAX_ROWS:
        # A host shows as its rank that waits least, so that one late rank is not averaged away.
        names, starts = np.unique(hosts, return_index=True)
        hosts = row_names = names.tolist()
        waiting = np.minimum.reduceat(waiting, starts)
    else:
        row_names = [p.host if hosts.count(p.host) == 1 else f"{p.host} {p.pid}" for p in processes]

    def rows_of(finding: OfflineFinding) -> list[int]:
        return [
            row
            for row, host in enumerate(hosts)
            if host in finding.hosts
            and (len(hosts) < len(processes) or processes[row].pid in finding.pids)
        ]

    marks, steps = [], timeline.steps
    for number, finding in enumerate(findings, 1):
        if finding.attempt == attempt.number and finding.first_step is not None:
            left = int(np.searchsorted(steps, finding.first_step))
            right = int(np.searchsorted(steps, finding.last_step or 0, side="right"))
            shares = left / len(steps), (right - left) / len(steps)
            marks.append(_Mark(number, finding, *shares, rows_of(finding)))

    step_ms = _binned(verdict.steps_ms)
    waiting = np.maximum(_binned(waiting), 0)
    # A healthy job's noise must not fill the scale, nor one pause flatten it.
    most_ms = max(float(np.quantile(waiting, 0.98)), verdict.healthy_step_ms / 4, 0.001)
    return _Charts(
        attempt=attempt,
        first_step=int(steps[0]),
        last_step=int(steps[-1]),
        step_ms=step_ms.tolist(),
        top_ms=1.15 * max(float(np.quantile(step_ms, 0.99)), verdict.healthy_step_ms, 0.001),
        row_names=row_names,
        waiting=np.minimum(waiting / most_ms, 1).astype(float).round(2).tolist(),
        most_waiting_ms=most_ms,
        marks=marks,
    )


def _binned(values: Floats) -> Floats:
    steps = values.shape[-1]
    edges = np.linspace(0, steps, min(_MAX_COLUMNS, steps) + 1).astype(int)
    return np.asarray(np.add.reduceat(values, edges[:-1], axis=-1) / np.diff(edges))
