"""Suggests what a misspelt name was meant to be."""

import difflib
from collections.abc import Iterable


def nearest(name: str, known: Iterable[str]) -> str:
    """A question to add to a message, if any of them is like it."""
    by_folded = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), by_folded, n=1)
    return f" Is it {by_folded[close[0]]}?" if close else ""
