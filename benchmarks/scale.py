"""The operator and an agent at the size of a large cluster, on a real API server."""

import argparse
import asyncio
import os
import resource
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import uvloop
import yaml

from agent_load import RECORDS_A_SECOND, agent_load, cpu_seconds
from fleet import Agents, Gang, job_manifest, start_gang
from paceline import kube
from paceline.api import TrainingJob
from paceline.wire.reports import REPORT_PERIOD_S
from paceline_lab.cluster.nodeless import LocalOperator, nodeless_cluster, total
from paceline_lab.cluster.site import Site
from paceline_lab.host import peak_mib
from paceline_lab.paths import EXAMPLE, cache_folder
from results import publish
from simulated_ranks import RANKS_A_NODE

JOBS, ROUNDS = 500, 3
_TEMPLATE = yaml.safe_load((EXAMPLE / "job.yaml").read_text())["spec"]["template"]
_WRITTEN = "trainingjobs", "remediations", "jobs", "services", "pods", "events", "configmaps"
_LATE_RANK = 173
_BETWEEN_STARTS_S = 9
"""A job reports every one of its first steps, so all cannot begin at once."""


@dataclass(frozen=True)
class Load:
    cores: float
    writes_a_minute: float
    reviews_a_minute: float


@asynccontextmanager
async def cluster() -> AsyncIterator[tuple[Site, kube.Kube]]:
    with nodeless_cluster(cache_folder() / f"scale-{os.getpid()}") as site:
        api = await kube.Kube.connect(kubeconfig=str(site.kubectl.kubeconfig))
        try:
            yield site, api
        finally:
            await api.close()


async def converge_seconds(bare: bool) -> float:
    """From the start of its process, until every job has its objects and a status."""
    async with cluster() as (site, api):
        jobs = (job_manifest(f"job-{number}", 4, _TEMPLATE) for number in range(JOBS))
        await asyncio.gather(*(api.create(kube.TRAINING_JOBS, job) for job in jobs))
        version = (await api.list_all(kube.TRAINING_JOBS, "none"))["metadata"]["resourceVersion"]
        if bare:
            command = sys.executable, Path(__file__).with_name("bare_kopf.py")
            site.ledger.start("operator", command, {"KUBECONFIG": str(site.kubectl.kubeconfig)})
        else:
            LocalOperator(site).start(wait=False)
        began, done = time.monotonic(), set()
        async with asyncio.timeout(600):
            async for job, _ in api.watch(kube.TRAINING_JOBS, "", "", version):
                done |= {job["metadata"]["name"]} if "status" in job else set()
                if len(done) == JOBS:
                    break
        seconds = time.monotonic() - began
        if len(await api.names(kube.JOBS)) != JOBS:
            raise SystemExit("a job has a status, but not its objects")
        return seconds


async def load(site: Site, api: kube.Kube, agents: Agents, nodes: int, seconds: int) -> Load:
    async def api_calls() -> tuple[float, float]:
        page = (await api.download("/metrics", {})).decode()
        counts = {
            name: sum(
                total(page, "apiserver_request_total", resource=name, verb=verb)
                for verb in ("POST", "PUT", "PATCH", "DELETE")
            )
            for name in (*_WRITTEN, "tokenreviews")
        }
        return sum(counts[name] for name in _WRITTEN), counts["tokenreviews"]

    pid, calls_before = site.ledger.pid("operator"), await api_calls()
    began, cpu_before, turns = time.monotonic(), cpu_seconds(pid), agents.turns
    await asyncio.sleep(seconds)
    elapsed, cpu = time.monotonic() - began, cpu_seconds(pid) - cpu_before
    agents.check()
    print(f"{cpu / elapsed:.2f} cores and {peak_mib(pid):.0f} MiB", flush=True)
    if (share := (agents.turns - turns) * REPORT_PERIOD_S / (nodes * elapsed)) < 0.97:
        raise SystemExit(
            f"only {share:.0%} of the reports were taken, on {cpu / elapsed:.2f} cores"
        )
    calls = zip(await api_calls(), calls_before, strict=True)
    return Load(cpu / elapsed, *(60 * (after - before) / elapsed for after, before in calls))


async def seconds_to_find(api: kube.Kube, gang: Gang) -> float:
    gang.job.late_rank, began = _LATE_RANK, time.monotonic()
    while not (await api.get(kube.TRAINING_JOBS, "default", gang.name) or {})["status"]["findings"]:
        if time.monotonic() - began > 60:
            raise SystemExit("the late rank was not found")
        await asyncio.sleep(0.25)
    return time.monotonic() - began


