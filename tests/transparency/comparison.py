"""Finds where a watched job saw anything that the stock job did not."""

import difflib
import hashlib
import math
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

BOUNDS = {"float64": 1e-12, "float32": 5e-5}
"""Once a remedy has summed in another order: the error against a tensor's own largest value.

Only programs that are sent to an aggregator use float32.
"""

CODE = "graph", "Inductor's code"
_MOST_VALUES = 1024


class Numbers(NamedTuple):
    """A tensor. A large one is cut into pieces that are added up, which hides no wrong value."""

    digest: str
    values: np.ndarray

    @classmethod
    def of(cls, array):
        values = array.astype(np.float64).ravel()
        if values.size > _MOST_VALUES:
            values = values.reshape(-1, math.gcd(values.size, _MOST_VALUES)).sum(axis=0)
        return cls(hashlib.sha256(array.tobytes()).hexdigest()[:16], values)

    def error_against(self, stock):
        if self.values.shape != stock.values.shape:
            return math.inf
        error = np.abs(self.values - stock.values).max(initial=0)
        return error and error / np.abs(stock.values).max()


class Difference(NamedTuple):
    action: int
    subject: str
    detail: str


def differences(stock, watched, dtype, exact_until, reshaped_from):
    """Between two journals. Numbers are equal to the bit in the actions before `exact_until`.

    From the action `reshaped_from` on, rebalancing makes batches of new shapes to compile for.
    """

    def comparable(journal):
        return [entry for entry in journal if entry[1] not in CODE or entry[0] < reshaped_from]

    for expected, seen in zip_longest(comparable(stock), comparable(watched)):
        if not (expected and seen) or expected[:2] != seen[:2]:
            action = min(entry[0] for entry in (expected, seen) if entry)
            came, due = (entry[1] if entry else "nothing" for entry in (seen, expected))
            yield Difference(action, "course", f"{came} came, where the stock job had {due}")
            return
        action, subject, value = seen
        if subject == "numbers":
            bound = None if action < exact_until else BOUNDS[dtype]
            detail = _other_numbers(expected[2], value, bound)
        else:
            detail = _other_value(expected[2], value)
        if detail:
            yield Difference(action, subject, detail)


def _other_numbers(stock, watched, bound):
    if list(stock) != list(watched):
        return _other_value(list(stock), list(watched))
    for name, numbers in watched.items():
        if not np.isfinite(stock[name].values).all():
            return f"{name}: the stock job has diverged, so this shows nothing"
        if numbers.digest == stock[name].digest:
            continue
        error = numbers.error_against(stock[name])
        if bound is None or not error <= bound:
            return f"{name}: off by {error:.1e} of its largest value, with a bound of {bound}"
    return ""


def _other_value(stock, watched):
    if stock == watched:
        return ""
    if isinstance(stock, str) and "\n" in stock:
        lines = difflib.unified_diff(stock.splitlines(), watched.splitlines(), n=0, lineterm="")
        return "\n".join(list(lines)[2:14])
    return f"{watched!r}, where the stock job had {stock!r}"
