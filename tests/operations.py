"""Every form of collective and transfer, on values that show any mix-up of ranks or parts."""

from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.distributed_c10d import _coalescing_manager

RANKS = 4
ORDER = 2, 0, 3, 1
"""It moves every rank, and is not its own inverse."""
ROOT = 1


class Operations:
    """Each public method is one form, and returns what this rank has got. All sums are exact."""

    def __init__(self, device, group=None):
        self._device, self._group = torch.device(device), group or dist.group.WORLD
        self._rank = self._group.rank()

    @classmethod
    def _names(cls):
        return [name for name in vars(cls) if not name.startswith("_")]

    def _run(self, name):
        result = getattr(self, name)()
        tensors = result if isinstance(result, list) else [result]
        return [(each.dtype, each.shape, each.tolist()) for each in tensors]

    def _own(self, size=8, dtype=torch.float32):
        return (torch.arange(size, device=self._device) + 20 * self._rank).to(dtype)

    def _zeros(self, *shape):
        return torch.zeros(shape, device=self._device)

    def _parts(self, size):
        return [self._zeros(size) for _ in range(RANKS)]

    def _reduced(self, tensor, **options):
        dist.all_reduce(tensor, group=self._group, **options)
        return tensor

    def all_reduce(self):
        return self._reduced(self._own())

    def all_reduce_of_other_types(self):
        kinds = torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.uint8
        return [self._reduced(self._own(dtype=kind)) for kind in kinds]

    def all_reduce_of_a_scalar_and_of_nothing(self):
        return [self._reduced(self._own()[3].clone()), self._reduced(self._own(0))]

    def all_reduce_of_complex_values(self):
        return torch.view_as_real(self._reduced(torch.view_as_complex(self._own().view(4, 2))))

    def all_reduce_of_a_weight(self):
        """A collective must leave alone the version by which autograd finds changed tensors."""
        weight = self._own().requires_grad_()
        loss = weight.square().sum()
        self._reduced(weight)
        loss.backward()
        return weight.grad

    def all_reduce_in_inference_mode(self):
        with torch.inference_mode():
            return self._reduced(self._own())

    def all_reduce_with_a_time_out(self):
        tensor = self._own()
        dist.all_reduce(tensor, group=self._group, async_op=True).wait(timedelta(minutes=1))
        return tensor

    def all_reduce_through_its_future(self):
        work = dist.all_reduce(self._own(), group=self._group, async_op=True)
        return work.get_future().then(lambda done: done.value()[0] * 2).wait()

    def all_reduce_inside_a_callback(self):
        def again(done):
            work = dist.all_reduce(done.value()[0], group=self._group, async_op=True)
            return work.get_future().wait()[0]

        work = dist.all_reduce(self._own(), group=self._group, async_op=True)
        return work.get_future().then(again).wait()

    def all_reduce_that_only_a_barrier_waits_for(self):
        tensor = self._own(2**16).remainder(7)
        dist.all_reduce(tensor, group=self._group, async_op=True)
        dist.barrier(self._group)
        return tensor[::4099]

    def all_reduce_coalesced(self):
        tensors = [self._own(), self._own(3)]
        with _coalescing_manager(self._group, async_ops=True) as manager:
            for tensor in tensors:
                dist.all_reduce(tensor, group=self._group)
        manager.wait()
        return tensors

    def average(self):
        return self._reduced(self._own(), op=dist.ReduceOp.AVG)

    def maximum(self):
        return self._reduced(self._own(), op=dist.ReduceOp.MAX)

    def product(self):
        return self._reduced(self._own().remainder(3) + 1, op=dist.ReduceOp.PRODUCT)

    def broadcast(self):
        dist.broadcast(tensor := self._own(), self._root(), self._group)
        return tensor

    def reduce(self):
        dist.reduce(tensor := self._own(), self._root(), group=self._group)
        return [tensor] if self._rank == ROOT else []

    def all_gather(self):
        dist.all_gather(parts := self._parts(8), self._own(), self._group)
        return parts

    def all_gather_flat(self):
        dist.all_gather_into_tensor(whole := self._zeros(32), self._own(), self._group)
        return whole

    def all_gather_of_matrices(self):
        dist.all_gather_into_tensor(whole := self._zeros(8, 4), self._own().view(2, 4), self._group)
        return whole

    def all_gather_in_place(self):
        whole = self._own(32)
        dist.all_gather_into_tensor(whole, whole.chunk(RANKS)[self._rank], self._group)
        return whole

    def all_gather_coalesced(self):
        return self._coalesced(dist.all_gather_into_tensor, 32)

    def reduce_scatter(self):
        parts = list(self._own().chunk(RANKS))
        dist.reduce_scatter(own := self._zeros(2), parts, group=self._group)
        return own

    def reduce_scatter_flat(self):
        dist.reduce_scatter_tensor(own := self._zeros(2), self._own(), group=self._group)
        return own

    def reduce_scatter_in_place(self):
        whole = self._own()
        dist.reduce_scatter_tensor(own := whole.chunk(RANKS)[self._rank], whole, group=self._group)
        return own

    def reduce_scatter_coalesced(self):
        return self._coalesced(dist.reduce_scatter_tensor, 2)

    def all_to_all(self):
        dist.all_to_all(parts := self._parts(2), list(self._own().chunk(RANKS)), self._group)
        return parts

    def all_to_all_uneven(self):
        sizes = [(self._rank + peer) % 3 for peer in range(RANKS)]
        output = self._zeros(sum(sizes))
        dist.all_to_all_single(output, self._own(sum(sizes)), sizes, sizes, self._group)
        return output

    def gather(self):
        parts = self._parts(8) if self._rank == ROOT else None
        dist.gather(self._own(), parts, self._root(), self._group)
        return parts or []

    def scatter(self):
        parts = list(self._own().chunk(RANKS)) if self._rank == ROOT else None
        dist.scatter(own := self._zeros(2), parts, self._root(), self._group)
        return own

    def objects(self):
        dist.all_gather_object(everyone := [None] * RANKS, [self._rank] * 3, self._group)
        return torch.tensor(everyone)

    def functional_all_reduce(self):
        return [functional.all_reduce(self._own(), how, self._group) + 0 for how in ("sum", "max")]

    def functional_all_gather(self):
        return functional.all_gather_tensor(self._own(), 0, self._group) + 0

    def functional_reduce_scatter(self):
        return functional.reduce_scatter_tensor(self._own(), "sum", 0, self._group) + 0

    def transfers_in_a_batch(self):
        received, group = self._zeros(8), self._group
        after, before = (self._peer(self._rank + offset) for offset in (1, -1))
        batch = (
            dist.P2POp(dist.isend, self._own(), after, group),
            dist.P2POp(dist.irecv, received, before, group),
        )
        for work in dist.batch_isend_irecv(list(batch)):
            work.wait()
        return received

    def transfers_across_the_ring(self):
        tensor, opposite = self._own(), self._peer(self._rank + 2)
        transfer = dist.send if self._rank < 2 else dist.recv
        transfer(tensor, opposite, self._group)
        return tensor

    def transfers_from_any_rank(self):
        if self._device.type == "cuda":  # NCCL has none
            return []
        tensor = self._own()
        if self._rank == 0:
            dist.send(tensor, self._peer(1), self._group)
        elif self._rank == 1:
            dist.recv(tensor, group=self._group)
        return tensor

    def collectives_in_a_batch(self):
        if self._device.type != "cuda":  # gloo has none
            return []
        whole = self._zeros(32)
        with _coalescing_manager(self._group, self._device, async_ops=True) as manager:
            dist.all_gather_into_tensor(whole, self._own(), self._group)
        manager.wait()
        return whole

    def one_after_another_with_no_wait(self):
        """NCCL keeps a group's order, so only the last needs a wait."""
        if self._device.type != "cuda":
            return []
        summed, spread, group = self._own(), self._zeros(8), self._group
        dist.all_reduce(summed, group=group, async_op=True)
        dist.all_to_all_single(spread, summed, group=group, async_op=True)
        dist.all_reduce(spread, group=group, async_op=True).wait()
        return spread

    def _coalesced(self, collective, size):
        outputs = [self._zeros(size), self._zeros(size)]
        with _coalescing_manager(self._group, async_ops=True) as manager:
            for factor, output in enumerate(outputs, 1):
                collective(output, factor * self._own(), group=self._group)
        manager.wait()
        return outputs

    def _root(self):
        return self._peer(ROOT)

    def _peer(self, position):
        return dist.get_global_rank(self._group, position % RANKS)


def results(operations, names=None):
    """By name. With no names, of each form that this torch's backend has."""
    found = {}
    for name in names or Operations._names():
        try:
            found[name] = operations._run(name)
        except (RuntimeError, NotImplementedError) as error:
            if names:
                raise AssertionError(f"{name} has failed") from error
    return found
