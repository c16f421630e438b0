"""Four real ranks that hold a schedule for each arm, and take a step of any when told to."""

import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import Schedule1F1B, ScheduleInterleavedZeroBubble

from paceline.pipeline import Problem
from paceline.wire.channels import MAX_ACTIVATIONS_ENV
from paceline_lab.detours import detoured_store
from paceline_lab.paths import EXAMPLE
from paceline_torch import _hooks
from paceline_torch._plugins.pipeline import adoption

sys.path.append(str(EXAMPLE))
from pacing import PacedStage

_WIDTH, _ROWS = 64, 4
_STEP_TIMEOUT_S = 120


@dataclass(frozen=True)
class Setup:
    environment: Mapping[str, str]
    """With none, the schedule runs without Paceline."""
    zero_bubble: bool = False


class Measured(NamedTuple):
    ms: float
    """From the common start until the last rank has finished."""
    activations: int
    """The most microbatches whose activations were alive at once on any stage."""


class LiveJob:
    """Each arm is a job with ranks of its own. Only one arm runs a step at a time."""

    def __init__(self, pipes: Mapping[str, list[Connection]]) -> None:
        self._pipes = pipes

    def step(self, arm: str) -> Measured:
        began, pipes = time.perf_counter(), self._pipes[arm]
        for pipe in pipes:
            pipe.send("step")
        if not all(pipe.poll(_STEP_TIMEOUT_S) for pipe in pipes):
            raise TimeoutError(f"a step of {arm} has not ended")
        ends, activations = zip(*(pipe.recv() for pipe in pipes), strict=True)
        return Measured((max(ends) - began) * 1000, max(activations))


@contextmanager
def live_job(shape: Problem, arms: Mapping[str, Setup], delays: Path) -> Iterator[LiveJob]:
    context, ranks = multiprocessing.get_context("fork"), []
    pipes: dict[str, list[Connection]] = {arm: [] for arm in arms}
    for (arm, setup), rank in product(arms.items(), range(shape.stages)):
        ours, theirs = context.Pipe()
        ranks.append(context.Process(target=_serve, args=(rank, shape, arm, setup, delays, theirs)))
        ranks[-1].start()
        theirs.close()
        pipes[arm].append(ours)
    try:
        yield LiveJob(pipes)
    finally:
        for process in ranks:
            process.kill()
            process.join()


def _serve(
    rank: int, shape: Problem, arm: str, setup: Setup, delays: Path, pipe: Connection
) -> None:
    torch.set_num_threads(1)
    store = detoured_store(delays, rank, shape.stages, arm)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=shape.stages)
    if setup.environment:  # as instrumenting does
        os.environ.update(setup.environment)
        _hooks.install()
        adoption.install()
    trainer = _Trainer(rank, shape, setup)
    while pipe.recv():
        activations = trainer.step()
        pipe.send((time.perf_counter(), activations))


class _Trainer:
    def __init__(self, rank: int, shape: Problem, setup: Setup) -> None:
        layers = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, _WIDTH))
        self._stage = stage = PacedStage(layers, rank, shape.stages, torch.device("cpu"))
        self._optimizer = torch.optim.SGD(layers.parameters(), lr=0.01)
        self._batch = torch.randn(_ROWS * shape.microbatches, _WIDTH)
        self._peak = 0
        layers.register_forward_hook(self._count_activations)

        arguments = shape.microbatches, nn.MSELoss()
        self._schedule = (
            ScheduleInterleavedZeroBubble([stage], *arguments)
            if setup.zero_bubble
            else Schedule1F1B(stage, *arguments)
        )
        os.environ[MAX_ACTIVATIONS_ENV] = str(shape.max_activations[rank])

    def step(self) -> int:
        self._peak = 0
        self._optimizer.zero_grad()
        inputs = [self._batch] * self._stage.is_first
        self._schedule.step(*inputs, target=self._batch, return_outputs=False)
        self._optimizer.step()
        return self._peak

    def _count_activations(self, *_: object) -> None:
        """From torch's own books: this microbatch, those awaiting a B, and those awaiting a W."""
        held = 1 + len(self._stage.fwd_cache) + len(self._stage.backward_state)
        self._peak = max(self._peak, held)
