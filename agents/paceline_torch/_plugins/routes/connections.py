"""Another set of connections between the ranks of one of the job's process groups."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store

from paceline_torch._c10d import new_gloo_group, new_nccl_group, ring_neighbours
from paceline_torch._measure.groups import Group
from paceline_torch._plugins.routes import communicator
from paceline_torch._plugins.routes.calls import TRANSFER_OPERATORS, Call

_ROUND_A_RING = {
    "allreduce_coalesced_",
    "allgather_",
    "allgather_coalesced_",
    "_allgather_base_",
    "allgather_into_tensor_coalesced_",
    "reduce_scatter_",
    "_reduce_scatter_base_",
    "reduce_scatter_tensor_coalesced_",
}


class Connections:
    """A process group that torch's tables do not list. So it can be freed at any time."""

    def __init__(
        self,
        group: Group,
        device: torch.device,
        store: Store,
        order: Sequence[int] | None = None,
        *,
        for_transfers: bool = False,
    ) -> None:
        """All of the group's ranks connect at once. It may be called in the background.

        Args:
            store: Used for nothing else.
            order: The members' global ranks, round the new ring. By default, as in the group.
            for_transfers: Whether they are to carry the group's transfers too. Otherwise gloo
                joins only the ring's neighbours, so that no rank's share grows with the job.
        """
        self._group, self._device, self._store = group, device, store
        self._trials = 0
        ranks, timeout = list(order or group.members), group.timeout(device)
        self.for_transfers = for_transfers
        self._is_only_a_ring = False
        if group.backend(device) == "nccl":
            like = group.own._get_backend(device)
            self.backend: Any = new_nccl_group(store, ranks, timeout, like)
        else:
            self._is_only_a_ring = not for_transfers
            peers = None if for_transfers else ring_neighbours(ranks, dist.get_rank())
            self.backend = new_gloo_group(
                store, ranks, timeout, peers, for_jobs_transfers=for_transfers
            )
        self.process_group: Any = unlisted_group(self.backend.rank(), len(ranks))
        self.process_group.bound_device_id = group.own.bound_device_id
        kind = getattr(dist.ProcessGroup.BackendType, self.backend.name().upper())
        self.process_group._register_backend(device, kind, self.backend)
        if hasattr(self.process_group, "_set_default_backend"):
            self.process_group._set_default_backend(kind)
        self.process_group._set_group_name(f"paceline for {group.own.group_name}")
        self.process_group._set_group_desc(group.own.group_desc)  # which a profile shows

    def can_carry(self, call: Call) -> bool:
        name = call.operator.name
        if name in TRANSFER_OPERATORS:
            return self.for_transfers
        if name == "barrier":  # NCCL picks its device by what the backend has been used for
            return False
        if not self._is_only_a_ring:
            return True
        if name == "allreduce_":
            return not any(tensor.is_sparse for tensor in call["tensors"])
        return name in _ROUND_A_RING

    def start(self) -> None:
        """Starts them under a time limit, tries them, and votes. Call it between steps.

        Raises CannotStart on all members or on none.
        """
        backend, device = self.backend, self._device
        is_eager = bool(self.process_group.bound_device_id) and backend.name() == "nccl"
        timeout = self._group.timeout(device)
        communicator.start(backend, device, self._store, timeout, is_eager=is_eager)

    def try_out(self, task: Callable[[], object]) -> None:
        """Runs a task that uses them, under a time limit, and votes. All members call it at once.

        If it fails anywhere, the connections are aborted, and all members raise CannotStart.
        """
        self._trials += 1
        votes = PrefixStore(f"trial/{self._trials}", self._store)
        device, ranks = self._device, self._group.ranks
        timeout = self._group.timeout(device)
        objection = communicator.try_together(task, device, votes, ranks, timeout, self.backend)
        if objection:
            raise communicator.CannotStart(f"new connections failed a trial ({objection[:120]})")

    def set_timeout(self, timeout: timedelta) -> None:
        self.backend._set_default_timeout(timeout)

    def abort(self) -> None:
        communicator.abort(self.backend)

    def close(self) -> None:
        """Frees them, once their operations are through. It may be called again."""
        if self.backend is not None:
            communicator.free(self.backend)
        self.process_group = None
        self.backend = None
        vars(self).pop("_store", None)  # it would keep the job's store alive


def unlisted_group(rank: int, ranks: int) -> Any:
    """A ProcessGroup with no backend yet."""
    kind: Any = dist.ProcessGroup
    if hasattr(kind, "Options"):  # before torch 2.6
        return kind(HashStore(), rank, ranks, kind.Options("undefined"))
    return kind(HashStore(), rank, ranks)
