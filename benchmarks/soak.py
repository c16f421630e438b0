"""The example job on the lab, through random faults, while parts of the cluster are killed."""

import argparse
import contextlib
import json
import os
import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import mean

import yaml

from paceline.api import Remediation, TrainingJob
from paceline.api.diagnosis import Finding, FindingKind, Health
from paceline.api.inquiry import OVERVIEW_ROUTE
from paceline.client.access import Operator
from paceline_lab import paths
from paceline_lab.cluster import faults, outages, startup
from paceline_lab.cluster.nodeless import total
from paceline_lab.cluster.site import Site
from paceline_lab.demo.run import STAGES, STEP_LINE
from paceline_lab.host import LabError, wait_until
from paceline_lab.install import NAMESPACE, install_paceline
from paceline_lab.janitor import Janitor
from paceline_lab.ledger import Ledger
from paceline_lab.tools import fetch_tools
from results import publish

_OUTAGE_S, _HOLD_S = 20, 25
_HANG_MS, _FLAT_MIB, _FAILOVER_S = 5000, 8, 20
_STATES = "Undetected", "Proposed", "Applying", "Verifying", "Active", "Withdrawn"
_STEPS_TIMED = 35

Culprit = tuple[FindingKind, tuple[str, ...]]


@dataclass
class Soak:
    site: Site
    hosts: list[str]
    dice: random.Random
    culprit: Culprit | None = None
    seen: set[object] = field(default_factory=set)
    wrong: list[Finding] = field(default_factory=list)
    faults: int = 0
    kills: int = 0
    failovers_s: list[float] = field(default_factory=list)
    deposed_writes: int = 0

    def episode(self) -> None:
        self._break_something()
        self._watch_for(self.dice.uniform(0, 15))
        self.dice.choice([self._kill_an_agent, self._kill_the_api_server])()
        self.kills += 1
        self.watch_until(
            f"{self.culprit} is named",
            lambda job: any((f.kind, f.nodes) == self.culprit for f in job.status.findings),
        )
        self._watch_for(_HOLD_S)
        faults.clear_delays(self.site)
        faults.slow_stage(self.site.kubectl, None, 1)
        self.watch_until("the job is healthy", lambda job: job.status.health is Health.HEALTHY)
        self.culprit = None
        self._watch_for(self.dice.uniform(5, 20))

    def repair(self, kill_in: str | None) -> float:
        """The seconds that a fixed run of steps takes from the start of one same fault."""
        one, other = self.hosts[1:3]
        self.culprit, known = (FindingKind.NETWORK, (one, other)), len(self._remediations())
        first, self.faults = len(self.steps()), self.faults + 1
        faults.delay(self.site, one, other, 60)
        for state in _STATES:
            if state == "Withdrawn":
                wait_until("the steps are done", lambda: len(self.steps()) > first + _STEPS_TIMED)
                faults.clear_delays(self.site)
            elif state != "Undetected":
                reached = partial(self._has_reached, state, known)
                wait_until(f"a Remediation is {state}", reached, period_s=0.1)
            if state == kill_in:
                self._kill_the_leader(state)
            if state == "Proposed":
                name, approval = (
                    self._remediations()[-1].metadata.name,
                    '{"spec": {"approved": true}}',
                )
                self.site.kubectl(
                    "patch", "remediation", name, "--type=merge", f"--patch={approval}"
                )
        self.watch_until("the job is healthy", lambda job: job.status.health is Health.HEALTHY)
        self.culprit = None
        self._watch_for(5)
        return sum(ms for _, ms in self.steps()[first : first + _STEPS_TIMED]) / 1000

    def watch_until(self, what: str, condition: Callable[[TrainingJob], bool]) -> None:
        def holds() -> bool:
            job = TrainingJob.model_validate(self.site.kubectl.get("trainingjob", "pipeline"))
            for finding in *job.status.findings, *job.status.past_findings:
                news = finding.nodes and finding.identity not in self.seen
                self.seen.add(finding.identity)
                if news and (finding.kind, finding.nodes) != self.culprit:
                    self.wrong.append(finding)
            return condition(job)

        wait_until(what, holds, timeout_s=180, period_s=2)

    def memory_mib(self) -> tuple[float, float]:
        """The operator's, and that of the larger of the agents that are never killed."""
        agents = (self._resident_mib(self._agent(host), 9417) for host in self.hosts[:2])
        return self._resident_mib(outages.leader(self.site), 8080), max(agents)

    def steps(self) -> list[tuple[int, float]]:
        """From the node's own copy of the log, as the script numbered and timed them."""
        logs = Path(f"/proc/{self.site.ledger.pid(self.hosts[-1])}/root/var/log/pods")
        (log,) = logs.glob("default_pipeline-*/trainer/*.log")
        printed = "\n".join(line.split(" ", 3)[-1] for line in log.read_text().splitlines())
        return [(int(number), float(ms)) for number, _, ms in STEP_LINE.findall(printed)]

    def _remediations(self) -> list[Remediation]:
        bodies = self.site.kubectl.items("remediations")
        return sorted(map(Remediation.model_validate, bodies), key=lambda r: r.number)

    def _has_reached(self, state: str, known: int) -> bool:
        return any(r.phase in _STATES[_STATES.index(state) :] for r in self._remediations()[known:])

    def _kill_the_leader(self, state: str) -> None:
        """It is frozen, as on a lost node, and thawed once the standby leads, to see if it acts."""
        site, system, old = (
            self.site,
            self.site.kubectl.within(NAMESPACE),
            outages.leader(self.site),
        )
        outages.signal_operator(site, old, signal.SIGSTOP)
        began, said = time.monotonic(), system("logs", old)
        self.kills += 1

        def new_leader_has_telemetry() -> bool:
            route = Operator(NAMESPACE, "paceline-operator").route(OVERVIEW_ROUTE)
            with contextlib.suppress(LabError):
                if outages.leader(site) != old:
                    overview = json.loads(
                        site.kubectl("get", f"--raw={route}", "--request-timeout=1s")
                    )
                    return any(overview["stepMs"].values())
            return False

        wait_until("the standby has taken over", new_leader_has_telemetry)
        self.failovers_s.append(time.monotonic() - began)
        outages.signal_operator(site, old, signal.SIGCONT)
        # Every write is logged with its Event, which is then lost unless the Lease is held.
        since = system("logs", old, "--follow").removeprefix(said)
        self.deposed_writes += since.count("INFO default/") - since.count("an Event was lost")
        print(f"Killed in {state}: {self.failovers_s[-1]:.1f} s to fail over", flush=True)
        system("delete", "pod", old, "--grace-period=1", "--wait=false")  # or it would back off

    def _break_something(self) -> None:
        if self.dice.random() < 2 / 3:
            link, ms = self.dice.randrange(STAGES - 1), self.dice.randint(50, 90)
            one, other = self.hosts[link : link + 2]
            self.culprit = FindingKind.NETWORK, (one, other)
            faults.delay(self.site, one, other, ms)
        else:
            self.culprit = FindingKind.COMPUTE, (host := self.dice.choice(self.hosts),)
            faults.slow_stage(self.site.kubectl, host, round(self.dice.uniform(1.5, 2), 2))
        self.faults += 1

    def _kill_an_agent(self) -> None:
        self._delete(self._agent(self.dice.choice(self.hosts[2:])))

    def _kill_the_api_server(self) -> None:
        outages.kill_api_server(self.site)
        time.sleep(_OUTAGE_S)
        outages.restart_api_server(self.site)

    def _watch_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.watch_until("time has passed", lambda _: time.monotonic() >= end)

    def _agent(self, node: str) -> str:
        filters = (
            "--selector=app.kubernetes.io/component=agent",
            f"--field-selector=spec.nodeName={node}",
        )
        (pod,) = self.site.kubectl.within(NAMESPACE).items("pods", *filters)
        return str(pod["metadata"]["name"])

    def _delete(self, pod: str) -> None:
        self.site.kubectl.within(NAMESPACE)("delete", "pod", pod, "--grace-period=1")

    def _resident_mib(self, pod: str, port: int) -> float:
        path = f"/api/v1/namespaces/{NAMESPACE}/pods/{pod}:{port}/proxy/metrics"
        return (
            total(self.site.kubectl("get", f"--raw={path}"), "process_resident_memory_bytes")
            / 2**20
        )


