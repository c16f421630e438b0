"""What a plan change and a recording's segment cost the operator's event loop, at full size."""

import asyncio
import time
from collections.abc import Callable
from datetime import UTC, datetime

import numpy as np

from paceline.api import Fabric
from paceline.api.base import Metadata
from paceline.api.job import TrainingJob, TrainingJobSpec
from paceline.api.paths import Cut, PathPlan
from paceline.engine.in_memory import InMemoryJob
from paceline.fabric.agent_configs import AgentConfigs
from paceline.fabric.tenants import Tenant
from paceline.server.reports import encode_reply
from paceline.telemetry.nccl.operations import Rows, Stream
from paceline.telemetry.nccl.pod_summer import PodSummer
from paceline.telemetry.sources.base import Host
from paceline.telemetry.sum_log import KEPT_STEPS
from paceline.wire.paths import PathReport
from paceline.wire.reports import PodReport
from results import publish

NODES, RANKS, GROUPS, BUDGET_S = 2048, 512, 8, 1.0


def plan_change(job_nodes: int, takes_updates: bool) -> tuple[float, float]:
    """The seconds and MiB that it takes to read the changed Fabric, and answer every agent."""
    names = tuple(f"node-{n}" for n in range(NODES))
    nodes = [
        {"name": name, "addresses": [f"10.0.{n // 200}.{n % 200 + 1}"], "group": 100 + n}
        for n, name in enumerate(names)
    ]
    paths = [{"name": f"spine-{n}", "uplink": f"eth{n}"} for n in range(8)]
    body = {
        "metadata": {"name": "fabric"},
        "spec": {"driver": "linux", "paths": paths, "nodes": nodes},
    }
    tenants = [Tenant(f"team/{n}", names[n : n + job_nodes]) for n in range(0, NODES, job_nodes)]
    configs = AgentConfigs(Fabric.model_validate(body), tenants, b"secret")
    report = PathReport(revision=configs.revision, takes_plan_updates=takes_updates)
    encode_reply(configs.reply(names[0], None))

    began = time.process_time()
    Fabric.model_validate(body)
    configs.set_plan(PathPlan(generation=1, cuts=(Cut(path="spine-1", weight=0),)))
    size = sum(len(encode_reply(configs.reply(name, report))) for name in names)
    return time.process_time() - began, size / 2**20


async def longest_stall_s(on_loop: Callable[[], object], off_loop: Callable[[], object]) -> float:
    began = time.perf_counter()
    on_loop()
    longest, work = time.perf_counter() - began, asyncio.create_task(asyncio.to_thread(off_loop))
    while not work.done():
        began = time.perf_counter()
        await asyncio.sleep(0)
        longest = max(longest, time.perf_counter() - began)
    return longest


def segment_stall_s() -> float:
    job = InMemoryJob(
        TrainingJob(metadata=Metadata(name="job"), spec=TrainingJobSpec(nodes=RANKS // 8))
    )
    engine, now, n = job.engine, datetime.now(UTC), np.arange(KEPT_STEPS)
    rows = Rows(np.array([n, n, 0 * n + 2**20, 0 * n + 5000, 10**6 * n + 17 * 10**14, 0 * n]))
    for rank in range(RANKS):
        places = (("host", rank, f"group-{g}", "", rank, RANKS, RANKS // 8) for g in range(GROUPS))
        sums = PodSummer().add({Stream(*place, "AllReduce"): rows for place in places})
        report = PodReport(pod_uid="", sums=tuple(sums))
        engine.ingest(report, (), Host(f"pod-{rank // 8}", f"node-{rank // 8}"), now)
    return asyncio.run(
        longest_stall_s(
            lambda: engine.snapshot(job.inputs, now),
            lambda: [chunk.encode() for chunk in engine.recorder.drain()],
        )
    )


def main() -> None:
    cases = {"plan_change": (32, True), "one_job": (NODES, True), "old_agents": (32, False)}
    figures = {}
    for name, case in cases.items():
        figures[f"{name}_seconds"], figures[f"{name}_mib"] = plan_change(*case)
    figures["segment_stall_seconds"] = segment_stall_s()
    rows = [("Figure", "Value"), *((name, f"{value:.2f}") for name, value in figures.items())]
    publish("stalls", figures, f"{NODES} simulated nodes, and {RANKS} simulated ranks", rows)
    if over := [name for name, value in figures.items() if "seconds" in name and value > BUDGET_S]:
        raise SystemExit(f"over {BUDGET_S:g} s: {', '.join(over)}")


if __name__ == "__main__":
    main()
