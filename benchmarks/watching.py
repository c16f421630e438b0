"""What being watched costs a rank that makes 1,000 operations in a step of one second."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean, median

from paceline.wire.sampling import STEPS_AFTER_A_MOVE, STRIDE
from results import publish

OPERATIONS, STEP_MS, ROUNDS = 1000, 1000, 3
_PACE_S = 0.3
"""What a step costs does not depend on its length, so these are shorter."""
_WARM_UP, _STEADY = 4, 5 * STRIDE


def train() -> None:
    """It knows nothing of Paceline. Its peer is torch's fake one, which answers at once."""
    import torch
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    weight = torch.ones(8, requires_grad=True)
    optimizer, data, busy_ms = torch.optim.SGD([weight]), torch.ones(8), []
    for _ in range(STEPS_AFTER_A_MOVE + _WARM_UP + _STEADY):
        began = time.perf_counter()
        for _ in range(OPERATIONS):
            dist.all_reduce(data)
        paused = time.perf_counter()
        time.sleep(max(0, began + _PACE_S - paused))
        resumed = time.perf_counter()
        optimizer.step()
        busy_ms.append(1000 * (paused - began + time.perf_counter() - resumed))
    print(json.dumps(busy_ms))


def busy_ms(watched: bool) -> tuple[float, float]:
    """In a step while every step is timed, and once the pace is steady."""
    prefix = [str(Path(sys.executable).with_name("paceline")), "run", "--"] * watched
    done = subprocess.run(
        [*prefix, sys.executable, __file__, "train"],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    if "Paceline is off" in done.stderr:
        raise SystemExit(done.stderr)
    steps = json.loads(done.stdout)
    strides = (steps[first : first + STRIDE] for first in range(-_STEADY, -STRIDE, STRIDE))
    return median(steps[_WARM_UP:STEPS_AFTER_A_MOVE]), median(map(mean, strides))


def main() -> None:
    rounds = [(*busy_ms(watched=False), *busy_ms(watched=True)) for _ in range(ROUNDS)]
    _, plain_ms, timed_ms, steady_ms = map(median, zip(*rounds, strict=True))
    figures = {
        "plain_ms": plain_ms,
        "watched_ms": steady_ms,
        "overhead": (steady_ms - plain_ms) / STEP_MS,
        "overhead_while_the_pace_moves": (timed_ms - plain_ms) / STEP_MS,
    }
    rows = [("Figure", "Value"), *((name, f"{value:.4f}") for name, value in figures.items())]
    publish("watching", figures, f"{OPERATIONS:,} operations in a step of {STEP_MS:,} ms", rows)


if __name__ == "__main__":
    train() if sys.argv[1:] == ["train"] else main()
