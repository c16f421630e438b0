"""One rank of the reduction benchmark. It takes its orders as JSON, and rank 0 prints the times."""

import json
import os
import sys
import time
import urllib.request
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from statistics import median
from typing import Literal

import torch
import torch.distributed as dist
from prometheus_client.parser import text_string_to_metric_families
from torch import nn
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import (
    fp16_compress_hook,
)
from torch.nn.parallel import DistributedDataParallel

from paceline.wire import channels
from paceline.wire.directive import Directive, Endpoint, Reduction
from paceline.wire.frames import Hello
from paceline.wire.tickets import Ticket, read_key
from paceline_torch import adapt_reduction
from paceline_torch._plugins.routes.reduction.aggregation import Aggregation
from paceline_torch._plugins.routes.reduction.client import Aggregators
from paceline_torch._plugins.routes.reduction.groups import Groups

LAYERS, WIDTH, BATCH = 4, 512, 64
VALUES = LAYERS * WIDTH**2
_WARM_UP = 4
_WARM_UP_STEPS = 40  # a job times every wait in its first steps

Run = Callable[[], object]


@dataclass(frozen=True)
class Arm:
    way: Literal["ring", "watched", "fp16", "aggregator"]
    bits: Literal[16, 32] = 32
    aggregators: tuple[Endpoint, ...] = ()


@dataclass(frozen=True)
class AgentConfig:
    arms: dict[str, Arm]
    whole_steps: bool
    rounds: int
    folder: str

    def encode(self) -> str:
        return json.dumps(asdict(self))


def _ticket(job: str, orders: AgentConfig) -> str:
    ticket = Ticket(job, 1, dist.get_world_size(), int(time.time()) + 3600)
    return ticket.signed(read_key(Path(orders.folder, "key")))


def _all_reduce(name: str, arm: Arm, orders: AgentConfig) -> Run:
    """Each leaves the mean, in float32."""
    ranks, gradients = dist.get_world_size(), torch.randn(VALUES)
    if arm.way == "ring":
        return lambda: dist.all_reduce(gradients.mul_(1 / ranks))
    if arm.way == "fp16":

        def compressed() -> None:
            dist.all_reduce(halves := gradients.half().div_(ranks))
            gradients.copy_(halves)

        return compressed
    hello = Hello(ticket=_ticket(name, orders), generation=1, seat=dist.get_rank(), bits=arm.bits)
    store = PrefixStore(name, dist.distributed_c10d._get_default_store())
    groups = Groups([[rank] for rank in range(ranks)], store, timedelta(minutes=1))
    aggregation = Aggregation(groups, arm.bits, Aggregators(arm.aggregators, hello, stall_s=10))
    return lambda: aggregation.sum(gradients.mul_(1 / ranks)) or sys.exit(aggregation.why_lost)


def _step(name: str, arm: Arm, orders: AgentConfig) -> Run:
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    model = DistributedDataParallel(layers)
    if arm.way == "fp16":
        model.register_comm_hook(None, fp16_compress_hook)
    elif arm.way != "ring":
        reduction = Reduction(
            mode="aggregator", aggregators=arm.aggregators, ticket=_ticket(name, orders)
        )
        directive = Directive(job_uid=name, attempt=1, generation=1, reduction=reduction)
        file = Path(orders.folder, f"directive-{dist.get_rank()}")
        file.write_text(directive.encode() if arm.aggregators else "")
        os.environ[channels.JOB_UID_ENV], os.environ[channels.ATTEMPT_ENV] = name, "1"
        os.environ[channels.DIRECTIVE_FILE_ENV] = str(file)
        os.environ[channels.TELEMETRY_DIR_ENV] = orders.folder
        adapt_reduction(model, bits=arm.bits)
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(BATCH, WIDTH)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def _times_ms(run: Run, rounds: int) -> list[float]:
    """From a common start until the last rank is done."""
    times = torch.zeros(rounds)
    for number in range(rounds):
        dist.barrier()
        began = time.perf_counter()
        run()
        times[number] = 1000 * (time.perf_counter() - began)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return times.tolist()


def _work_done(arm: Arm) -> tuple[float, float]:
    """The bytes that its aggregators have summed, and their CPU seconds, by their own metrics."""
    totals = {"paceline_aggregator_summed_bytes_total": 0.0, "process_cpu_seconds_total": 0.0}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for endpoint in arm.aggregators if dist.get_rank() == 0 else ():
        with direct.open(f"http://{endpoint.address}:9421/metrics") as page:
            for family in text_string_to_metric_families(page.read().decode()):
                for sample in (sample for sample in family.samples if sample.name in totals):
                    totals[sample.name] += sample.value
    summed, seconds = totals.values()
    return summed, seconds


def main() -> None:
    fields = json.loads(sys.argv[1])
    arms = {
        name: Arm(arm["way"], arm["bits"], tuple(Endpoint(**each) for each in arm["aggregators"]))
        for name, arm in fields.pop("arms").items()
    }
    orders, figures = AgentConfig(arms, **fields), {}
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    for name, arm in arms.items():
        run = (_step if orders.whole_steps else _all_reduce)(name, arm, orders)
        _times_ms(run, _WARM_UP_STEPS if orders.whole_steps else _WARM_UP)
        before = _work_done(arm)
        figures[name] = median(_times_ms(run, orders.rounds))
        summed, seconds = (now - then for now, then in zip(_work_done(arm), before, strict=True))
        if arm.aggregators and dist.get_rank() == 0:
            assert summed > orders.rounds * VALUES, "the aggregators were not used"
            figures[f"{name}_gbps_a_core"] = 8e-9 * summed / seconds
    if dist.get_rank() == 0:
        print(json.dumps(figures))
    dist.barrier()


if __name__ == "__main__":
    main()
