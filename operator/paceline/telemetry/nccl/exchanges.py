"""Lines up the ranks' records of each operation, and tells transfer from waiting."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from paceline.telemetry.nccl.cadence import numbering
from paceline.telemetry.nccl.operations import Flags, Floats, Integers, Operations, Stream

# An estimated ordinal is off by at most the microbatches that a pipeline holds in flight.
_ESTIMATE_ERROR = 16


@dataclass(frozen=True, kw_only=True)
class Exchanges:
    """Every instance of one collective, or of the transfers from one rank to another."""

    streams: list[Stream]
    """By rank; or the sender, then the receiver."""
    ordinals: Integers
    size_bytes: Integers
    duration_ms: Floats
    """By stream and instance. NaN where a rank logged nothing."""
    finish_ms: Floats
    """How long after the first stream each ended, by their own clocks. Verbose logs only."""
    transfer_ms: Floats
    """What each took once all its ranks were there."""
    whole: Flags
    """False where a rank's record is missing. The transfer time may then hide a wait for it."""


def line_up(operations: Operations) -> Iterator[Exchanges]:
    together: defaultdict[tuple[object, ...], dict[int, Stream]] = defaultdict(dict)
    for stream in operations:
        if stream.is_p2p:
            receives = stream.operation == "Recv"
            ends = (stream.peer, stream.rank) if receives else (stream.rank, stream.peer)
            together[stream.communicator, ends][receives] = stream
        elif stream.ranks > 1:
            together[stream.communicator, stream.operation][stream.rank] = stream
    for by_position in together.values():
        yield _line_up([by_position[position] for position in sorted(by_position)], operations)


def _line_up(streams: list[Stream], operations: Operations) -> Exchanges:
    members = [operations[stream] for stream in streams]
    numbers = [numbering(rows) for rows in members]
    ordinals = max(numbers, key=len)
    aligned = all(len(own) == len(ordinals) and (own == ordinals).all() for own in numbers)
    if not aligned:
        ordinals = np.unique(np.concatenate(numbers))
    places = [slice(None) if aligned else np.searchsorted(ordinals, own) for own in numbers]

    sizes = np.zeros(len(ordinals), np.int64)
    durations = np.full((len(streams), len(ordinals)), np.nan, np.float32)
    for position, (rows, place) in enumerate(zip(members, places, strict=True)):
        durations[position, place], sizes[place] = rows.duration_us, rows.size_bytes
    durations /= 1000
    transfers = np.fmin.reduce(durations)
    expected = 2 if streams[0].is_p2p else streams[0].ranks
    whole = np.count_nonzero(~np.isnan(durations), axis=0) == expected

    verbose = all(rows.ended_us.all() for rows in members)
    finishes = np.full((len(streams) * verbose, len(ordinals)), np.nan)
    if verbose:
        for position, (rows, place) in enumerate(zip(members, places, strict=True)):
            finishes[position, place] = rows.ended_us / 1000
        finishes -= finishes[0].copy()

    if streams[0].is_p2p:
        whole &= not any((rows.ordinal == -1).any() for rows in members)
        if any(rows.ordinal.min() < -1 for rows in members):
            # The quickest of the possible partners can only understate a transfer, and so blames
            # no link for a wait.
            nearby = np.pad(durations[-1], _ESTIMATE_ERROR, "edge")
            quickest = np.fmin.reduce(sliding_window_view(nearby, 2 * _ESTIMATE_ERROR + 1), axis=1)
            transfers = np.fmin(transfers, quickest)
        elif verbose and whole.any():
            transfers = np.fmax(transfers, _timed_transfers(durations, finishes[1]))
        transfers[~whole] = np.nan
    return Exchanges(
        streams=streams,
        ordinals=ordinals,
        size_bytes=sizes,
        duration_ms=durations,
        finish_ms=finishes,
        transfer_ms=transfers,
        whole=whole,
    )


def _timed_transfers(durations: Floats, receive_ends_later_ms: Floats) -> Floats:
    """A send that fits in the buffers returns at once, so only timestamps show its transfer.

    The hosts' clocks may differ, so the quickest transfers are taken as the zero.
    """
    sending, receiving = durations
    since_send_began = sending + receive_ends_later_ms
    quick, usual = np.nanquantile(since_send_began, [0.1, 0.5])
    # A receive that shares its kernel may seem to end before its send begins.
    since_send_began -= max(quick, min(0, usual))
    return np.asarray(np.minimum(receiving, since_send_began), np.float32)
