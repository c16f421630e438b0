"""adapt_reduction(), and the communication hook that it registers."""

import logging
import os
import socket
import time
import weakref
from datetime import timedelta
from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from paceline.wire.channels import DIRECTIVE_FILE_ENV
from paceline.wire.directive import Directive
from paceline_torch._agreement import Agreement, Change
from paceline_torch._background import Background
from paceline_torch._ballot import Ballot
from paceline_torch._c10d import from_every_rank, timeout_of
from paceline_torch._failsafe import guarded
from paceline_torch._groups import group_for
from paceline_torch._heartbeat import HeartbeatSender
from paceline_torch._observe import observe
from paceline_torch._reduction.aggregation import Aggregation
from paceline_torch._reduction.collnet import NoCollNet, proven_collnet_group
from paceline_torch._reduction.config import ActiveConfig, Resources
from paceline_torch._reduction.fixed_point import FLOATS, INTEGERS
from paceline_torch._reduction.groups import Groups
from paceline_torch._reduction.telemetry import BucketTrace, Reporter, StepTrace
from paceline_torch._timing import SideStream, TimingEvent

log = logging.getLogger("paceline")

_LATENCY_EVERY_STEPS = 8


class _Facts(NamedTuple):
    node: str
    options: tuple[int, bool]
    spans_all_ranks: bool
    has_hook: bool
    directed: bool


def adapt_reduction(
    model: DistributedDataParallel, *, bits: Literal[16, 32] = 32, collnet: bool = False
) -> None:
    """Let Paceline move this model's all-reduce into the network, and back, while the job runs.

    Call it on every rank, before the first backward pass. Gradients go round the ring until all
    ranks agree otherwise. It also gives Paceline all that `observe()` does. Outside a TrainingJob
    it does nothing. Of several models, only the last is adapted.

    Args:
        model: It is left as it is if its group lacks some ranks, or it has a communication hook.
        bits: The size of a value on its way to an aggregator. 16 halves the traffic, and is
            much coarser.
        collnet: Also make an NCCL group for SHARP. It is untested on that hardware.
    """
    inner = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if not isinstance(inner, DistributedDataParallel):
        raise TypeError(
            f"adapt_reduction() takes a DistributedDataParallel, not {type(inner).__name__}"
        )
    if bits not in INTEGERS:
        raise ValueError(f"bits must be 16 or 32, not {bits!r}")

    group, device = inner.process_group, torch.device(inner.device)
    own = _Facts(
        node=os.environ.get("GROUP_RANK") or socket.gethostname(),
        options=(bits, collnet),
        spans_all_ranks=group.size() == dist.get_world_size(),
        has_hook=bool(inner._get_ddp_logging_data().get("comm_hook")),
        directed=bool(os.environ.get(DIRECTIVE_FILE_ENV)),
    )
    everyone = from_every_rank(own, device)
    if any(facts.options != own.options for facts in everyone):
        raise ValueError("all ranks must give adapt_reduction() the same bits and collnet")
    if not all(facts.spans_all_ranks for facts in everyone):
        _step_aside("the model's group does not hold all ranks")
    elif any(facts.has_hook for facts in everyone):
        _step_aside("the model has a communication hook of its own")
    elif everyone[0].directed:
        timeout, collnet_group = timeout_of(group, device), None
        if collnet:
            try:
                dtypes = {weight.dtype for weight in inner.parameters() if weight.requires_grad}
                collnet_group = proven_collnet_group(device, dtypes, timeout)
            except NoCollNet as reason:
                log.warning("Training without CollNet: %s.", reason)
        if groups := _connected([facts.node for facts in everyone], device, timeout):
            hook = _Hook(inner, device, Resources(groups, bits, collnet_group))
            inner.register_comm_hook(hook, _Hook.on_bucket)


def _connected(nodes: list[str], device: torch.device, timeout: timedelta) -> Groups | None:
    """On all ranks, or on none."""
    groups, failure = None, ""
    try:
        groups = Groups(nodes, timeout)
    except RuntimeError as error:
        failure = str(error).splitlines()[0]
    if failure := next(filter(None, from_every_rank(failure, device)), ""):
        _step_aside(f"the ranks cannot reach each other over gloo ({failure})")
        return None
    return groups


def _step_aside(reason: str) -> None:
    log.warning("Training with plain DDP, since %s.", reason)
    if not HeartbeatSender.current:
        observe()


