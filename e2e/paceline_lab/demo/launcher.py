"""Runs an unchanged training script as one rank, with its connections led through relays."""

import functools
import os
import runpy
import sys
from pathlib import Path

import torch.distributed as dist

from paceline_lab.detours import detoured_store


def main() -> None:
    delays, script = map(Path, sys.argv[1:3])
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = detoured_store(delays, rank, world_size)
    dist.init_process_group = functools.partial(
        dist.init_process_group, store=store, rank=rank, world_size=world_size
    )
    sys.argv, sys.path[:0] = sys.argv[2:], [str(script.parent)]
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
