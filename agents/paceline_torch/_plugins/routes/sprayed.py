"""The collectives on Paceline's own multipath transport, through host memory and a CPU thread."""

from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from paceline.wire.directive import DirectiveError
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._background import Background
from paceline_torch._measure.groups import Group
from paceline_torch._measure.timing import SideStream, TimingEvent
from paceline_torch._plugins.routes.route import INTERRUPT_S, FutureWork, Route, failing
from paceline_torch._transport.interfaces import INTERFACES_ENV, usable_interfaces
from paceline_torch._transport.receiver import Receiver
from paceline_torch._transport.ring import MESSAGES_UNDER_WAY, Ring, host_memory
from paceline_torch._transport.sender import Sender
from paceline_torch._transport.sockets import Offer

CONNECT_S = 6.0


class Sprayed(Route):
    def __init__(
        self, group: Group, order: Sequence[int], device: torch.device, ballot: Ballot
    ) -> None:
        """All of the group's ranks connect at once. `order` has their global ranks."""
        super().__init__(group, device)
        position, interfaces = order.index(ballot.rank), usable_interfaces(group.backend(device))
        last, following = order[position - 1], order[(position + 1) % len(order)]
        with ExitStack() as opened:
            name = f"the multipath link from rank {last}"
            receiver = Receiver(name, interfaces, MESSAGES_UNDER_WAY, host_memory, lambda: None)
            opened.callback(receiver.abort)
            ballot.tell(group.name, last, receiver.offer.encode())
            offer = Offer.decode(ballot.hear(group.name, following))
            name = f"the multipath link to rank {following}"
            sender = Sender(name, interfaces, offer, MESSAGES_UNDER_WAY)
            opened.callback(sender.abort)
            if not sender.await_connection(CONNECT_S):
                raise DirectiveError(
                    f"unreachable: rank {ballot.rank} cannot connect to rank {following}; "
                    f"{INTERFACES_ENV} picks the interfaces"
                )
            self._opened = opened.pop_all()
        members = group.members
        self._positions = [members.index(rank) for rank in order]
        self._ring = Ring(sender, receiver, position)
        self._stream = SideStream(device)
        self._worker = Background("paceline-collectives")

    def all_reduce(self, tensor: torch.Tensor, options: Any) -> Any:
        if not (factor := self._factor(options)) or not _is_plain(tensor):
            return super().all_reduce(tensor, options)

        def run(timeout_s: float) -> None:
            host = tensor.cpu()
            parts = host.view(-1).tensor_split(self.group.ranks)
            total = self._ring.reduce(parts, timeout_s)
            self._ring.gather(_scaled(total, factor), parts, timeout_s)
            tensor.copy_(host)

        return self._begin("all_reduce", tensor, run, options)

    def all_gather(self, output: torch.Tensor, part: torch.Tensor, options: Any) -> Any:
        def run(timeout_s: float) -> None:
            host = output if output.is_cpu else torch.empty_like(output, device="cpu")
            self._ring.gather(part.view(-1).to("cpu", copy=True), self._in_order(host), timeout_s)
            output.copy_(host)

        return self._begin("all_gather", output, run, options)

    def reduce_scatter(self, output: torch.Tensor, whole: torch.Tensor, options: Any) -> Any:
        if not (factor := self._factor(options)):
            return super().reduce_scatter(output, whole, options)

        def run(timeout_s: float) -> None:
            total = self._ring.reduce(self._in_order(whole.cpu()), timeout_s)
            output.view(-1).copy_(_scaled(total, factor))

        return self._begin("reduce_scatter", output, run, options)

    def interrupt(self) -> None:
        self._ring.fail("the job has left its process group")
        futures.wait([self._worker.submit(self._opened.close)], INTERRUPT_S)

    def close(self) -> None:
        self._worker.submit(self._opened.close)
        del self._worker  # which ends its thread

    def _begin(
        self, operation: str, result: torch.Tensor, run: Callable[[float], None], options: Any
    ) -> Any:
        """Has the worker call `run`, with the time-out, once the device has got this far."""
        ready, timeout_s = TimingEvent(self.device), self._timeout(options).total_seconds()
        future: Future[torch.Tensor] = Future(devices=[result.device] if result.is_cuda else [])

        def in_the_background() -> None:
            # Only in inference mode may a thread write to every tensor, as a backend does.
            with failing(future), torch.inference_mode(), self._stream.after(ready):
                try:
                    run(timeout_s)
                    self._ring.flush(timeout_s)
                except Exception as error:  # the ranks are out of step from now on
                    self._ring.fail(str(error))
                    raise
                future.set_result(result)

        work = self._diverted(operation, lambda: FutureWork(future, self.group, operation))
        self._worker.submit(in_the_background)
        return work

    def _in_order(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = tensor.view(len(self._positions), -1)
        return [parts[position] for position in self._positions]

    def _factor(self, options: Any) -> float | None:
        """What the sum is multiplied by, or None if the operation is not a scaled sum."""
        operation = options.reduceOp
        if operation == dist.ReduceOp.SUM:
            return 1.0
        if operation == dist.ReduceOp.AVG:
            return 1 / self.group.ranks
        is_scaled = operation == dist.ReduceOp.RedOpType.PREMUL_SUM  # type: ignore[attr-defined]
        factor = getattr(operation, "factor", None) if is_scaled else None
        return factor if isinstance(factor, float) else None


def _is_plain(tensor: torch.Tensor) -> bool:
    return not tensor.is_sparse and tensor.is_contiguous()


def _scaled(total: torch.Tensor, factor: float) -> torch.Tensor:
    return total if factor == 1 else total.mul_(factor)
