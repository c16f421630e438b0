"""One rank's model under a program's parallelism, and how it takes a step."""

import warnings
from contextlib import nullcontext

import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from transparency.models import Stage, make_optimizer
from transparency.programs import MICROBATCHES, Mesh

ROWS = 4
"""Of a microbatch."""


class Training:
    def __init__(self, program, compiler, balanced=None):
        """`balanced` is Paceline's function, where the job has it."""
        self._program, self._compiler, self._balanced = program, compiler, balanced
        self.device = torch.device("cuda", 0) if program.device == "cuda" else torch.device("cpu")
        self.dtype = getattr(torch, program.dtype)
        self.mesh, self.data_rank, place = None, 0, 0
        if program.parallelism != "none":
            self.mesh = init_device_mesh(program.device, program.mesh, mesh_dim_names=Mesh._fields)
            place, replica, shard, _ = self.mesh.get_coordinate()
            self.data_rank = replica * program.mesh.shards + shard

        indices = [index for index, rank in enumerate(program.placement) if rank == place]
        self.stages = nn.ModuleDict({str(index): self._stage(index) for index in indices})
        self.models = [self._parallelize(stage) for stage in self.stages.values()]
        self._schedule = self._pipeline(indices) if program.schedule else None

        self.optimizer = make_optimizer(program.optimizer, list(self.stages.parameters()))
        self._update = self.optimizer.step
        if program.optimizer == "own, compiled":
            self._update = torch.compile(self.optimizer.step, backend=compiler, fullgraph=True)

    def step(self, batch, head=0):
        """Returns the losses that this rank knows."""
        self.optimizer.zero_grad()
        if self._schedule:
            losses = self._run_pipeline(self._schedule.step, batch)
        elif self._program.accumulates:
            losses = [self._accumulate(batch.chunk(MICROBATCHES), head)]
        else:
            losses = [self._loss(batch, head)]
            losses[0].backward()
        self._update()
        return [loss.detach() for loss in losses]

    def evaluate(self, batch):
        self.stages.eval()
        if self._schedule:
            losses = self._run_pipeline(self._schedule.eval, batch)
        else:
            losses = [self._loss(batch, head=0)]
        self.stages.train()
        return losses

    def _loss(self, batch, head):
        (model,) = self.models
        return mse_loss(model(batch, head), batch.flip(1))

    def _accumulate(self, microbatches, head):
        (model,) = self.models
        losses = []
        if self._balanced:
            shares = self._balanced(microbatches, model)
            for batch, weight in shares:
                losses.append(self._backward(batch, head, weight))
            return shares.total(losses)

        for batch in microbatches:
            holds_back = self._program.uses("ddp") and batch is not microbatches[-1]
            with model.no_sync() if holds_back else nullcontext():
                losses.append(self._backward(batch, head, 1 / len(microbatches)))
        return sum(losses)

    def _backward(self, batch, head, weight):
        loss = self._loss(batch, head) * weight
        loss.backward()
        return loss.detach()

    def _run_pipeline(self, run, batch):
        inputs = [batch] if "0" in self.stages else []
        losses = []
        run(*inputs, target=batch.flip(1), losses=losses)
        return losses

    def _stage(self, index):
        torch.manual_seed(index)
        return Stage(self._program).to(self.device, self.dtype)

    def _parallelize(self, stage):
        program, model = self._program, stage
        if program.uses("tp"):
            for block in stage.blocks:
                plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
                parallelize_module(block, self.mesh["tensor"], plan)
        if program.compiled == "blocks":
            stage.blocks.compile(backend=self._compiler, fullgraph=True)

        if program.uses("ddp"):
            model = DistributedDataParallel(
                stage,
                process_group=self.mesh.get_group("replicas") if program.schedule else None,
                find_unused_parameters=program.unused_parameters,
            )
            if program.communication_hook:
                model.register_comm_hook(None, allreduce_hook)
        elif program.uses("fsdp1"):
            with warnings.catch_warnings(action="ignore"):
                model = FullyShardedDataParallel(stage, device_id=self.device, use_orig_params=True)
        elif program.uses("fsdp2") or program.uses("hsdp"):
            mesh = self.mesh["replicas", "shards"] if program.uses("hsdp") else self.mesh["shards"]
            for part in *stage.heads, stage:
                fully_shard(part, mesh=mesh)

        if program.compiled == "model":
            return torch.compile(model, backend=self._compiler)
        return model

    def _pipeline(self, indices):
        program, group = self._program, self.mesh.get_group("pipeline")
        stages = [
            pipelining.PipelineStage(
                model,
                index,
                len(program.placement),
                self.device,
                group=group,
                **self._shapes(index),
            )
            for index, model in zip(indices, self.models, strict=True)
        ]
        schedule = getattr(pipelining, f"Schedule{program.schedule}")
        return schedule(stages if len(stages) > 1 else stages[0], MICROBATCHES, loss_fn=mse_loss)

    def _shapes(self, index):
        """Left to itself, torch runs a stage on unset memory. That spoils batch norm, and DDP."""
        if self._program.layers != "batch norm" and not self._program.uses("ddp"):
            return {}
        like = torch.zeros(ROWS, self._program.width, dtype=self.dtype, requires_grad=True)
        return {"input_args": like if index else like.detach(), "output_args": like}
