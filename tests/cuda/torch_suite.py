"""Runs the distributed tests that ship in torch's wheel, and writes how each one ended as JSON.

    python torch_suite.py {gloo,nccl} OUTCOMES.json [--permuted] [PART OF A NAME...]

Each test gets freshly forked ranks. They first train for a few steps, so that Paceline is fully on
if this program runs under `paceline run`. For nccl it needs a GPU for each of the three ranks.
With --permuted, the world's ring is then put in another order, and so is each new group's.
"""

import argparse
import collections
import faulthandler
import json
import multiprocessing
import os
import sys
import tempfile
import time
import unittest
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch._dynamo  # once, and not in every rank
import torch.distributed as dist

RANKS = 3
TIME_LIMIT_S = 120
SEED = 1234
"""What torch's own harness gives every rank."""
SKIPPED = 75
"""A rank's exit status, in place of torch's many for a skipped test."""
TOO_SLOW = {"test_ddp_uneven_inputs"}
"""Its convolutions of 1000 by 1000 pixels need a real GPU."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["gloo", "nccl"])
    parser.add_argument("outcomes", type=Path)
    parser.add_argument("--permuted", action="store_true")
    parser.add_argument("parts", nargs="*", default=[""])
    arguments = parser.parse_intermixed_args()

    suite = Suite(arguments.backend, arguments.permuted)
    outcomes = {}
    for name in suite.names():
        if any(part in name for part in arguments.parts):
            outcomes[name] = suite.run(name)
            arguments.outcomes.write_text(json.dumps(outcomes, indent=1))
    print(dict(collections.Counter(outcome["end"] for outcome in outcomes.values())))


class Suite:
    def __init__(self, backend, permuted):
        os.environ.update(
            BACKEND=backend,
            WORLD_SIZE=str(RANKS),
            MASTER_ADDR="127.0.0.1",
            GLOO_SOCKET_IFNAME="lo",
            NCCL_SOCKET_IFNAME="lo",
            PYTORCH_NVML_BASED_CUDA_CHECK="1",  # or the import would start CUDA, before the forks
        )
        torch.set_num_threads(1)

        # The tests read those variables as they are imported.
        from torch.testing._internal.common_distributed import TEST_SKIPS
        from torch.testing._internal.distributed import distributed_test

        self._backend, self._permuted = backend, permuted
        self._module = distributed_test
        self._tests = distributed_test.DistributedTest._DistTestBase
        self._skip_statuses = {skip.exit_code for skip in TEST_SKIPS.values()}

    def names(self):
        """Of the tests that are meant for this backend."""
        for name, test in sorted(vars(self._tests).items()):
            is_skipped = name in TOO_SLOW or getattr(test, "__unittest_skip__", False)
            if name.startswith("test_") and not is_skipped:
                yield name

    def run(self, name):
        context = multiprocessing.get_context("fork")
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            for needed in "barrier", "test_dir", "init_dir":
                (folder / needed).mkdir()
            ranks = [
                context.Process(target=self._as_rank, args=(name, rank, folder))
                for rank in range(RANKS)
            ]
            began = time.monotonic()
            end = _run_to_the_end(ranks)
            logs = [log.read_text(errors="replace") for log in sorted(folder.glob("*.log"))]
            watched_ranks = len(list(folder.glob("*.watched")))
        return {
            "end": end,
            "seconds": round(time.monotonic() - began, 1),
            "watched": watched_ranks == RANKS and "Paceline is off" not in "".join(logs),
            "output": "" if end in ("passed", "skipped") else "".join(log[-3000:] for log in logs),
        }

    def _as_rank(self, name, rank, folder):
        log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
        os.dup2(log, sys.stdout.fileno())
        os.dup2(log, sys.stderr.fileno())
        faulthandler.dump_traceback_later(0.9 * TIME_LIMIT_S)  # to show where a hung test stands
        os.environ.update(RANK=str(rank), TEMP_DIR=str(folder))

        class Case(self._module.TestDistBackend, self._tests):
            pass

        case = Case(name)
        case.rank = rank
        case.file_name = str(folder / "store")
        timeout_s = self._module.CUSTOM_PG_TIMEOUT.get(name, self._module.default_pg_timeout)
        timeout = timedelta(seconds=timeout_s)
        dist.init_process_group(self._backend, case.init_method, timeout, RANKS, rank)

        device = torch.device("cuda", rank) if self._backend == "nccl" else torch.device("cpu")
        _train(device)
        if self._permuted:
            case._barrier(timeout=TIME_LIMIT_S)  # rank 0 has then named the run
            _permute_all_rings(device)
        if "paceline_torch" in sys.modules:
            (folder / f"{rank}.watched").touch()
        case._barrier(timeout=TIME_LIMIT_S)

        torch.manual_seed(SEED)
        try:
            getattr(self._tests, name)(case)
        except unittest.SkipTest:
            sys.exit(SKIPPED)
        except SystemExit as stop:
            sys.exit(SKIPPED if stop.code in self._skip_statuses else stop.code)
        case._barrier(timeout=TIME_LIMIT_S)


def _train(device):
    weight = torch.ones(2, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(3):
        weight.sum().backward()
        optimizer.step()


def _permute_all_rings(device):
    """Without a directive, since most tests make no step at which one could take effect."""
    from paceline_torch import _process
    from paceline_torch._measure.groups import group_for
    from paceline_torch._plugins.routes import kernels
    from paceline_torch._plugins.routes.detour import Detour
    from paceline_torch._plugins.routes.plugin import Routes
    from paceline_torch._plugins.routes.reordered import Reordered
    from paceline_torch._plugins.routes.selection import groups_on, has_ended

    runtime, new_group = _process.runtime, dist.new_group
    switchboard = runtime.plugin(Routes).router.switchboard

    def permute(torch_group):
        is_member = torch_group != dist.GroupMember.NON_GROUP_MEMBER
        group = group_for(torch_group) if is_member else None
        if _process.runtime is runtime and group in groups_on(device):
            first, *others = group.members
            route = Reordered(group, [*others, first], device, runtime.run.store(group.name))
            kernels.install()
            route.start()
            kept = {each: way for each, way in switchboard.detours.items() if not has_ended(each)}
            switchboard.use(kept | {group: Detour(route, None)})
        return torch_group

    runtime.run.read_name()
    permute(dist.group.WORLD)
    dist.new_group = lambda *args, **kwargs: permute(new_group(*args, **kwargs))


def _run_to_the_end(ranks):
    """Says how the ranks ended. The first that does not pass decides, and ends the others."""
    for rank in ranks:
        rank.start()
    running = {rank.sentinel: rank for rank in ranks}
    deadline = time.monotonic() + TIME_LIMIT_S
    try:
        while running:
            ended = wait(list(running), deadline - time.monotonic())
            if not ended:
                return "hung"
            for sentinel in ended:
                rank = running.pop(sentinel)
                rank.join()
                if rank.exitcode != 0:
                    return "skipped" if rank.exitcode == SKIPPED else "failed"
        return "passed"
    finally:
        for rank in running.values():
            rank.kill()
            rank.join()


if __name__ == "__main__":
    main()
