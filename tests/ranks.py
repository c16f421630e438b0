"""Runs a function as several ranks on gloo, and holds a pipeline to a single process's results."""

import copy
import multiprocessing
import os
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage

from paceline.telemetry.codec import decode_record
from paceline.telemetry.steps import join
from paceline.wire import channels
from paceline.wire.directive import Directive
from paceline_torch import AdaptiveSchedule

WIDTH = 8
MICROBATCHES = 6
_DEADLOCK_S = 90


class Gang:
    """Ranks are forked, which spares each the import of torch. So a test may pass a closure."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = {
            channels.JOB_UID_ENV: "job-uid",
            channels.ATTEMPT_ENV: "1",
            channels.TELEMETRY_DIR_ENV: str(folder),
            channels.DIRECTIVE_FILE_ENV: str(folder / "directive"),
        }

    def run(self, work, ranks=3):
        """Each rank's result."""
        context, processes, results = multiprocessing.get_context("fork"), {}, {}
        for rank in range(ranks):
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=self._as_rank, args=(work, rank, ranks, sender))
            process.start()
            sender.close()
            processes[receiver] = process
        try:
            while waiting := processes.keys() - results.keys():
                ready = wait(waiting, _DEADLOCK_S)
                assert ready, "the ranks are deadlocked"
                for receiver in ready:
                    results[receiver], failure = receiver.recv()
                    assert not failure, failure
        finally:
            for process in processes.values():
                process.kill()
                process.join()
        return [results[receiver] for receiver in processes]

    def records(self):
        """By rank, then by step."""
        files = sorted(self.folder.glob("*.steps.jsonl"))
        return [list(map(decode_record, file.read_bytes().splitlines())) for file in files]

    def steps(self):
        """Joining fails unless all ranks agree on the directive in force at each step."""
        return [join(records) for records in zip(*self.records(), strict=True)]

    def _as_rank(self, work, rank, ranks, sender):
        try:
            os.environ.update(self.environment, GLOO_SOCKET_IFNAME="lo")
            torch.set_num_threads(1)
            store = dist.FileStore(str(self.folder / "store"), ranks)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
            result = work(rank)
            dist.barrier()
            sender.send((result, None))
        except BaseException:
            sender.send((None, f"rank {rank}: {traceback.format_exc()}"))


def directive(generation, order, **changes):
    fields = {"job_uid": "job-uid", "attempt": 1, "generation": generation, "pipeline_order": order}
    return Directive(**fields | changes).encode()


def publish(text):
    if dist.get_rank() == 0:
        file = Path(os.environ[channels.DIRECTIVE_FILE_ENV])
        file.with_suffix(".draft").write_text(text)
        file.with_suffix(".draft").replace(file)


def plain_layers(_stage):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


class CheckedTraining:
    """One rank of a pipeline. It trains the whole model alone too, and compares every step."""

    def __init__(self, layers=plain_layers, group=None, stage_class=PipelineStage, **options):
        index, stages = dist.get_rank(group), dist.get_world_size(group)
        torch.manual_seed(0)
        self.whole = nn.Sequential(*map(layers, range(stages))).double()
        self.reference, self.part = self.whole[index], copy.deepcopy(self.whole[index])
        self.stage = stage_class(self.part, index, stages, torch.device("cpu"), group=group)
        self.schedule = AdaptiveSchedule(self.stage, MICROBATCHES, nn.MSELoss(), **options)
        parameters = [*self.whole.parameters(), *self.part.parameters()]
        self._optimizer = torch.optim.SGD(parameters, lr=0.1)

    def run(self, steps, rows=2):
        for _ in range(steps):
            self._optimizer.zero_grad()
            self._checked(self.schedule.step, rows).backward()
            torch.testing.assert_close(
                {name: p.grad for name, p in self.part.named_parameters()},
                {name: p.grad for name, p in self.reference.named_parameters()},
                rtol=0,
                atol=1e-12,
            )
            self._optimizer.step()

    def evaluate(self, rows=2):
        with torch.no_grad():
            self._checked(self.schedule.eval, rows)

    def _checked(self, step, rows):
        """Returns the single process's loss."""
        inputs, targets = torch.randn(2, rows * MICROBATCHES, WIDTH, dtype=torch.float64)
        expected = self.whole(inputs)
        by_microbatch = ((expected - targets) ** 2).view(MICROBATCHES, -1).mean(1)
        if self.stage.is_last:
            losses = []
            outputs = step(target=targets, losses=losses)
            actual = outputs, torch.stack(losses)
            torch.testing.assert_close(actual, (expected, by_microbatch), rtol=0, atol=1e-12)
        else:
            step(*[inputs] * self.stage.is_first)
        return by_microbatch.mean()
