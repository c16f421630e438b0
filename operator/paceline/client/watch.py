"""Keeps `paceline status` up to date."""

import asyncio
from collections.abc import AsyncIterator, Callable

from rich.console import Console, RenderableType
from rich.live import Live

from paceline.analysis.terminal import plain
from paceline.client.access import Access
from paceline.client.view import Survey, survey
from paceline.kube import ApiError

_PERIOD_S = 2.0


async def surveys(
    access: Access, name: str | None, *, steps_too: bool = False
) -> AsyncIterator[Survey]:
    """One for each change. It outlasts an API server that is away for a while."""
    last, away = None, False
    while True:
        try:
            seen = await survey(access, name)
        except ApiError as error:
            if last is None or (error.status or 500) < 500:
                raise
            if not away:
                Console(stderr=True).print(plain(f"notice: {error}. Trying on.", "yellow"))
            away = True
        else:
            facts = seen.brakes, [(view.job, view.remediations) for view in seen.views]
            if facts != last or steps_too or away:
                yield seen
            last, away = facts, False
        await asyncio.sleep(_PERIOD_S)


async def keep_drawing(
    access: Access, name: str | None, draw: Callable[[Survey], RenderableType], console: Console
) -> None:
    """In place on a terminal. A pipe gets each change after the last."""
    if not console.is_terminal:
        async for seen in surveys(access, name):
            console.print(draw(seen), "")
        return
    with Live(console=console, auto_refresh=False) as live:
        async for seen in surveys(access, name, steps_too=True):
            live.update(draw(seen), refresh=True)
