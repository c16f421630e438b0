"""What the demo prints. The story scrolls, and the chart stays below it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from paceline_lab.demo import chart
from paceline_lab.demo.run import Run
from paceline_lab.demo.script import PIPELINE, Script
from paceline_lab.demo.summary import Summary

_MAX_WIDTH = 100


class View:
    def __init__(self, console: Console, script: Script = PIPELINE) -> None:
        self.script = script
        self.width = console.width = min(console.width, _MAX_WIDTH)
        self._console = console
        self._live = Live(console=console, auto_refresh=False)
        self._began = time.monotonic()
        self._events_told = 0
        self._shown: object = None

    def introduce(self, setting: str) -> None:
        self._console.print(f"[bold]Paceline[/]: {self.script.job} {setting}")
        self._console.print(
            f"{self.script.paced} is paced, in place of a GPU. Tensors and packets are real.\n",
            style="dim",
        )

    def tell(self, message: str) -> None:
        self._tell("lab", message, "dim")

    def tell_fault(self, message: str) -> None:
        self._tell("fault", message, "red")

    def quote(self, output: str) -> None:
        self._console.print(Text(output.rstrip()))

    @contextmanager
    def live(self) -> Iterator[None]:
        with self._live:
            yield

    def tell_events(self, run: Run) -> None:
        for event in run.job.events[self._events_told :]:
            self._tell("paceline", event.message, "yellow" if event.warning else "")
        self._events_told = len(run.job.events)

    def show(self, run: Run) -> None:
        self.tell_events(run)
        # Drawing costs CPU that the job is short of, so it waits for news.
        if self._shown != (news := (run.current_step, run.job, run.fault_is_on)):
            self._shown = news
            self._live.update(chart.panel(run, self._console.width), refresh=True)

    def conclude(self, summary: Summary) -> None:
        steps = Table.grid(padding=(0, 2))
        steps.add_column()
        steps.add_column(justify="right")
        steps.add_row("  Healthy step", f"{summary.healthy_step_ms:.0f} ms", style="green")
        steps.add_row(
            f"  With the {self.script.trouble}", f"{summary.degraded_step_ms:.0f} ms", style="red"
        )
        steps.add_row(
            f"  {self.script.repair.capitalize()}",
            f"{summary.repaired_step_ms:.0f} ms",
            style="cyan",
        )
        self._console.print()
        self._console.print(steps)
        self._console.print(
            f"\nPaceline won back [bold]{summary.share_won_back:.0%}[/] of the lost time, "
            f"[bold]{summary.seconds_to_repair:.0f} s[/] after the fault began, "
            f"with [bold]{summary.pod_restarts}[/] restarts. {self.script.paced} was paced."
        )

    def _tell(self, speaker: str, message: str, style: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        line = Table.grid(padding=(0, 1))
        line.add_column(width=5, style="dim")
        line.add_column(width=8, style=f"bold {style}")
        line.add_column(style=style, overflow="fold")
        line.add_row(f"{minutes}:{seconds:02}", speaker, Text(message))
        self._console.print(line)
