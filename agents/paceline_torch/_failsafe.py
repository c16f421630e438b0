"""A failure inside Paceline turns it off in this process. It never reaches the training code."""

import functools
import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from paceline.wire.records import MAX_TEXT_LENGTH
from paceline_torch._heartbeat import HeartbeatSender

log = logging.getLogger("paceline")
P = ParamSpec("P")
T = TypeVar("T")

_on = True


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
    was_on, _on = _on, False
    if was_on:
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:MAX_TEXT_LENGTH]
        log.warning("Paceline is off in this process, and training goes on (%s).", reason)
        log.debug("Where it failed:", exc_info=error)
        try:
            (HeartbeatSender.current or HeartbeatSender()).stop(reason)
        except Exception:
            log.debug("The operator could not be told.", exc_info=True)
