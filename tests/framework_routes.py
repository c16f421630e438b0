"""Leads a framework's job through every route and back, and runs the stock job beside it.

Each rank poses as a node of its own.
"""

import importlib
import multiprocessing
import os
import socket
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from paceline.wire.directive import ProbeRequest
from paceline.wire.reconnect import Reconnection
from paceline_lab.frameworks import framework_packages
from paceline_lab.paths import FRAMEWORK_TESTS
from pipelines import instrument
from ranks import STEPS_TO_AGREE, Gang, directive, publish

WIDTH = 16
PROBE_TIME = 7
SO_MAX_PACING_RATE = 47
SLOW_BYTES_A_SECOND, ANY_RATE = 500_000, -1


class Case(NamedTuple):
    packages: str | None = None
    rings: tuple = ((0, 1, 2, 3),)
    """The ranks of each group that is large enough to have another order."""
    pipelines: tuple = ()
    """The ranks of each group that carries a pipeline's transfers."""
    tolerance: float = 1e-6
    """How far a weight may be from the stock job's, once sums are taken in another order."""

    @property
    def ranks(self):
        return sum(map(len, self.rings))


CASES = {
    "ddp": Case(),
    "hooked-ddp": Case(tolerance=1e-4),  # it sums in float16
    "fsdp1": Case(),
    "fsdp2": Case(),
    "hsdp": Case(rings=((0, 1, 2, 3), (4, 5, 6, 7))),
    "zero-1": Case("deepspeed"),
    "zero-2": Case("deepspeed"),
    "zero-3": Case("deepspeed"),
    "megatron": Case("megatron"),
    "megatron-distributed-optimizer": Case("megatron"),
    "compiled-tensor-parallel": Case(),
    "pipeline": Case(
        rings=((0, 2, 4, 6), (1, 3, 5, 7)), pipelines=((0, 1), (2, 3), (4, 5), (6, 7))
    ),
}


def course(case):
    """Each leg's instructions. The legs that must keep every bit come first."""
    return {
        "start": None,
        "probe": {"probe": ProbeRequest(time=PROBE_TIME, links=True)},
        "Reconnect": {"reconnect": Reconnection(number=1, candidates=3, budget_ms=60_000)},
        "after Reconnect": {},
        "ReorderRing": {"avoided_links": tuple(ring[:2] for ring in case.rings)},
        "after ReorderRing": {},
        "Multipath": {"multipath": True},
        "after Multipath": {},
    }


class Leg(NamedTuple):
    """One rank's state at the end of a leg of the course."""

    weights: np.ndarray
    own_collectives: Counter
    """What the last step has made on the job's own connections, by the ranks of the group."""


class Comparison(NamedTuple):
    case: Case
    stock: list
    routed: list
    """For each rank, its legs by name."""
    gang: Gang
    """That of the routed job, with what its ranks have reported."""

    def largest_difference(self, leg):
        pairs = zip(self.stock, self.routed, strict=True)
        return max(np.abs(stock[leg].weights - ours[leg].weights).max() for stock, ours in pairs)


def collectives_begun(groups):
    """On each group's own backend, as torch counts them."""
    begun = Counter()
    for group in groups:
        backend = group._get_backend(torch.device("cpu"))
        members = tuple(dist.get_process_group_ranks(group))
        begun[members] += backend._get_sequence_number_for_group()
    return begun


def open_sockets():
    sockets = []
    for file in list(Path("/proc/self/fd").iterdir()):
        with suppress(FileNotFoundError):
            if str(file.readlink()).startswith("socket:"):
                sockets.append(socket.socket(fileno=os.dup(int(file.name))))
    return sockets


def limit_rate(sockets, bytes_a_second):
    for each in sockets:
        each.setsockopt(socket.SOL_SOCKET, SO_MAX_PACING_RATE, bytes_a_second)


def follow_course(framework, is_stock):
    """Runs on each rank."""
    from parallel_job import FRAMEWORKS, make_batches

    training = FRAMEWORKS[framework](WIDTH)
    batches = make_batches(WIDTH)
    own_groups = [group for group in dist.distributed_c10d._world.pg_map if group.size() > 1]
    own_sockets = open_sockets()
    legs = {}
    for generation, (name, instructions) in enumerate(course(CASES[framework]).items()):
        if instructions is not None and not is_stock:
            # Fresh connections are taken only if they clearly beat the job's own.
            limit_rate(own_sockets, SLOW_BYTES_A_SECOND if name == "Reconnect" else ANY_RATE)
            publish(directive(generation, None, remediation=name, **instructions))
        for _ in range(STEPS_TO_AGREE + 2):
            training.step(next(batches))
        before = collectives_begun(own_groups)
        training.step(next(batches))
        weights = torch.cat([weight.detach().flatten() for weight in training.weights()])
        legs[name] = Leg(weights.numpy(), collectives_begun(own_groups) - before)
    return legs


def run_job(framework, folder, is_stock):
    ranks = CASES[framework].ranks

    def enter(rank):
        os.environ.update(RANK=str(rank), GROUP_RANK=str(rank), WORLD_SIZE=str(ranks))
        os.environ.update(LOCAL_RANK="0", GLOO_SOCKET_IFNAME="lo")
        if not is_stock:
            instrument()

    folder.mkdir()
    gang = Gang(folder)
    gang.enter = enter
    return gang.run(lambda _: follow_course(framework, is_stock), ranks)


def import_framework(framework):
    """Once, and not in each rank."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    sys.path += [str(FRAMEWORK_TESTS), str(FRAMEWORK_TESTS / "on_cpu")]
    importlib.import_module("torch._dynamo")
    if packages := CASES[framework].packages:
        sys.path.append(str(framework_packages(packages)))
        importlib.import_module(f"{packages}_on_cpu")


def compare(framework, folder):
    """The ranks are forked from a process of their own, since a framework's shims change torch."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as launcher:
        launcher.submit(import_framework, framework).result()
        stock = launcher.submit(run_job, framework, folder / "stock", is_stock=True).result()
        routed = launcher.submit(run_job, framework, folder / "routed", is_stock=False).result()
    return Comparison(CASES[framework], stock, routed, Gang(folder / "routed"))