def start_job(site: Site) -> list[str]:
    """Returns each stage's node."""
    kubectl, running = site.kubectl, "--field-selector=status.phase=Running"
    for manifest in yaml.safe_load_all(kubectl("kustomize", paths.EXAMPLE)):
        if manifest["kind"] == "TrainingJob":
            manifest["spec"]["template"]["spec"]["containers"][0]["command"] += ["--steps=1000000"]
        kubectl.apply(manifest)
    site.wait_until("the job's pods run", lambda: len(kubectl.items("pods", running)) == STAGES)
    return [pod["spec"]["nodeName"] for pod in kubectl.items("pods")]


def measure(soak: Soak, minutes: float) -> dict[str, float]:
    """The leader is killed first, so that a leak in the last one has time to show."""

    def set_mode(mode: str) -> None:
        patch = json.dumps(
            {"spec": {"flapWindow": "0s", "remedies": {"replanPipeline": {"mode": mode}}}}
        )
        soak.site.kubectl("patch", "stragglerpolicy", "default", "--type=merge", f"--patch={patch}")

    soak.watch_until("the job is healthy", lambda job: job.status.health is Health.HEALTHY)
    began, memory = time.monotonic(), []
    set_mode("Approve")  # which holds a proposal long enough to kill the leader in that state
    before_s, *disturbed_s, after_s = map(soak.repair, (None, *_STATES, None))
    undisturbed_s, end = (before_s + after_s) / 2, time.monotonic() + 60 * minutes
    set_mode("Auto")
    while (left := (end - time.monotonic()) / (60 * minutes)) > 0:
        soak.episode()
        mib = soak.memory_mib()
        memory += [mib] if left < 0.8 else []
        print(f"{1 - left:4.0%}  operator {mib[0]:.1f} MiB, agent {mib[1]:.1f} MiB", flush=True)
    steps, kubectl = soak.steps(), soak.site.kubectl
    status = TrainingJob.model_validate(kubectl.get("trainingjob", "pipeline")).status
    remediations = map(Remediation.model_validate, kubectl.items("remediations"))
    return {
        "minutes": round((time.monotonic() - began) / 60, 1),
        "faults": soak.faults,
        "kills": soak.kills,
        "failover_seconds": round(max(soak.failovers_s), 1),
        "deposed_leader_writes": soak.deposed_writes,
        "undisturbed_repair_seconds": round(undisturbed_s, 1),
        "mean_seconds_lost_to_a_kill": round(mean(disturbed_s) - undisturbed_s, 1),
        "most_seconds_lost_to_a_kill": round(max(disturbed_s) - undisturbed_s, 1),
        "repairs": sum(bool(r.status and r.status.result) for r in remediations),
        "steps": len(steps),
        "steps_lost": steps[-1][0] + 1 - len({number for number, _ in steps}),
        "longest_step_ms": max(ms for _, ms in steps[1:]),
        "restarts": status.attempt - 1,
        "wrong_culprits": len(soak.wrong),
        "operator_mib": round(memory[-1][0], 1),
        "operator_growth_mib": round(memory[-1][0] - memory[0][0], 1),
        "agent_mib": round(memory[-1][1], 1),
        "agent_growth_mib": round(memory[-1][1] - memory[0][1], 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="of random faults and kills")
    parser.add_argument("--seed", type=int, default=0)
    options, site = parser.parse_args(), Site(paths.cache_folder() / f"soak-{os.getpid()}")
    startup.prepare_host(site.folder)
    fetch_tools(print)
    Ledger.create(site.folder)
    with Janitor(site.folder):
        startup.start_cluster(site)
        install_paceline(site.kubectl, "--set=operator.replicas=2")
        soak = Soak(site, start_job(site), random.Random(options.seed))
        try:
            figures = measure(soak, options.minutes)
        except LabError as error:
            raise SystemExit(f"{error}\n{site.kubectl('describe', 'trainingjobs')}") from None
    rows = [("Figure", "Value"), *((name, f"{value:g}") for name, value in figures.items())]
    publish("soak", figures, "Random faults and kills on the lab; operations are paced", rows)
    for finding in soak.wrong:
        print(f"Wrongly named at {finding.since}: {finding.place}. {finding.evidence}")
    limits = {"steps_lost": 0, "restarts": 0, "wrong_culprits": 0, "longest_step_ms": _HANG_MS}
    limits |= {"operator_growth_mib": _FLAT_MIB, "agent_growth_mib": _FLAT_MIB}
    limits |= {"failover_seconds": _FAILOVER_S, "deposed_leader_writes": 0}
    if broken := [name for name, limit in limits.items() if figures[name] > limit]:
        raise SystemExit(f"over its limit: {', '.join(broken)}")


if __name__ == "__main__":
    main()
