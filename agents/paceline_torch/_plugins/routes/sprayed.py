"""The route of `Multipath`: Paceline's own transport, through host memory and a CPU thread."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from paceline.wire.directive import DirectiveError
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._background import Background
from paceline_torch._measure.collectives import timed_wait
from paceline_torch._measure.ddp import hooked_models
from paceline_torch._measure.groups import Group
from paceline_torch._measure.timing import SideStream, TimingEvent
from paceline_torch._plugins.routes import communicator, futures, known_values
from paceline_torch._plugins.routes.calls import Call
from paceline_torch._plugins.routes.route import Route
from paceline_torch._transport.interfaces import INTERFACES_ENV, usable_interfaces
from paceline_torch._transport.receiver import Receiver
from paceline_torch._transport.ring import MESSAGES_UNDER_WAY, Ring, host_memory
from paceline_torch._transport.sender import Sender
from paceline_torch._transport.sockets import Offer

CONNECT_S = 6.0


_ALL_REDUCES = "allreduce_", "allreduce_coalesced_"
_ALL_GATHERS = "allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"
_REDUCE_SCATTERS = "reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"

Whole = torch.Tensor | Sequence[torch.Tensor]
"""All ranks' parts, in one tensor or in a list."""


class _Task(NamedTuple):
    collectives: list[Callable[[float], None]]
    """Each takes the time-out."""
    outputs: list[torch.Tensor]
    ready: TimingEvent
    timeout_s: float
    result: futures.Result


