"""A small transformer under balanced(), held to a single process that sees every sample."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from paceline.wire.directive import Directive
from paceline_torch import balanced

PARALLEL = "ddp", "fsdp", "hsdp"
_WORDS, _LENGTH, _WIDTH, _PADDING = 11, 6, 8, -100


def slow_ranks(generation, factors):
    return Directive(
        job_uid="job-uid", attempt=1, generation=generation, slow_ranks=tuple(factors.items())
    ).encode()


def language_model():
    block = nn.TransformerEncoderLayer(_WIDTH, 2, 16, dropout=0, batch_first=True)
    return nn.Sequential(nn.Embedding(_WORDS, _WIDTH), block, nn.Linear(_WIDTH, _WORDS)).double()


def parallelized(model, how, device):
    if how.endswith("ddp"):
        model = DistributedDataParallel(model)
        if how == "hooked ddp":
            model.register_comm_hook(None, allreduce_hook)
        return model
    ranks = dist.get_world_size()
    shape, names = ((ranks,), ("shard",)) if how == "fsdp" else ((2, ranks // 2), ("copy", "shard"))
    mesh = init_device_mesh(device, shape, mesh_dim_names=names)
    fully_shard(model[1], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tokens(batch):
    return (batch["labels"] != _PADDING).sum()


def mean_loss(model, batch):
    return nn.functional.cross_entropy(model(batch["text"]).transpose(1, 2), batch["labels"])


class Training:
    """The two models train apart, so an error would grow from step to step."""

    def __init__(self, parallel, device="cpu"):
        torch.manual_seed(0)
        self._alone, self._device = language_model().to(device), device
        self._model = parallelized(copy.deepcopy(self._alone), parallel, device)
        self._optimizers = [
            torch.optim.SGD(model.parameters(), lr=0.1) for model in (self._alone, self._model)
        ]
        self.samples_run, self.largest, self.worst_error = [], 0, 0.0

    def run(self, steps, sizes=(4, 4, 4, 4)):
        for _ in range(steps):
            ranks = range(dist.get_world_size())
            loaded = [
                list(map(self._batch, sizes(rank) if callable(sizes) else sizes)) for rank in ranks
            ]
            whole = [{key: torch.cat([b[key] for b in own]) for key in own[0]} for own in loaded]
            expected = torch.stack([mean_loss(self._alone, own) for own in whole])
            expected.mean().backward()

            self._compare(self._accumulate(loaded[dist.get_rank()]), expected[dist.get_rank()])
            for ours, theirs in zip(
                self._model.parameters(), self._alone.parameters(), strict=True
            ):
                is_sharded = isinstance(ours.grad, DTensor)
                self._compare(ours.grad.full_tensor() if is_sharded else ours.grad, theirs.grad)
            for optimizer in self._optimizers:
                optimizer.step()
                optimizer.zero_grad()

    def _accumulate(self, loaded):
        microbatches, losses, sizes = balanced(loaded, self._model, tokens=tokens), [], []
        for batch, weight in microbatches:
            loss = mean_loss(self._model, batch) * weight
            loss.backward()
            losses.append(loss.detach())
            sizes.append(len(batch["text"]))
        self.samples_run.append(sum(sizes))
        self.largest = max(self.largest, *sizes)
        return microbatches.total(losses)

    def _batch(self, size):
        text, labels = torch.randint(_WORDS, (2, size, _LENGTH))
        labels[torch.arange(_LENGTH) >= torch.randint(1, _LENGTH + 1, (size, 1))] = _PADDING
        return {"text": text.to(self._device), "labels": labels.to(self._device)}

    def _compare(self, ours, theirs):
        error = float((ours - theirs.detach()).abs().max().nan_to_num(torch.inf))
        self.worst_error = max(self.worst_error, error)