async def check_verdicts(api: kube.Kube, gang: Gang) -> None:
    culprit = gang.members[_LATE_RANK // RANKS_A_NODE].node
    for job in map(
        TrainingJob.model_validate, (await api.list_all(kube.TRAINING_JOBS, ""))["items"]
    ):
        found = [(f.ranks, f.nodes) for f in (*job.status.findings, *job.status.past_findings)]
        faulty = job.metadata.name == gang.name
        expected = ("Degraded", [((_LATE_RANK,), (culprit,))]) if faulty else ("Healthy", [])
        if (job.status.health, found) != expected:
            raise SystemExit(f"{job.metadata.name} is {job.status.health}, with {found}")


async def fleet(nodes: int, job_nodes: int, warm_s: int, window_s: int) -> dict[str, float]:
    """Measured once every job is steady: when healthy, and then with one late rank."""
    async with cluster() as (site, api):
        operator = LocalOperator(site)
        operator.start()
        agents, pid = Agents(operator), site.ledger.pid("operator")
        empty_mib = peak_mib(pid)
        sizes = [min(job_nodes, nodes - first) for first in range(0, nodes, job_nodes)]
        gangs = [await start_gang(api, f"job-{n}", size, _TEMPLATE) for n, size in enumerate(sizes)]
        for gang in gangs:
            agents.start(gang)
            await asyncio.sleep(_BETWEEN_STARTS_S)
        print(f"{nodes} agents report to process {pid}", flush=True)
        samplers = [gang.job.sampler for gang in gangs]
        while any(each.is_alert or each.least_stride > 1 for each in samplers):  # noqa: ASYNC110
            await asyncio.sleep(1)
        await asyncio.sleep(warm_s)
        held_back = agents.held_back
        idle = await load(site, api, agents, nodes, window_s)
        incident, found_s = await asyncio.gather(
            load(site, api, agents, nodes, window_s), seconds_to_find(api, gangs[0])
        )
        await check_verdicts(api, gangs[0])
        await agents.stop()
        return {
            "operator_cores": max(idle.cores, incident.cores),
            "operator_rss_mib": peak_mib(pid),
            "operator_empty_mib": empty_mib,
            "reports_held_back": agents.held_back - held_back,
            "seconds_to_find": found_s,
            "idle_writes_a_minute": idle.writes_a_minute,
            "incident_writes_a_minute": incident.writes_a_minute,
            "token_reviews_a_minute": (idle.reviews_a_minute + incident.reviews_a_minute) / 2,
        }


async def agent(window_s: int) -> dict[str, float]:
    async with cluster() as (site, api):
        operator = LocalOperator(site)
        operator.start()
        gang = await start_gang(api, "chatty", 1, _TEMPLATE)
        return await agent_load(site, operator, gang.members[0], window_s)


async def measure(options: argparse.Namespace) -> dict[str, float]:
    figures: dict[str, float] = {}
    if "converge" in options.parts:
        times = [[await converge_seconds(bare) for bare in (True, False)] for _ in range(ROUNDS)]
        bare_s, own_s = map(median, zip(*times, strict=True))
        figures |= {"bare_kopf_s": bare_s, "converge_s": own_s}
        figures["converge_over_bare_kopf"] = own_s / bare_s
    shape = options.job_nodes, options.warm, options.window
    if "fleet" in options.parts:
        figures |= await fleet(options.nodes, *shape)
    if "tenth" in options.parts:
        tenth = await fleet(round(options.nodes / 10), *shape)
        figures |= {f"tenth_{name}": value for name, value in tenth.items()}
    if "agent" in options.parts:
        figures |= await agent(options.window)
    return {name: round(value, 3) for name, value in figures.items()}


def main() -> None:
    parts = ["converge", "fleet", "tenth", "agent"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--nodes", type=int, default=2048, help="the size of the cluster")
    parser.add_argument("--job-nodes", type=int, default=64, help="the size of each job")
    parser.add_argument("--warm", type=int, default=10, help="seconds to wait once steady")
    parser.add_argument("--window", type=int, default=64, help="seconds of each measurement")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    options = parser.parse_args()
    figures, nodes = uvloop.run(measure(options)), options.nodes
    title = (
        f"{JOBS} jobs; {nodes * RANKS_A_NODE:,} ranks on {nodes:,} simulated nodes; "
        f"one agent on {RANKS_A_NODE} x {RECORDS_A_SECOND} records a second"
    )
    rows = [("Figure", "Value"), *((name, f"{value:g}") for name, value in figures.items())]
    publish("scale", figures, title, rows)


if __name__ == "__main__":
    main()
