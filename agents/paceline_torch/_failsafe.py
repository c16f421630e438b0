"""A failure inside Paceline turns it off in this process. It never reaches the training code."""

import functools
import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from paceline.wire.records import MAX_TEXT_LENGTH

log = logging.getLogger("paceline")
P = ParamSpec("P")
T = TypeVar("T")

_on = True
failure_listeners: list[Callable[[str], None]] = []
"""Each is given the reason when Paceline turns off."""


def is_on() -> bool:
    return _on


def guarded(function: Callable[P, T]) -> Callable[P, T | None]:
    """The function does nothing, and returns None, once Paceline is off."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs) if _on else None
        except Exception as error:
            turn_off(error)
            return None

    return call


def turn_off(error: Exception) -> None:
    global _on
    if not _on:
        return
    _on = False
    reason = " ".join(f"{type(error).__name__}: {error}".split())[:MAX_TEXT_LENGTH]
    log.warning("Paceline is off in this process, and training goes on (%s).", reason)
    log.debug("Where it failed:", exc_info=error)
    try:
        for listener in failure_listeners:
            listener(reason)
    except Exception:
        log.debug("The operator could not be told.", exc_info=True)
