"""Runs one remedy in a real job of forked ranks, on gloo, around a real TCPStore."""

import logging
import multiprocessing
import os
import socket
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import TCPStore
from torch.distributed.pipelining import PipelineStage
from torch.nn.parallel import DistributedDataParallel

from paceline.wire import channels
from paceline.wire.directive import Directive, Endpoint, ProbeRequest, Reduction
from paceline.wire.reconnect import Reconnection
from paceline.wire.tickets import Ticket
from paceline_agent.aggregator.server import Aggregator
from paceline_agent.aggregator.sums import Pool
from paceline_torch import AdaptiveSchedule, _process, balanced, observe
from paceline_torch._agreement.directives import Agreement
from paceline_torch._agreement.run import Run
from size_meter import MeteredStore, Request

PROBE, REORDER, RECONNECT, MULTIPATH = "probe", "ReorderRing", "Reconnect", "Multipath"
REDUCE, REBALANCE, REPLAN = "InNetworkReduction", "RebalanceBatch", "ReplanPipeline"
CHECKPOINT = "checkpoint"
REMEDIES = PROBE, REORDER, RECONNECT, MULTIPATH, REDUCE, REBALANCE, REPLAN, CHECKPOINT

RANKS_A_NODE = 2
SLOW_RANKS = ((1, 2.0),)
AVOIDED_LINKS = ((0, RANKS_A_NODE),)

_STAGES, _MICROBATCHES, _WIDTH = 4, 4, 8
_STEP_S = 0.1
_JOB_UID, _KEY = "size", b"the benchmark's own key"
_DEADLINE_S = 300
_FORK = multiprocessing.get_context("fork")


class RankResult(NamedTuple):
    sockets: int
    """The most that it has had open, beyond those of the job."""
    log: list[Request]
    came_at: float
    """When it came to the step at which the ranks switched."""
    left_at: float


class JobResult(NamedTuple):
    ranks: list[RankResult]
    keys_left: int

    @property
    def stall_s(self) -> float:
        """From when the last rank comes to the step, until the last one goes on."""
        return max(rank.left_at for rank in self.ranks) - max(rank.came_at for rank in self.ranks)


def run_job(remedy: str, ranks: int) -> JobResult:
    with (
        tempfile.TemporaryDirectory() as name,
        served_store(_count_keys) as (port, count_keys),
        _children() as start,
    ):
        folder = Path(name)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            aggregator = Endpoint(*listener.getsockname())
            if remedy == REDUCE:
                start(_serve_aggregator, listener, folder)
        text = _directive(remedy, ranks, aggregator).encode()
        pipes = [start(_rank, remedy, rank, ranks, port, folder, text) for rank in range(ranks)]
        return JobResult(_results(pipes), count_keys())


@contextmanager
def served_store(question: Callable[[Any], Any]) -> Iterator[tuple[int, Callable[[], Any]]]:
    """A TCPStore in a process of its own, as under torchrun.

    Gives its port, and a function that has that process answer the question about its store.
    """

    def serve(pipe: Connection) -> None:
        store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        pipe.send(store.port)
        while pipe.recv():
            pipe.send(question(store))

    def ask() -> Any:
        pipe.send("the question")
        return pipe.recv()

    with _children() as start:
        pipe = start(serve)
        yield pipe.recv(), ask


