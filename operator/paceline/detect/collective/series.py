"""Robust statistics over steps. Time runs along the last axis, and NaN means not logged."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from paceline.detect.collective.faults import Span
from paceline.telemetry.nccl.operations import Flags, Floats, Integers

_LONG_WINDOW = 16
_QUICK_SIGMAS, _LONG_SIGMAS = 3.0, 0.9
_REFERENCE_SIGMAS = 3.0
_DOUBTFUL_STEPS = 5
_NEARLY = 0.6
_MOSTLY_KNOWN = 0.8


def zeroed(values: Floats) -> Floats:
    return np.where(np.isnan(values), 0, values)


def ranked(values: Floats, share: float, axis: int = -1) -> Floats:
    """The known value that this share of them lies below. Several times quicker than nanquantile.

    At one half it is the upper median, so that one rank of two is compared with the other.
    """
    if not values.shape[axis]:
        return np.full(values.sum(axis=axis).shape, np.nan)
    if values.ndim == 1:  # most calls, for which this is several times quicker
        count = values.size - int(np.count_nonzero(np.isnan(values)))
        return np.asarray(np.sort(values)[min(int(count * share), max(count - 1, 0))])
    known = np.count_nonzero(~np.isnan(values), axis=axis, keepdims=True)
    position = np.minimum((known * share).astype(np.int64), np.maximum(known - 1, 0))
    return np.take_along_axis(np.sort(values, axis=axis), position, axis).squeeze(axis)


def typical(values: Floats) -> Floats:
    return ranked(values, 0.499)


def rolling(values: Floats, window: int, share: float) -> Floats:
    """One value for each whole window, so the result is shorter."""
    if values.shape[-1] < window:
        return values[..., :0]
    return np.sort(sliding_window_view(values, window, axis=-1))[..., int(share * window)]


def bridged(values: Floats) -> Floats:
    """Where records are lost, each step takes the median of three kept ones beside it.

    One odd value so never passes for a lasting change.
    """
    known = ~np.isnan(values)
    if known.mean() > _MOSTLY_KNOWN:
        return values
    filled = values.copy()
    for row in np.flatnonzero(known.sum(axis=1) >= 3):
        latest = np.cumsum(known[row]) - 2
        filled[row] = rolling(values[row, known[row]], 3, 0.5)[
            np.clip(latest, 0, known[row].sum() - 3)
        ]
        first, last = np.flatnonzero(known[row])[[0, -1]]
        filled[row, : max(0, first - _LONG_WINDOW)] = filled[row, last + _LONG_WINDOW :] = np.nan
    return filled


def at_least(values: Floats) -> float:
    """A bound that their true level is almost surely above."""
    known = values[~np.isnan(values)]
    return float(typical(known)) - reference_error(noise(known), len(known)) if known.size else 0.0


def flags_of(spans: Iterable[Span], length: int) -> Flags:
    flags = np.zeros(length, bool)
    for span in spans:
        flags[span.columns] = True
    return flags


def noise(values: Floats) -> float:
    """A standard deviation, from step-to-step changes, so that a lasting fault does not count."""
    changes = np.abs(np.diff(values))
    if not changes.size:
        return 0.0
    # The upper quartile minds long tails. In a short log, a fault's two edges can reach it.
    middle, upper = np.quantile(changes, [0.5, 0.75])
    return float(min(upper / 1.63, 2 * middle / 0.95))


def reference_error(sigma: float, steps: int) -> float:
    """How far a healthy figure may be off, when it is learned from this many noisy steps."""
    return float(_REFERENCE_SIGMAS * sigma / np.sqrt(steps))


def episodes(
    signal: Floats, threshold: Floats, sigma: float, persistence: int, *, learned_from: int
) -> Iterator[Span]:
    """The stretches in which a signal stays up. A noisier one must be higher, or last longer."""
    sigma *= 1 + _DOUBTFUL_STEPS / len(signal)  # a short log's noise is itself uncertain
    # Most of a window is up by chance more often than all of it, so that one is longer.
    doubt, long = reference_error(sigma, learned_from), max(_LONG_WINDOW, 2 * persistence)
    always = np.maximum(_NEARLY * threshold, _QUICK_SIGMAS * sigma + doubt / 2)
    mostly = np.maximum(threshold, _LONG_SIGMAS * sigma + doubt)

    def proven(columns: slice) -> Flags:
        """Which of these steps lie in a window of them that shows a fault."""
        quick = rolling((signal - always)[columns], persistence, 0) >= 0
        quick &= rolling((signal - threshold)[columns], persistence, 0.49) >= 0
        slow = rolling((signal - mostly)[columns], long, 0.25) >= 0
        flags = np.zeros(len(signal[columns]), bool)
        for opens, window in (quick, persistence), (slow, long):
            if opens.any():
                flags |= np.convolve(opens, np.ones(window)) > 0
        return flags

    faulty = proven(slice(None))
    for run in _runs(signal >= threshold / 2, longest_dip=persistence - 1):
        if (core := run[faulty[run]]).size >= persistence:
            yield _trimmed(signal, run, core, persistence, proven)


def _runs(up: Flags, longest_dip: int) -> list[Integers]:
    """Dips of a few steps do not end a run."""
    steps = np.flatnonzero(up)
    return np.split(steps, np.flatnonzero(np.diff(steps) > longest_dip + 1) + 1)


def _trimmed(
    signal: Floats, run: Integers, core: Integers, margin: int, proven: Callable[[slice], Flags]
) -> Span:
    """Noise beside a fault is no part of it.

    A long window that holds a grave fault also proves the mild steps beside it. Those count only
    if they show a fault by themselves, or else a fault's end would move with each later step.
    """
    near = run[(run > core[0] - margin) & (run < core[-1] + margin)]
    inner = (near >= core[0] + margin) & (near <= core[-1] - margin)
    grave = signal[near] >= np.median(signal[core]) / 2
    kept = near[inner | grave]
    first, last = near[grave][[0, -1]]
    if proven(slice(near[0], first)).any():
        first = kept[0]
    if proven(slice(last + 1, near[-1] + 1)).any():
        last = kept[-1]
    return Span(int(first), int(last) + 1)
