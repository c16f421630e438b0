"""A Fabric's status, for the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from paceline.api.fabric import Fabric
from paceline.api.paths import FULL_WEIGHT, PathFault, PathHealth, PathIssue
from paceline.api.reduction import AggregatorStatus

_HEALTH_STYLE = {
    PathHealth.HEALTHY: "green",
    PathHealth.BAD: "red",
    PathHealth.PARTLY_BAD: "yellow",
    PathHealth.RECOVERING: "cyan",
    PathHealth.UNVERIFIED: "yellow",
    PathHealth.UNKNOWN: "dim",
}
_CONDITION_STYLE = {"True": "", "False": "yellow", "Unknown": "dim"}


def print_fabric(fabric: Fabric, console: Console) -> None:
    spec, status = fabric.spec, fabric.status
    about = f"{len(spec.nodes)} nodes"
    about += f", {spec.driver} driver, {spec.strategy} strategy" if spec.driver else ", no paths"
    console.print(Text.assemble((f"Fabric {fabric.metadata.name}", "bold"), f": {about}"))
    if not status.conditions:
        console.print("The operator has not looked at it yet.\n")
        return
    if spec.paths:
        console.print(_paths(fabric))

    lines = Table.grid(padding=(0, 2))
    lines.add_column(style="bold")
    lines.add_column(overflow="fold")
    for condition in status.conditions:
        lines.add_row(condition.type, Text(condition.message, _CONDITION_STYLE[condition.status]))
    for issue in status.issues:
        lines.add_row(issue.trouble, Text(_issue(issue)))
    for command in status.dry_run:
        lines.add_row("Would do", Text(command))
    for aggregator in status.aggregators:
        lines.add_row("Aggregator", _aggregator(aggregator))
    if spec.paths:
        lines.add_row("Jobs", Text(", ".join(status.jobs) or "none"))
    console.print(lines)
    console.print()


def _paths(fabric: Fabric) -> Table:
    table, applied = Table("Path", "Health", box=box.SIMPLE_HEAD), fabric.status.applied
    for heading in "Share", "Round trip", "Trains", "Lost", "Marked":
        table.add_column(heading, justify="right")
    for path in fabric.status.paths:
        weight = applied.weight(path.name)
        in_part = any(cut.nodes for cut in applied.cuts if cut.path == path.name)
        figures = (
            (path.rtt_ms, "{:.2f} ms"),
            (path.rate_mbps, "{:,} Mbit/s"),
            (path.lost_percent, "{:g}%"),
            (path.marked_percent, "{:g}%"),
        )
        table.add_row(
            Text(path.name),
            Text(path.health, _HEALTH_STYLE[path.health]),
            "cut in part" if in_part and weight == FULL_WEIGHT else f"{weight}%",
            *("" if value is None else form.format(value) for value, form in figures),
        )
    return table


def _aggregator(state: AggregatorStatus) -> Text:
    if state.problem:
        return Text(f"{state.name} cannot be used: {state.problem}.", "yellow")
    where = state.address if not state.node else f"{state.address} on {state.node}"
    return Text(f"{state.name} at {where}, used by {', '.join(state.jobs) or 'no job'}.")


def _issue(issue: PathIssue) -> str:
    text = f"On {issue.finding.place} since {issue.since:%H:%M:%S} UTC: {issue.evidence}."
    if isinstance(issue, PathFault) and issue.clear_since and issue.rises_at:
        return f"{text} Healthy again; its share rises at {issue.rises_at:%H:%M:%S}."
    return f"{text} Left alone, since {issue.held}." if issue.held else text