class _Hook:
    _latest: "_Hook | None" = None
    """A job has one directive and one count of steps, so earlier hooks keep to the ring."""

    def __init__(
        self, model: DistributedDataParallel, device: torch.device, resources: Resources
    ) -> None:
        self._model, self._ring = weakref.ref(model), model.process_group
        self._device, self._resources = device, resources
        self._agreement = Agreement("reduction", resources.check, self._prepare)
        self._worker, self._stream = Background("paceline-reduction"), SideStream(device)
        self._reporter = Reporter(
            device, resources.groups.nodes, resources.bits, bool(resources.collnet)
        )
        self._config = ActiveConfig()
        self._step: StepTrace | None = None
        self._last_index, self._divisor = 0, self._ring.size()
        self._latency_ms: float | None = None
        if _Hook._latest:
            _Hook._latest._agreement.close()
            _Hook._latest._switch(ActiveConfig())
        _Hook._latest = self

    def on_bucket(self, bucket: GradBucket) -> Future[torch.Tensor]:
        gradients, step, ended = bucket.buffer(), self._step, None
        begins, self._last_index = bucket.index() <= self._last_index, bucket.index()
        if begins:
            self._divisor = self._count_ranks_with_data()
        if self is not _Hook._latest:
            return _all_reduce(gradients, self._ring, self._divisor).then(_value)
        if step is None or begins:
            guarded(self._reporter.timer.end_step)()
            ended, step = step, self._begin_step(step)
        self._step = step

        fits = gradients.dtype in FLOATS and not gradients.is_sparse
        count = gradients.numel()
        trace = BucketTrace(
            count, count * gradients.element_size(), fits, TimingEvent(self._device)
        )
        step.buckets.append(trace)
        probe = bucket.is_last() and step.number % _LATENCY_EVERY_STEPS == 0
        future = self._launch(gradients, step, trace).then(partial(self._finish, trace, probe))
        if ended:  # only now, so that the transfer hides it
            guarded(self._reporter.report)(ended)
        return future

    def _begin_step(self, last: StepTrace | None) -> StepTrace:
        """All buckets of the last step are done, since DDP has waited for them."""
        number = last.number + 1 if last else 0
        if last:
            last.latency_ms, self._latency_ms = self._latency_ms, None
        guarded(self._agreement.next_step)()

        (reduction, aggregation), directive = self._config, self._agreement.state
        if not reduction:
            return StepTrace(number, directive, "ring", trial=False)
        trial = reduction.tries_ring(number - directive.since_step)
        step = StepTrace(number, directive, reduction.mode, trial)
        if aggregation:
            step.lost, step.why_lost = aggregation.lost, aggregation.why_lost
        return step

    def _count_ranks_with_data(self) -> int:
        """DDP's divisor, which a hook is not told. `join()` may leave joined ranks out of it."""
        model = self._model()
        if not model or not model._join_config.enable or model._divide_by_initial_world_size:
            return int(self._ring.size())
        # A joined rank calls the hook by hand, outside any backward pass.
        has_data = torch._C._current_graph_task_id() != -1
        count = torch.tensor([float(has_data)], device=self._device)
        dist.all_reduce(count, group=self._ring)
        return max(1, int(count))

    def _prepare(self, directive: Directive, _: Ballot) -> Change:
        config = self._resources.prepare(directive)
        return Change(partial(self._switch, config), config.close)

    def _switch(self, config: ActiveConfig) -> None:
        before, self._config = self._config, config
        before.close()
        log.info(
            "The all-reduce is on the %s.", config.reduction.mode if config.reduction else "ring"
        )

    def _launch(
        self, gradients: torch.Tensor, step: StepTrace, trace: BucketTrace
    ) -> Future[torch.Tensor]:
        """The way rests only on what all ranks knew when the step began."""
        if step.mode == "ring" or step.trial or step.lost or not trace.fits_fixed_point:
            return _all_reduce(gradients, self._ring, self._divisor)
        if ring := group_for(self._ring):
            ring.diverted += 1
        if not (aggregation := self._config.aggregation):
            assert self._resources.collnet, "every rank has checked the directive"
            return _all_reduce(gradients, self._resources.collnet, self._divisor)
        if self._divisor != self._ring.size():
            gradients.mul_(self._ring.size() / self._divisor)
            trace.ready = TimingEvent(self._device)
        future: Future[torch.Tensor] = Future(devices=[self._device] * gradients.is_cuda)
        self._worker.submit(partial(self._aggregate, aggregation, gradients, trace, future))
        return future

    def _aggregate(
        self,
        aggregation: Aggregation,
        gradients: torch.Tensor,
        trace: BucketTrace,
        future: Future[torch.Tensor],
    ) -> None:
        try:
            with self._stream.after(trace.ready):
                lost_before = aggregation.lost
                trace.redone = not aggregation.average(gradients) and not lost_before
                if aggregation.lost and not lost_before:
                    why = aggregation.why_lost or "another rank has lost an aggregator"
                    log.warning("Going on with the ring: %s.", why)
                future.set_result(gradients)
        except Exception as error:  # a dead peer, which fails plain DDP too
            future.set_exception(error)  # type: ignore[arg-type]

    def _finish(self, trace: BucketTrace, probe: bool, done: Future[torch.Tensor]) -> torch.Tensor:
        result = _value(done)
        trace.done = TimingEvent(self._device)
        if probe and self._resources.groups.seat is not None:
            self._worker.submit(self._measure_latency)
        return result

    def _measure_latency(self) -> None:
        """Just after a step's last bucket, when the nodes are together and the links idle."""
        began = time.perf_counter()
        self._resources.groups.greatest_of_leaders(torch.zeros(1, device="cpu"))
        self._latency_ms = round((time.perf_counter() - began) * 1000, 3)


def _all_reduce(
    gradients: torch.Tensor, group: dist.ProcessGroup, divisor: int
) -> Future[torch.Tensor]:
    """Scaled first, as DDP does it, so that the results are the same to the bit."""
    work = dist.all_reduce(gradients.mul_(1 / divisor), group=group, async_op=True)
    future: Future[torch.Tensor] = work.get_future()
    return future


def _value(done: Future[torch.Tensor]) -> torch.Tensor:
    """A collective's future holds a list."""
    result = done.value()
    return result[0] if isinstance(result, list) else result
