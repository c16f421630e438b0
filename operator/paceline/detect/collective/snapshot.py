"""What little can be told from Prometheus text, which has no history and no step time."""

from collections import defaultdict
from statistics import median_high

from paceline.api.diagnosis import FindingKind
from paceline.detect.collective.faults import Fault, size_text
from paceline.telemetry.nccl.operations import LogFormat, Operations, Process

_PAYLOAD_BYTES = 8192
# Of the longest time that any process spent in operations. One sample must be far more lopsided.
_LOPSIDED = {LogFormat.MEAN: 0.25, LogFormat.LAST: 2 / 3}


def snapshot_faults(operations: Operations) -> list[Fault]:
    """Processes that spend far less time in operations than a peer that waits for them."""
    series: defaultdict[tuple[str, str, int, int], dict[Process, float]] = defaultdict(dict)
    totals: defaultdict[Process, float] = defaultdict(float)
    for stream, rows in operations.items():
        for sequence, size, us in zip(
            rows.sequence, rows.size_bytes, rows.duration_us, strict=True
        ):
            if size >= _PAYLOAD_BYTES:
                key = stream.communicator, stream.operation, int(size), int(sequence)
                series[key][stream.process] = us / 1000
                totals[stream.process] += us / 1000
    if not totals:
        return []

    source = next(iter(operations)).source
    least_ms = _LOPSIDED[source] * max(totals.values())
    faults = {}
    for (_, operation, size, _), times in series.items():
        waiter, peers_total = (
            max(times, key=times.__getitem__),
            median_high(totals[p] for p in times),
        )
        for process, ms in times.items():
            if min(peers_total - totals[process], times[waiter] - ms) >= least_ms > 0:
                basis = "one sample" if source is LogFormat.LAST else "means over one interval"
                faults[process] = Fault(
                    kind=FindingKind.COMPUTE,
                    processes=(process,),
                    likely=True,
                    cost_ms=peers_total - totals[process],
                    evidence=(
                        f"{operation} of {size_text(size)} takes it {ms:.1f} ms and {waiter.host} "
                        f"{times[waiter]:.1f} ms; all its operations take {totals[process]:.0f} ms "
                        f"against its peers' {peers_total:.0f} ms; this rests on {basis}"
                    ),
                )
    return list(faults.values())
