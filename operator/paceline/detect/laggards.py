"""Finds the ranks that a stalled job waits for, from what each has begun in each process group."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from paceline.wire.records import Progress


@dataclass(frozen=True)
class Lag:
    ranks: tuple[int, ...]
    awaited: Progress
    """Of a peer that waits for the first of them."""
    begun: int

    @property
    def evidence(self) -> str:
        group, link, number, operation, _ = self.awaited
        if link:
            return (
                f"its peer waits in {operation} {number} from {link} in process group {group}, "
                f"where it has begun {self.begun}"
            )
        return (
            f"its peers wait in collective {number}{f' ({operation})' * bool(operation)} of "
            f"process group {group}, where it has begun {self.begun}"
        )


def find_lag(
    progress: Mapping[int, Sequence[Progress]], running: Collection[int] | None = None
) -> Lag | None:
    """By rank. `running` are those outside any collective, where that is known.

    A rank that waits for another is behind too, in its other groups. So the source is behind
    somewhere, and waits nowhere.
    """
    counts = defaultdict[tuple[str, str], dict[int, Progress]](dict)
    for rank, own in progress.items():
        for each in own:
            counts[each.group, each.link][rank] = each
    behind, ahead = dict[int, tuple[Progress, int]](), set[int]()
    # Collectives last, since they say more than a transfer does.
    for _, by_rank in sorted(counts.items(), key=lambda count: not count[0][1]):
        first = max(by_rank.values(), key=lambda each: each.begun)
        least = min(each.begun for each in by_rank.values())
        ahead.update(rank for rank, each in by_rank.items() if each.begun > least)
        behind |= {
            r: (first, each.begun) for r, each in by_rank.items() if each.begun < first.begun
        }
    sources = sorted(behind.keys() - ahead if running is None else behind.keys() & set(running))
    return Lag(tuple(sources), *behind[sources[0]]) if sources else None
