"""The route on which the switches sum a group's all-reduces, with SHARP. No such switch has run it.

Asked for CollNet, NCCL falls back to the ring in silence. So the new communicator is allowed no
other algorithm, which NCCL answers with an error, and an all-reduce that works on it is the proof.
"""

from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from paceline.wire.directive import Reduction
from paceline_torch._measure.groups import Group
from paceline_torch._plugins.routes import communicator
from paceline_torch._plugins.routes.calls import Call
from paceline_torch._plugins.routes.connections import Connections
from paceline_torch._plugins.routes.reduction.fixed_point import FLOATS
from paceline_torch._plugins.routes.reduction.timed import Timed, options

_ONLY_COLLNET = {"NCCL_COLLNET_ENABLE": "1", "NCCL_ALGO": "CollnetChain,CollnetDirect"}
_FIRST_STRICT_NCCL = 2, 24
_PROOF_VALUES = 1024


def why_no_collnet(device: torch.device) -> str:
    """Empty if it is worth a try."""
    if not options.allows_collnet:
        return "the script has ruled CollNet out"
    if device.type != "cuda" or not dist.is_nccl_available():
        return "CollNet needs CUDA tensors and NCCL"
    if torch.cuda.nccl.version() < _FIRST_STRICT_NCCL:
        return "NCCL before 2.24 does not tell when CollNet falls back to the ring"
    return ""


class InSwitches(Timed):
    def __init__(
        self,
        group: Group,
        device: torch.device,
        nodes: int,
        reduction: Reduction,
        values_a_step: int,
        store: Store,
    ) -> None:
        super().__init__(group, device, nodes, reduction, values_a_step)
        self._connections = Connections(group, device, store)
        config = self._connections.backend.options.config
        if hasattr(config, "collnet_enable"):  # NCCL 2.27 reads the variable only once
            config.collnet_enable = 1
        self._proofs: Store | None = PrefixStore("proofs", store)
        self._proven: list[tuple[torch.dtype, Any]] = []
        self._failure: str | None = None

    @property
    def why_lost(self) -> str | None:
        return self._failure

    def start(self) -> None:
        """If the proof fails, the ring stands in, and other routes may still be tried."""
        super().start()
        proofs, self._proofs = self._proofs, None  # it would keep the job's store alive
        assert proofs, "it is started once"
        try:
            with communicator.environment(_ONLY_COLLNET):
                self._connections.start()
                self._connections.try_out(partial(self._prove, proofs))
        except communicator.CannotStart as error:
            self._failure = f"NCCL cannot run CollNet here: {error}"
            self._connections.close()
        proofs.delete_key("proven")

    def begin(self, call: Call) -> Any:
        self._connections.set_timeout(self.group.timeout(self.device))
        return self._followed(call.begin(process_group=self._connections.process_group.boxed()))

    def abort(self) -> None:
        if not self._failure:
            self._connections.abort()

    def close(self) -> None:
        super().close()
        self._connections.close()

    def _can_sum(self, call: Call) -> bool:
        kinds = [(tensor.dtype, call.reduction) for tensor in call["tensors"]]
        return not self._failure and all(kind in self._proven for kind in kinds)

    def _prove(self, proofs: Store) -> None:
        """Finds the types and reductions that the switches take. Not all take bfloat16."""
        proven = []
        for kind in product(sorted(FLOATS, key=str), (dist.ReduceOp.SUM, dist.ReduceOp.AVG)):
            with suppress(dist.DistBackendError):
                self._try(*kind)
                proven.append(kind)
        if not proven:
            raise RuntimeError("it sums no type of floating-point values")
        if proofs.compare_set("proven", "", str(proven)).decode() != str(proven):
            raise RuntimeError("the ranks differ in what it sums for them")
        self._proven = proven

    def _try(self, dtype: torch.dtype, reduction: Any) -> None:
        """One rank gives the group's size and the others 0, so that any type sums it exactly."""
        ranks = self.group.ranks
        own = 0 if self.group.position else ranks
        values = torch.full((_PROOF_VALUES,), own, dtype=dtype, device=self.device)
        self._connections.process_group.allreduce([values], reduction).wait()
        expected = torch.full_like(values, ranks if reduction == dist.ReduceOp.SUM else 1)
        if not torch.allclose(values, expected, rtol=0.02):
            raise RuntimeError("an all-reduce of known values gave wrong ones")
