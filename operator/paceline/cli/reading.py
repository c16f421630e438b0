"""What the commands that read files say on standard error."""

from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from paceline.analysis.load import Loaded, load
from paceline.analysis.terminal import plain

_LONG_INPUT_BYTES = 64 * 2**20


def tell(notices: list[str]) -> None:
    console = Console(stderr=True, highlight=False)
    for notice in notices:
        console.print(plain(f"notice: {notice}", "yellow"), soft_wrap=True)


def load_with_progress(paths: list[Path]) -> Loaded:
    console = Console(stderr=True, highlight=False)
    bar = Progress(console=console, transient=True, auto_refresh=False)
    task, tenths_told = bar.add_task("Reading"), 0

    def show(done: int, total: int) -> None:
        nonlocal tenths_told
        if total >= _LONG_INPUT_BYTES and console.is_terminal:
            bar.start()
            bar.update(task, completed=done, total=total, refresh=True)
        elif total >= _LONG_INPUT_BYTES and 10 * done // total > tenths_told:
            tenths_told = 10 * done // total
            console.print(f"Read {done / total:.0%} of {total / 2**20:,.0f} MiB")

    try:
        return load(paths, show)
    finally:
        if bar.live.is_started:
            bar.stop()
