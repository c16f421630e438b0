"""Separates logs into the runs that wrote them."""

from collections import defaultdict

from paceline.telemetry.nccl.operations import Operations, Process, Rows, Stream


def split_attempts(operations: Operations) -> list[Operations]:
    """Communicators belong together when one process used them over the same time.

    A restarted container may have the same hostname and pid, but its communicators are new.
    """
    spans: defaultdict[Process, list[tuple[int, int, str]]] = defaultdict(list)
    for stream, rows in operations.items():
        span = int(rows.logged_us[0]), int(rows.logged_us[-1]), stream.communicator
        spans[stream.process].append(span)

    leader: dict[str, str] = {}

    def root(communicator: str) -> str:
        while leader.setdefault(communicator, communicator) != communicator:
            leader[communicator] = communicator = leader[leader[communicator]]
        return communicator

    for used in spans.values():
        busy_until, current = -1, ""
        for first, last, communicator in sorted(used):
            if first <= busy_until:
                leader[root(communicator)] = root(current)
            busy_until, current = max(busy_until, last), communicator

    attempts: defaultdict[tuple[str, str], dict[Stream, Rows]] = defaultdict(dict)
    for stream in sorted(operations):
        attempts[stream.source, root(stream.communicator)][stream] = operations[stream]
    return list(attempts.values())