class Sprayed(Route):
    """It takes all-gathers, and the all-reduces and reduce-scatters that sum or average."""

    uses_python_threads = True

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
        self._positions = group.positions_of(order)
        self._ring = Ring(sender, receiver, position)
        self._votes = ballot.store(f"sprayed/{group.name}")
        self._stream = SideStream(device)
        self._tasks = deque[_Task]()
        self._worker = Background("paceline-collectives")
        self._worker_thread = self._worker.submit(threading.get_ident).result()

    def start(self) -> None:
        group, device = self.group, self.device
        check = partial(known_values.check, self, has_roots=False)
        votes, timeout = self._votes, group.timeout(device)
        del self._votes  # it would keep the job's store alive
        if objection := communicator.try_together(check, device, votes, group.ranks, timeout):
            self.interrupt()
            raise communicator.CannotStart(f"the multipath ring failed a trial ({objection[:120]})")

    def takes(self, call: Call) -> bool:
        name = call.operator.name
        if name not in (*_ALL_REDUCES, *_ALL_GATHERS, *_REDUCE_SCATTERS):
            return False
        pairs = _pairs(call)
        if not pairs or not all(_is_sound(*pair, name, self.group.ranks) for pair in pairs):
            return False
        if name in _ALL_GATHERS:
            return True
        kinds = {own.dtype for own, _ in pairs}
        if torch.float16 in kinds and hooked_models and call.is_from_ddps_reducer:
            return False  # DDP's built-in FP16 hook takes no future that Python has made
        if call.reduction == dist.ReduceOp.AVG:
            return all(kind.is_floating_point for kind in kinds)
        return call.reduction == dist.ReduceOp.SUM and torch.bool not in kinds

    def begin(self, call: Call) -> Any:
        task = self._task_for(call)
        self._tasks.append(task)
        if threading.get_ident() == self._worker_thread:  # in a callback, which may wait for it
            self._run_tasks()
        else:
            self._worker.submit(self._run_tasks)
        if self.device.type == "cuda" or not (call.is_from_python or call.is_from_ddps_reducer):
            # As on NCCL, callbacks then run in the caller's order. And C++ would miss an error.
            kind = "gradient all_reduce" if call.is_from_ddps_reducer else "functional collective"
            timed_wait(task.result.wait, kind, self.group)
        elif call.is_from_ddps_reducer:
            futures.wait_before_reducer(task.result)
        return futures.work_of(task.result)

    def interrupt(self) -> None:
        self._ring.fail("the job has left its process group")
        wait([self._worker.submit(self._opened.close)], futures.INTERRUPT_S)

    def close(self) -> None:
        self._worker.submit(self._opened.close)
        del self._worker  # which ends its thread

    def _task_for(self, call: Call) -> _Task:
        name, pairs = call.operator.name, _pairs(call)
        collective: Callable[..., None]
        if name in _ALL_GATHERS:
            collective = self._all_gather
            outputs = [part for _, whole in pairs for part in _tensors(whole)]
        else:
            divisor = self.group.ranks if call.reduction == dist.ReduceOp.AVG else 1
            method = self._all_reduce if name in _ALL_REDUCES else self._reduce_scatter
            collective = partial(method, divisor)
            outputs = [own for own, _ in pairs]
        return _Task(
            collectives=[partial(collective, own, whole) for own, whole in pairs],
            outputs=outputs,
            ready=TimingEvent(self.device),
            timeout_s=self._timeout(call).total_seconds(),
            result=futures.new_result(self.device),
        )

    def _run_tasks(self) -> None:
        while self._tasks:
            task = self._tasks.popleft()
            futures.run_or_fail(partial(self._run, task), task.result)

    def _run(self, task: _Task) -> None:
        with self._stream.after(task.ready):
            try:
                # Only in inference mode may a thread write to every tensor, as a backend does.
                with torch.inference_mode():
                    for collective in task.collectives:
                        collective(task.timeout_s)
                self._ring.flush(task.timeout_s)
            except Exception as error:  # the ranks are out of step from now on
                self._ring.fail(str(error))
                raise
            task.result.set_result(task.outputs)

    def _all_reduce(self, divisor: int, tensor: torch.Tensor, _: Whole, timeout_s: float) -> None:
        host = tensor.data.cpu().contiguous()
        parts = host.view(-1).tensor_split(self.group.ranks)
        total = self._ring.reduce(parts, timeout_s)
        self._ring.gather(_divided(total, divisor), parts, timeout_s)
        _fill(tensor, host)

    def _all_gather(self, own: torch.Tensor, whole: Whole, timeout_s: float) -> None:
        outputs = [each.data for each in _tensors(whole)]
        staged = [
            each
            if each.is_cpu and each.is_contiguous()
            else each.new_empty(each.shape, device="cpu")
            for each in outputs
        ]
        self._ring.gather(own.reshape(-1).to("cpu", copy=True), self._in_order(staged), timeout_s)
        for output, host in zip(outputs, staged, strict=True):
            _fill(output, host)

    def _reduce_scatter(
        self, divisor: int, output: torch.Tensor, whole: Whole, timeout_s: float
    ) -> None:
        staged = [each.cpu().contiguous() for each in _tensors(whole)]
        total = self._ring.reduce(self._in_order(staged), timeout_s)
        _fill(output, _divided(total, divisor))

    def _in_order(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The flat parts in the ring's order, of one whole tensor or of one for each rank."""
        parts = [each.view(-1) for each in tensors]
        if len(parts) == 1:
            parts = list(parts[0].tensor_split(self.group.ranks))
        return [parts[position] for position in self._positions]


def _pairs(call: Call) -> list[tuple[torch.Tensor, Whole]]:
    """For each collective in the call, this rank's own tensor and the whole."""
    name = call.operator.name
    if name in _ALL_REDUCES:
        return [(tensor, tensor) for tensor in call["tensors"]]
    outputs, inputs = (call[parameter] for parameter in call.operator.parameters[:2])
    owns, wholes = (inputs, outputs) if name in _ALL_GATHERS else (outputs, inputs)
    if name.endswith("_base_"):
        return [(owns, wholes)]
    return list(zip(owns, wholes, strict=True)) if len(owns) == len(wholes) else []


def _is_sound(own: torch.Tensor, whole: Whole, operator: str, ranks: int) -> bool:
    """Whether it is dense, and fits together. torch itself rejects a call that does not."""
    parts = _tensors(whole)
    if any(each.layout != torch.strided or each.dtype != own.dtype for each in parts):
        return False
    if operator in _ALL_REDUCES:
        return True
    if isinstance(whole, torch.Tensor):
        return whole.numel() == own.numel() * ranks
    return len(parts) == ranks


def _tensors(whole: Whole) -> Sequence[torch.Tensor]:
    return [whole] if isinstance(whole, torch.Tensor) else whole


def _fill(output: torch.Tensor, host: torch.Tensor) -> None:
    """Through `data`, since a backend leaves alone the version by which autograd sees changes."""
    if host.data_ptr() != output.data_ptr():
        output.data.copy_(host.view(output.shape))


def _divided(total: torch.Tensor, divisor: int) -> torch.Tensor:
    return total if divisor == 1 else total.div_(divisor)
