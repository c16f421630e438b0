"""Durations and percentages, as people write them. They are stored as they were written."""

import re
from datetime import timedelta
from functools import lru_cache
from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

from paceline.api.base import rule, validated_by

DURATION = "([0-9]{1,6}([.][0-9]{1,3})?[dhms]){1,4}"
_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}


def _written_as(pattern: str, advice: str) -> Any:
    def checked(value: object) -> str:
        if not isinstance(value, str) or not re.fullmatch(pattern, value):
            raise ValueError(advice)
        return value

    # A bare number is let as far as the rule, so that it gets the advice too.
    check = rule(f"type(self) == string && self.matches('^{pattern}$')", advice)
    schema = {"x-kubernetes-int-or-string": True, "maxLength": 32, **validated_by(check)}
    return BeforeValidator(checked), WithJsonSchema(schema)


_DURATION = _written_as(
    DURATION,
    "must be a duration with a unit of s, m, h or d, as 90s or 1h30m",
)
_PERCENTAGE = _written_as(
    "[1-9][0-9]{0,2}([.][0-9]{1,2})?%", "must be a percentage from 1% to 999%, as 15%"
)
Duration = Annotated[str, _DURATION[0], _DURATION[1]]
Percentage = Annotated[str, _PERCENTAGE[0], _PERCENTAGE[1]]


@lru_cache(maxsize=256)
def span(duration: Duration) -> timedelta:
    parts = re.findall(r"([\d.]+)(\w)", duration)
    return timedelta(seconds=sum(float(number) * _SECONDS[unit] for number, unit in parts))


def share(percentage: Percentage) -> float:
    return float(percentage.removesuffix("%")) / 100


def in_words(length: timedelta) -> Duration:
    """To its two largest units."""
    left, parts = max(0, round(length.total_seconds())), list[str]()
    for unit, seconds in _SECONDS.items():
        count, left = divmod(left, seconds)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"
