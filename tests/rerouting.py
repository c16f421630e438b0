"""A data-parallel rank whose gradients are held to those of one process with all the data."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from paceline_torch import _process, observe
from paceline_torch._c10d import users_groups
from paceline_torch._plugins.routes.plugin import Routes
from ranks import STEPS_TO_AGREE, publish

PARALLEL = "ddp", "fsdp", "hsdp"
ROUTES = {"avoided_links": ((1, 2),)}, {"multipath": True}, {"avoided_links": ((1, 2), (0, 3))}, {}
"""Under HSDP, on four ranks, no ring has these links."""


def has_alarmed_the_watchdog():
    """It raises a flag in the job's store at once, and ends every rank some minutes later."""
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.check(["exception_dump"])


def as_nodes(rank, ranks_a_node=1):
    os.environ["GROUP_RANK"] = str(rank // ranks_a_node)


def routes_in_force():
    detours = _process.runtime.plugin(Routes).router.switchboard.detours
    return [detour.route for detour in detours.values()]


class Training:
    def __init__(self, parallel, device="cpu", group=None, dtype=torch.float64):
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(37, 201), nn.Tanh(), nn.Linear(201, 1))
        self._whole, self._device = layers.to(device, dtype), device
        self._dtype = dtype
        self.gradient_bytes = sum(weight.nbytes for weight in layers.parameters())
        self.model = model = copy.deepcopy(layers)
        if parallel.endswith("ddp"):
            self.model = DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.001)
            if parallel == "hooked ddp":
                self.model.register_comm_hook(group, allreduce_hook)
        else:
            shape = (dist.get_world_size(),) if parallel == "fsdp" else (2, 2)
            mesh = init_device_mesh(
                device, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :]
            )
            for module in model[0], model[2], model:
                fully_shard(module, mesh=mesh)
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, foreach=False)
        observe(self._optimizer)
        self.worst_error, self.digests = 0.0, []
        self.run(3)

    @property
    def routes(self):
        return routes_in_force()

    def follow(self, text):
        publish(text)
        self.run(STEPS_TO_AGREE + 2)

    def own_collectives_in_a_step(self):
        def begun():
            return sum(group._get_sequence_number_for_group() for group in users_groups())

        before = begun()
        self.model(torch.ones(2, 37, dtype=self._dtype, device=self._device)).sum().backward()
        return begun() - before

    def run(self, steps):
        for _ in range(steps):
            inputs = torch.randn(dist.get_world_size(), 2, 37, dtype=self._dtype).to(self._device)
            for model, batch in (self.model, inputs[dist.get_rank()]), (self._whole, inputs):
                model.zero_grad()
                model(batch).square().mean().backward()
            for ours, theirs in zip(self.model.parameters(), self._whole.parameters(), strict=True):
                gradient = ours.grad.full_tensor() if hasattr(ours, "full_tensor") else ours.grad
                self.worst_error = max(
                    self.worst_error, float((gradient - theirs.grad).abs().max())
                )
                self.digests.append(gradient.flatten()[:64].tolist())
                theirs.data -= 0.01 * theirs.grad
            self._optimizer.step()
