"""Robust statistics over steps. Time runs along the last axis, and NaN means not logged."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from paceline.detect.collective.faults import Span
from paceline.telemetry.nccl.operations import Flags, Floats, Integers

_LONG_WINDOW = 16
_QUICK_SIGMAS, _LONG_SIGMAS = 3.0, 0.9
_REFERENCE_SIGMAS = 3.0
_DOUBTFUL_STEPS = 5
_NEARLY = 0.6


def zeroed(values: Floats) -> Floats:
    return np.where(np.isnan(values), 0, values)


def ranked(values: Floats, share: float, axis: int = -1) -> Floats:
    """The known value that this share of them lies below. Several times quicker than nanquantile.

    At one half it is the upper median, so that one rank of two is compared with the other.
    """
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


def without_holes(signal: Floats) -> Floats:
    """Where only some operations are logged, one low value between two high ones says nothing."""
    padded = np.pad(signal, 1)
    return np.maximum(signal, np.minimum(padded[:-2], padded[2:]))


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
    doubt, long = reference_error(sigma, learned_from), max(_LONG_WINDOW, persistence)
    always = np.maximum(_NEARLY * threshold, _QUICK_SIGMAS * sigma + doubt / 2)
    mostly = np.maximum(threshold, _LONG_SIGMAS * sigma + doubt)
    quick = rolling(signal - always, persistence, 0) >= 0
    quick &= rolling(signal - threshold, persistence, 0.49) >= 0
    slow = rolling(signal - mostly, long, 0.25) >= 0

    proven = np.zeros(len(signal), bool)
    for opens, window in (quick, persistence), (slow, long):
        if opens.any():
            proven |= np.convolve(opens, np.ones(window)) > 0
    for run in _runs(signal >= threshold / 2, bridged=persistence - 1):
        if (core := run[proven[run]]).size >= persistence:
            yield _trimmed(signal, run, core, persistence)


def _runs(up: Flags, bridged: int) -> list[Integers]:
    """Dips of a few steps do not end a run."""
    steps = np.flatnonzero(up)
    return np.split(steps, np.flatnonzero(np.diff(steps) > bridged + 1) + 1)


def _trimmed(signal: Floats, run: Integers, core: Integers, margin: int) -> Span:
    """Noise beside a fault is no part of it."""
    near = run[(run > core[0] - margin) & (run < core[-1] + margin)]
    inner = (near >= core[0] + margin) & (near <= core[-1] - margin)
    kept = near[inner | (signal[near] >= np.median(signal[core]) / 2)]
    return Span(int(kept[0]), int(kept[-1]) + 1)
