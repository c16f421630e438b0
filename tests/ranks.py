"""Runs a function as several ranks on gloo, and holds a pipeline to a single process's results."""

import copy
import logging
import multiprocessing
import os
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage
from torch.nn.parallel import DistributedDataParallel

from paceline.telemetry.steps import join
from paceline.wire import channels
from paceline.wire.directive import Directive
from paceline_torch import AdaptiveSchedule
from paceline_torch._agreement.directives import Agreement

WIDTH = 8
MICROBATCHES = 6
STEPS_TO_AGREE = 3
_DEADLOCK_S = 90


class Gang:
    """Ranks are forked, which spares each the import of torch. So a test may pass a closure."""

    def __init__(self, folder):
        self.folder = folder
        self.enter = lambda rank: os.environ.update(GLOO_SOCKET_IFNAME="lo")
        """Each rank calls it before it joins the others."""
        self.backend, self.timeout_s, self.meet_at_the_end = "gloo", 600, True
        self.device_id = None
        self.prompt = True
        """Whether ranks pause for a new directive, so that it takes STEPS_TO_AGREE at most."""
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
        from paceline.telemetry.codec import decode_record  # the GPU tests do without msgspec

        files = sorted(self.folder.glob("*.steps.jsonl"))
        return [list(map(decode_record, file.read_bytes().splitlines())) for file in files]

    def heartbeats(self, rank):
        from paceline.telemetry.codec import decode_heartbeat
        from paceline.wire.channels import PULSES_SUFFIX

        file = self.folder / f"rank-{rank}{PULSES_SUFFIX}"
        return list(map(decode_heartbeat, file.read_bytes().splitlines())) if file.exists() else []

    def log(self, rank):
        return (self.folder / f"{rank}.txt").read_text()

    def steps(self):
        """Joining fails unless all ranks agree on the directive in force at each step."""
        ends_evenly = self.backend != "nccl"  # a step is written once the device has ended it
        return [join(records) for records in zip(*self.records(), strict=ends_evenly)]

    def _as_rank(self, work, rank, ranks, sender):
        try:
            os.environ.update(self.environment)
            logging.getLogger("paceline").addHandler(
                logging.FileHandler(self.folder / f"{rank}.txt")
            )
            self.enter(rank)
            torch.set_num_threads(1)
            if self.prompt:
                _pause_for_directives()
            store = dist.FileStore(str(self.folder / "store"), ranks)
            timeout = timedelta(seconds=self.timeout_s)
            dist.init_process_group(
                self.backend,
                store=store,
                rank=rank,
                world_size=ranks,
                timeout=timeout,
                device_id=self.device_id,
            )
            result = work(rank)
            if self.meet_at_the_end:
                dist.barrier()
            sender.send((result, None))
        except BaseException:
            sender.send((None, f"rank {rank}: {traceback.format_exc()}"))
        os._exit(0)  # the ranks are about to be killed, and must all end alike


def _pause_for_directives():
    """Ranks agree in the background, and a test's steps are far quicker than any job's."""
    from paceline_lab.host import wait_until  # the lab's pods use this file, and lack the lab

    begin_step, settle = Agreement.begin_step, Agreement._settle

    def is_ready(self):
        due, file = self._switch, self._file
        text = file.read_text().strip() if file and file.exists() else ""
        settled = text.startswith(getattr(self, "settled", "\0"))
        is_due = due and due.step >= self._next_step
        return not text or settled or not self._thread.is_alive() or is_due

    def pausing(self, step, positions):
        wait_until("the directive is prepared", lambda: is_ready(self), period_s=0.002)
        begin_step(self, step, positions)

    def noting(self, text):
        settle(self, text)
        self.settled = text

    Agreement.begin_step, Agreement._settle = pausing, noting


def one_at_a_time(stages=3):
    return ("FBW" * MICROBATCHES,) * stages


def all_forwards_first(stages=3):
    return ("F" * MICROBATCHES + "B" * MICROBATCHES + "W" * MICROBATCHES,) * stages


def directive(generation, order, **changes):
    fields = {"job_uid": "job-uid", "attempt": 1, "generation": generation, "pipeline_order": order}
    return Directive(**fields | changes).encode()


def publish(text, name=None):
    """It waits for all to end their step, as the operator does, or one would have no cap yet."""
    dist.barrier()
    if dist.get_rank() == 0:
        file = Path(os.environ[channels.DIRECTIVE_FILE_ENV])
        file = file.with_name(name or file.name)
        file.with_suffix(".draft").write_text(text)
        file.with_suffix(".draft").replace(file)
    dist.barrier()  # or a rank could begin its step before the directive is there


def anyone(own):
    dist.all_reduce(flag := torch.tensor([int(bool(own))]))
    return bool(flag)


def plain_layers(_stage):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


class Chain(nn.Sequential):
    """Passes on several outputs as several inputs, as a pipeline does."""

    def forward(self, values):
        for layers in self:
            values = layers(*values) if isinstance(values, tuple) else layers(values)
        return values


class CheckedTraining:
    """One rank of a pipeline. It trains the whole model alone too, and compares every step.

    With `replicas`, the ranks form that many pipelines, and `ddp` holds DDP's options.
    """

    def __init__(
        self,
        layers=plain_layers,
        stage_class=PipelineStage,
        replicas=1,
        ddp=None,
        device="cpu",
        **options,
    ):
        stages, group = dist.get_world_size() // replicas, None
        (self._replica, index), self._replicas = divmod(dist.get_rank(), stages), replicas
        torch.manual_seed(0)
        self.whole = Chain(*map(layers, range(stages))).double().to(device)
        self.reference, self.part = self.whole[index], copy.deepcopy(self.whole[index])
        self.module = self.part
        if replicas > 1:
            mesh = init_device_mesh(device, (replicas, stages))
            self.peers, group = mesh.get_all_groups()
            if ddp is not None:
                self.module = DistributedDataParallel(self.part, process_group=self.peers, **ddp)
        self.stage = stage_class(self.module, index, stages, torch.device(device), group=group)
        self.schedule = AdaptiveSchedule(self.stage, MICROBATCHES, nn.MSELoss(), **options)
        parameters = [*self.whole.parameters(), *self.part.parameters()]
        self._optimizer = torch.optim.SGD(parameters, lr=0.02)

    def run(self, steps, rows=2, batches=1):
        for _ in range(steps):
            self._optimizer.zero_grad()
            for _ in range(batches):
                loss = self._checked(self.schedule.step, rows)
                (loss if self.schedule.scale_grads else loss * MICROBATCHES).backward()
            if self._replicas > 1 and self.module is self.part:
                for weight in self.part.parameters():
                    dist.all_reduce(weight.grad.div_(self._replicas), group=self.peers)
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
        shape = 2, self._replicas * rows * MICROBATCHES, WIDTH
        inputs, targets = torch.randn(shape, dtype=torch.float64).to(self.stage.device)
        expected = self.whole(inputs)
        by_microbatch = ((expected - targets) ** 2).view(self._replicas * MICROBATCHES, -1).mean(1)

        def own(tensor):
            return tensor.chunk(self._replicas)[self._replica]

        if self.stage.is_last:
            losses = []
            outputs = step(target=own(targets), losses=losses)
            actual, wanted = (outputs, torch.stack(losses)), (own(expected), own(by_microbatch))
            torch.testing.assert_close(actual, wanted, rtol=0, atol=1e-12)
        else:
            step(*[own(inputs)] * self.stage.is_first)
        return by_microbatch.mean()
