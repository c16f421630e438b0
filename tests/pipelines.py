"""Jobs that run torch's own schedules, and know nothing of Paceline."""

import random
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import paceline_torch
from paceline.pipeline import Problem, interleaved_one_f_one_b, one_f_one_b, plan
from paceline.wire.channels import BOOTSTRAP_FOLDER
from ranks import STEPS_TO_AGREE, WIDTH, directive, plain_layers, publish

MICROBATCHES, ROWS = 8, 2
BOOTSTRAP = str(Path(paceline_torch.__file__).parents[1] / BOOTSTRAP_FOLDER)


def instrument():
    """As `spec.instrument` does, though here torch has been imported already."""
    sys.modules.pop("sitecustomize", None)
    sys.path.insert(0, BOOTSTRAP)
    __import__("sitecustomize")


def with_ddp(module, mesh):
    return DistributedDataParallel(module, process_group=mesh.get_group())


def with_fsdp(module, mesh, reshard=False):
    for part in module[0], module:
        fully_shard(part, mesh=mesh, reshard_after_forward=reshard)
    return module


def with_tensor_parallelism(module, mesh):
    return parallelize_module(module, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


@dataclass
class Job:
    schedule: str = "Schedule1F1B"
    ranks: int = 2
    """Of one pipeline."""
    chunks: int = 1
    layers: object = plain_layers
    parallel: object = None
    """Takes a stage's module, and the mesh of the ranks that hold the same stage."""
    device: str = "cpu"
    stated_shapes: bool = False

    @property
    def placement(self):
        there = list(range(self.ranks))
        is_v = self.schedule in ("ScheduleZBVZeroBubble", "ScheduleDualPipeV")
        return tuple(there + there[::-1] if is_v else there * self.chunks)

    def orders(self, count, seed=0):
        """Different plans for slow links, at random. The first has all the room there is."""
        dice, split = random.Random(seed), "ZeroBubble" in self.schedule
        cap, found = MICROBATCHES * self.chunks, {}
        while len(found) < count:
            shape = Problem.even(MICROBATCHES, [cap] * self.ranks, self.placement)
            delays = tuple(dice.uniform(2, 9) for _ in shape.link_delay_ms)
            shape = replace(shape, weight_ms=(float(split),) * shape.stages, link_delay_ms=delays)
            stock = interleaved_one_f_one_b(shape) if self.chunks > 1 else one_f_one_b(shape)
            if (order := plan(shape, effort=0.01)) != stock:
                found[order] = None
            cap = dice.randint(self.chunks + 4, MICROBATCHES * self.chunks)
        return list(found)

    def build(self):
        shape = dist.get_world_size() // self.ranks, self.ranks
        mesh = init_device_mesh(self.device, shape, mesh_dim_names=("other", "pp"))
        place, stages = mesh["pp"].get_local_rank(), []
        for index in (stage for stage, rank in enumerate(self.placement) if rank == place):
            torch.manual_seed(index)
            module = self.layers(index).to(self.device)
            module = self.parallel(module, mesh["other"]) if self.parallel else module
            like = torch.empty(ROWS, WIDTH, requires_grad=True)
            shapes = {"input_args": like if index else like.detach(), "output_args": like}
            stages.append(
                pipelining.PipelineStage(
                    *(module, index, len(self.placement), torch.device(self.device)),
                    group=mesh.get_group("pp"),
                    **shapes if self.stated_shapes else {},
                )
            )
        kind = getattr(pipelining, self.schedule)
        single = issubclass(kind, pipelining.schedules.PipelineScheduleSingle)
        schedule = kind(stages[0] if single else stages, MICROBATCHES, loss_fn=nn.MSELoss())
        own_data = self.parallel is not with_tensor_parallelism
        return Training(schedule, stages, own_data * mesh["other"].get_local_rank(), self.device)


class Training:
    def __init__(self, schedule, stages, seed, device):
        self.schedule, self.stages, self._device = schedule, stages, device
        self._weights = list(dict.fromkeys(w for s in stages for w in s.submod.parameters()))
        self._optimizer = torch.optim.SGD([{"params": [w]} for w in self._weights], lr=0.05)
        self._data = torch.Generator().manual_seed(seed)
        self.numbers = []
        """Every step's losses and gradients, to the bit."""

    def run(self, steps, evaluate=False):
        for _ in range(steps):
            batch = torch.randn(ROWS * MICROBATCHES, WIDTH, generator=self._data).to(self._device)
            inputs, losses = [batch] * any(stage.is_first for stage in self.stages), []
            self._optimizer.zero_grad()
            with torch.set_grad_enabled(not evaluate):
                step = self.schedule.eval if evaluate else self.schedule.step
                step(*inputs, target=batch.flip(1), losses=losses)
            gradients = (getattr(w.grad, "_local_tensor", w.grad) for w in self._weights)
            self.numbers.append([None if t is None else t.tolist() for t in (*losses, *gradients)])
            if not evaluate:
                self._optimizer.step()
        return self


def with_and_without(job, courses, between=lambda training: None):
    """One rank's numbers from the stock job, and from one sent each order and links in turn."""

    def numbers(send):
        training = job.build().run(1)
        for generation, (order, delegated) in enumerate(courses, 1):
            send(directive(generation, order, delegated_links=delegated))
            between(training.run(STEPS_TO_AGREE + 1))
        return training.numbers

    stock = numbers(lambda _: None)
    instrument()
    return stock, numbers(publish)
