"""Prints a replay, with a column for each policy."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from paceline.analysis.replay.report import ESTIMATES, Trial, episodes, gain
from paceline.analysis.terminal import plain, print_table
from paceline.api.account import HELD, SKIPPED
from paceline.api.remediation import RemediationPhase as Phase
from paceline.api.units import in_words
from paceline.engine.replay import Replay

_STYLES = {SKIPPED: "dim", HELD: "yellow", Phase.APPLYING: "bold", Phase.ACTIVE: "green"}


def print_replay(trials: Sequence[Trial], console: Console) -> None:
    for replays in zip(*(trial.replays for trial in trials), strict=True):
        first, last = replays[0].first_pass, replays[0].last_pass
        if not (first and last):
            continue
        title = f"{replays[0].job}: {in_words(last - first)} from {first:%Y-%m-%d %H:%M:%S} UTC"
        console.print(plain(title, "bold"))
        _print_timelines(replays, [trial.label for trial in trials], console)
        console.print()
    rows = ((name, *map(figure, trials)) for name, figure in _FIGURES.items())
    print_table(console, ("", *(trial.label for trial in trials)), rows)
    console.print()
    for trial in (trial for trial in trials if trial.matches_live):
        console.print(plain(f"{trial.label}: findings and decisions are exactly the live ones."))
    console.print(ESTIMATES, style="dim")


def _print_timelines(replays: Sequence[Replay], labels: Sequence[str], console: Console) -> None:
    rows: dict[datetime, list[list[Text]]] = {}
    for column, replay in enumerate(replays):
        for time, line in _timeline(replay):
            rows.setdefault(time.replace(microsecond=0), [[] for _ in replays])[column].append(line)
    if not rows:
        console.print("  No finding, and no decision.", style="green")
        return
    table = Table("UTC", box=box.SIMPLE_HEAD, show_edge=False, expand=len(replays) > 1)
    for label in labels:
        table.add_column(plain(label), ratio=1, overflow="fold")
    for time, cells in sorted(rows.items()):
        table.add_row(f"{time:%H:%M:%S}", *map(Text("\n").join, cells))
    console.print(table)


def _timeline(replay: Replay) -> Iterator[tuple[datetime, Text]]:
    for finding in (episode.finding for episode in episodes(replay)):
        after = f" after {finding.found_after_ms / 1000:.1f} s" if finding.found_after_ms else ""
        yield finding.since, plain(f"Found{after}: {finding.kind} on {finding.place}", "red")
    for decision, proposal in replay.decisions:
        what = f"{decision.remedy or 'All remedies'} {decision.action.lower()}"
        if decision.action == Phase.PROPOSED and (share := gain(proposal)):
            what += f": predicted gain {share:.0%}"
        elif decision.action == SKIPPED:
            what += f": {decision.why}"
        elif decision.action not in (Phase.PROPOSED, Phase.APPLYING, Phase.VERIFYING):
            what += f": {decision.reason}"
        yield decision.time, plain(what, _STYLES.get(decision.action, ""))


def _time_to_detect(trial: Trial) -> str:
    found = (episode.finding for replay in trial.replays for episode in replay.episodes.values())
    times_ms = [finding.found_after_ms for finding in found if finding.found_after_ms]
    return f"{median(times_ms) / 1000:.1f} s" if times_ms else "-"


def _count(action: str) -> Callable[[Trial], int]:
    return lambda trial: len(
        {
            (number, made.remediation)
            for number, replay in enumerate(trial.replays)
            for made, _ in replay.decisions
            if made.action == action
        }
    )


_FIGURES: dict[str, Callable[[Trial], object]] = {
    "Findings": lambda trial: sum(len(replay.episodes) for replay in trial.replays),
    "Median time to detect": _time_to_detect,
    "Remedies proposed": _count(Phase.PROPOSED),
    "Held": _count(HELD),
    "Started": _count(Phase.APPLYING),
    "Verified": _count(Phase.ACTIVE),
    "Reverted": _count(Phase.REVERTED),
}