def _directive(remedy: str, ranks: int, aggregator: Endpoint) -> Directive:
    ticket = Ticket(_JOB_UID, 1, ranks // RANKS_A_NODE, int(time.time()) + 3600).signed(_KEY)
    reduction = Reduction(
        mode="aggregator", aggregators=(aggregator,), ticket=ticket, trial_every=0, stall_ms=60_000
    )
    instructions: dict[str, dict[str, Any]] = {
        PROBE: {"probe": ProbeRequest(time=1, links=True)},
        REORDER: {"avoided_links": AVOIDED_LINKS},
        RECONNECT: {"reconnect": Reconnection(number=1, candidates=1, budget_ms=60_000)},
        MULTIPATH: {"multipath": True},
        REDUCE: {"reduction": reduction},
        REBALANCE: {"slow_ranks": SLOW_RANKS},
        REPLAN: {"pipeline_order": ("FBW" * _MICROBATCHES,) * _STAGES, "delegated_links": (0,)},
        CHECKPOINT: {},
    }
    return Directive(job_uid=_JOB_UID, attempt=1, generation=1, **instructions[remedy])


# Processes.


@contextmanager
def _children() -> Iterator[Callable[..., Connection]]:
    """Gives a function that forks. The child gets its end of a pipe, and then the arguments."""
    started = []

    def start(function: Callable[..., None], *arguments: object) -> Connection:
        ours, theirs = _FORK.Pipe()
        started.append(_FORK.Process(target=function, args=(theirs, *arguments)))
        started[-1].start()
        theirs.close()
        return ours

    try:
        yield start
    finally:
        for process in started:
            process.kill()
        for process in started:
            process.join()


def _results(pipes: list[Connection]) -> list[RankResult]:
    results: dict[object, RankResult] = {}
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        if not (ready := wait(waiting, _DEADLINE_S)):
            raise TimeoutError("the ranks have not finished")
        for pipe in filter(ready.__contains__, waiting):
            results[pipe] = pipe.recv()
            if isinstance(results[pipe], str):
                raise RuntimeError(results[pipe])
    return [results[pipe] for pipe in pipes]


def _count_keys(store: Any) -> int:
    return sum(map(_is_of_a_directive, store.list_keys()))


def _is_of_a_directive(key: str) -> bool:
    """Paceline's other keys are for watching. They name the run, and number its steps."""
    return "/remedies/" in key or "/checkpoint/" in key


def _serve_aggregator(pipe: Connection, listener: socket.socket, folder: Path) -> None:
    (folder / "key").write_bytes(_KEY)
    Aggregator(listener, folder / "key", Pool(1, 4), 60).serve(threading.Event())


# One rank.


def _rank(
    pipe: Connection, remedy: str, rank: int, ranks: int, port: int, folder: Path, text: str
) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", GROUP_RANK=str(rank // RANKS_A_NODE))
    os.environ[channels.TELEMETRY_DIR_ENV] = str(folder)
    os.environ[channels.DIRECTIVE_FILE_ENV] = str(folder / "directive")
    logging.getLogger("paceline").addHandler(logging.NullHandler())
    torch.set_num_threads(1)
    # gloo's thread spins while another holds a lock, so on a shared core it must not preempt that.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        store = TCPStore("127.0.0.1", port)
        timeout = timedelta(seconds=_DEADLINE_S)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
        meter = MeteredStore(store)
        file = folder / (channels.CHECKPOINT_FILE if remedy == CHECKPOINT else "directive")
        with patch.object(Run, "_jobs_store", lambda _: meter):
            pipe.send(_follow(remedy, file, text, meter))
    except BaseException:
        pipe.send(f"{remedy}, rank {rank}: {traceback.format_exc()}")
    time.sleep(_DEADLINE_S)  # the others may still need its connections


def _follow(remedy: str, file: Path, text: str, meter: MeteredStore) -> RankResult:
    step = _pipeline_step() if remedy == REPLAN else _data_parallel_step(remedy)
    for _ in range(3):
        step()
    runtime = _process.runtime
    assert runtime, "the job is watched"
    agreement = runtime.checkpointer.agreement if remedy == CHECKPOINT else runtime._agreement
    watch = _Watch(agreement)
    meter.log.clear()

    dist.barrier()
    if dist.get_rank() == 0:
        file.with_suffix(".draft").write_text(text)
        file.with_suffix(".draft").replace(file)
    while not agreement.state.generation:
        if refusal := agreement.state.refusal:
            raise RuntimeError(refusal.reason)
        step()
    step()
    watch.count_sockets()

    while not (agreement._number and agreement._sweeper.is_done):
        time.sleep(_STEP_S)
    log = [request for request in meter.log if _is_of_a_directive(request.key)]
    return RankResult(watch.most_sockets, log, watch.came_at, watch.left_at)


class _Watch:
    """Times the agreement's part of a step, and counts sockets while it lasts."""

    def __init__(self, agreement: Agreement) -> None:
        self._jobs_sockets = _open_sockets()
        self.most_sockets = 0
        self.came_at = self.left_at = 0.0
        vote, begin_step = agreement._vote_to_switch, agreement.begin_step
        has_left = threading.Event()

        def count_until_it_leaves() -> None:
            while not has_left.wait(0.05):
                self.count_sockets()

        def timed_vote(*arguments: Any) -> str:
            self.came_at = time.monotonic()
            has_left.clear()
            threading.Thread(target=count_until_it_leaves).start()
            return vote(*arguments)

        def timed_step(*arguments: Any) -> None:
            begin_step(*arguments)
            if self.came_at > self.left_at:
                self.left_at = time.monotonic()
                has_left.set()

        vars(agreement).update(_vote_to_switch=timed_vote, begin_step=timed_step)

    def count_sockets(self) -> None:
        self.most_sockets = max(self.most_sockets, _open_sockets() - self._jobs_sockets)


def _open_sockets() -> int:
    count = 0
    for entry in os.scandir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # it has just been closed
            if os.readlink(entry.path).startswith("socket:"):  # noqa: PTH115
                count += 1
    return count


def _data_parallel_step(remedy: str) -> Callable[[], None]:
    model = DistributedDataParallel(nn.Linear(_WIDTH, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    observe(optimizer, checkpoint=(lambda: None) if remedy == CHECKPOINT else None)
    loaded = torch.ones(_MICROBATCHES, 8, _WIDTH).unbind()

    def step() -> None:
        time.sleep(_STEP_S)
        for batch, weight in balanced(loaded, model) if remedy == REBALANCE else [(loaded[0], 1)]:
            (model(batch).mean() * weight).backward()
        optimizer.step()

    return step


def _pipeline_step() -> Callable[[], None]:
    """The job is many pipelines of a few stages, as large ones are."""
    group, _ = dist.new_subgroups(_STAGES)
    layer = nn.Linear(_WIDTH, _WIDTH)
    stage = PipelineStage(layer, dist.get_rank(group), _STAGES, torch.device("cpu"), group=group)
    schedule = AdaptiveSchedule(stage, _MICROBATCHES, nn.MSELoss(), max_activations=_MICROBATCHES)
    values = torch.ones(_MICROBATCHES, _WIDTH)

    def step() -> None:
        time.sleep(_STEP_S)
        dist.barrier()  # in place of the pipelines' sum of gradients
        if stage.is_first:
            schedule.step(values)
        else:
            schedule.step(target=values if stage.is_last else None)

    return step
