"""Prints a report."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from paceline.analysis.report import Report
from paceline.analysis.views import Bucket, Spread, Views
from paceline.detect.collective.faults import size_text

_BUCKETS_SHOWN, _BUCKETS_IN_DETAIL, _HOSTS_SHOWN = 12, 4, 8
_BARS = "▁▂▃▄▅▆▇█"
_SPREAD = "Min", "p25", "Median", "p75", "Max", "CV"


def plain(text: object, style: str = "") -> Text:
    """Names come from the logs, so they are neither markup nor terminal codes."""
    return Text("".join(c if c.isprintable() else "?" for c in str(text)), style)


def sparkline(values: Sequence[float], usual: float | None) -> str:
    """It spans from half the usual value to twice it or more, so that jitter looks like jitter."""
    floor = min([*values, usual] if usual else values, default=0) / 2
    height = max(max(values, default=0) - floor, 3 * floor) or 1
    return "".join(_BARS[round(7 * (value - floor) / height)] for value in values)


def print_report(report: Report, console: Console) -> None:
    if report.records:
        console.print(f"{report.records:,} operations from {report.hosts} hosts", style="dim")
    for attempt in report.attempts:
        timeline = attempt.timeline
        console.print(
            f"Attempt {attempt.number}: {len(timeline.processes)} processes, "
            f"{timeline.steps[-1] - timeline.steps[0] + 1:,} steps, "
            f"about {attempt.verdict.healthy_step_ms:,.0f} ms each when healthy",
            style="dim",
        )
    console.print("\nFindings", style="bold")
    for finding in report.findings:
        attempt_name = f"attempt {finding.attempt}, " * (len(report.attempts) > 1)
        heading = plain(f"{finding.kind}: {finding.place}", "bold red")
        price = f"; about {finding.cost_ms:,.0f} ms a step" * bool(finding.cost_ms)
        cost = f" ({attempt_name}{finding.when}{price})"
        console.print(Padding(heading + Text(cost, "not bold default"), (0, 2), expand=False))
        console.print(Padding(plain(f"{finding.evidence}."), (0, 4), expand=False))
    if not report.findings:
        console.print(f"  {report.all_clear}", style="green" if report.attempts else "yellow")

    if report.records:
        _print_views(report.views, console)


def _print_views(views: Views, console: Console) -> None:
    shown, detailed = views.buckets[:_BUCKETS_SHOWN], views.buckets[:_BUCKETS_IN_DETAIL]
    more = len(views.buckets) - len(shown) + views.buckets_left_out
    _section(
        console,
        "Summary: bus bandwidth in GB/s" + f"; {more} lesser kinds are left out" * bool(more),
        ("Operation", "Count", *_SPREAD),
        ((label(b), f"{b.bandwidth.count:,}", *_figures(b.bandwidth)) for b in shown),
    )
    if views.seconds_per_bin:
        _section(
            console,
            f"Over time: median bandwidth in each {views.seconds_per_bin:.3g} s",
            ("Operation", "From first to last", "Lowest", "Highest"),
            ((label(bucket), *_trend(bucket)) for bucket in shown),
        )
    _section(
        console,
        "By host, lowest first. The lowest is usually waiting for the culprit",
        ("Operation", "Host", *_SPREAD),
        (row for bucket in detailed for row in _host_rows(bucket)),
    )
    _section(
        console,
        "By communicator class",
        ("Class", "Operation", "Of all time", "Median", "CV"),
        _class_rows(views.buckets),
    )


def print_table(console: Console, heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    body = [list(row) for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    for number, name in enumerate(heading):
        numeric = all(str(row[number])[:1] in "-0123456789" for row in body)
        table.add_column(plain(name), justify="right" if numeric else "left", overflow="fold")
    for row in body:
        table.add_row(*map(plain, row))
    console.print(table)


def label(bucket: Bucket) -> str:
    return f"{bucket.operation} {size_text(bucket.size_bytes)} {bucket.ranks}r/{bucket.nodes}n"


def _section(
    console: Console, title: str, heading: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    console.print(f"\n{title}", style="bold")
    print_table(console, heading, rows)


def _figures(spread: Spread) -> list[str]:
    values = spread.min, spread.p25, spread.p50, spread.p75, spread.max, spread.cv
    return list(map(_number, values))


def _number(value: float) -> str:
    return f"{value:.2f}" if value < 100 else f"{value:.0f}"


def _trend(bucket: Bucket) -> tuple[str, str, str]:
    medians = [spread.p50 for spread in bucket.over_time if spread]
    bars = (_BARS[round(7 * s.p50 / (max(medians) or 1))] if s else " " for s in bucket.over_time)
    return "".join(bars), _number(min(medians)), _number(max(medians))


def _host_rows(bucket: Bucket) -> Iterable[Sequence[str]]:
    hosts = sorted(bucket.by_host.items(), key=lambda item: item[1].p50)
    if len(hosts) > _HOSTS_SHOWN:
        del hosts[_HOSTS_SHOWN - 2 : -2]
    for number, (host, spread) in enumerate(hosts):
        of_all = f"({len(hosts)} of {len(bucket.by_host)} hosts)" * (
            len(hosts) < len(bucket.by_host)
        )
        yield {0: label(bucket), 1: of_all}.get(number, ""), host, *_figures(spread)


def _class_rows(buckets: list[Bucket]) -> Iterable[Sequence[str]]:
    by_class, seconds = defaultdict(list), sum(bucket.seconds for bucket in buckets)
    for bucket in buckets:
        by_class[bucket.communicator_class].append(bucket)
    for name, own in by_class.items():
        for number, bucket in enumerate(own[:_BUCKETS_IN_DETAIL]):
            share, spread = f"{bucket.seconds / seconds:.0%}", bucket.bandwidth
            yield (
                "" if number else name,
                label(bucket),
                share,
                *map(_number, (spread.p50, spread.cv)),
            )
