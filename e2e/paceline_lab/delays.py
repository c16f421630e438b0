"""The delays in force between numbered hosts, kept in a file that whatever holds packets reads."""

import json
import time
from pathlib import Path

Pair = tuple[int, int]

_FRESH_FOR_S = 0.02


class DelayTable:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._cached: dict[Pair, float] = {}
        self._stale_at = 0.0

    def read(self) -> dict[Pair, float]:
        """Milliseconds from the first host of each pair to the second."""
        try:
            return {(source, to): ms for source, to, ms in json.loads(self._file.read_text())}
        except FileNotFoundError:
            return {}

    def write(self, delays: dict[Pair, float]) -> None:
        draft = self._file.with_suffix(".draft")
        draft.write_text(json.dumps([(*pair, ms) for pair, ms in delays.items()]))
        draft.replace(self._file)

    def seconds(self, pair: Pair) -> float:
        """Cheap enough to ask for every packet."""
        if (now := time.monotonic()) >= self._stale_at:
            self._cached, self._stale_at = self.read(), now + _FRESH_FOR_S
        return self._cached.get(pair, 0.0) / 1000


def both_ways(a: int, b: int, ms: float) -> dict[Pair, float]:
    return {(a, b): ms, (b, a): ms}
