"""The jobs of `bench-routes`. They run one after another on one lab, through the operator."""

import itertools
import json
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from pydantic.alias_generators import to_camel
from rich.console import Console

from paceline.api.diagnosis import Health
from paceline.api.policy import RemedyName
from paceline.api.remediation import Remediation, RemediationPhase
from paceline_lab import paths
from paceline_lab.cluster import faults
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import SPINES
from paceline_lab.demo.on_cluster import ClusterTestbed, demo_cluster, start_job
from paceline_lab.demo.run import Run
from paceline_lab.demo.scenario import Audience
from paceline_lab.demo.script import MULTIPATH, SPINE_MEGABITS, Script
from paceline_lab.demo.view import View
from paceline_lab.frameworks import add_framework
from paceline_lab.host import wait_until

_SETTLING_STEPS = 12
_PATIENCE_S = 60


@dataclass(frozen=True)
class Workload:
    """An unmodified training script."""

    script: Script
    flags: Sequence[str] = ()


def _parallel_job(*flags: str, packages: str | None = None) -> Workload:
    script = replace(MULTIPATH, example=paths.FRAMEWORK_TESTS)
    if packages:
        script = replace(script, prepare=partial(add_framework, packages))
    return Workload(script, flags)


DDP = Workload(MULTIPATH)
FSDP2 = Workload(MULTIPATH, ["--fsdp"])
HOOKED_DDP = _parallel_job("hooked-ddp")
FSDP1 = _parallel_job("fsdp1")
ZERO = _parallel_job("zero-2", packages="deepspeed")
MEGATRON = _parallel_job("megatron", packages="megatron")
STEADY_DDP = _parallel_job("ddp", "--compute-ms=250")
"""Its steps are as long as the example's, with less of the CPU work that makes those vary."""


class Commentary(View):
    """The demo's story, without its chart."""

    def __init__(self, script: Script = MULTIPATH) -> None:
        super().__init__(Console(highlight=False, width=100), script)

    def show(self, run: Run) -> None:
        self.tell_events(run)


class Job:
    """A running job. Its steps are those that the script has timed and printed."""

    def __init__(self, testbed: ClusterTestbed, view: View) -> None:
        self.site = testbed.site
        self.nodes = [faults.node_named(host) for host in testbed.hosts]
        """By rank."""
        self.tell = view.tell
        self._log = testbed.log
        self._run = Run(testbed.hosts, view.script)
        self._audience = Audience(testbed, view, self._run)

    @property
    def current_step(self) -> int:
        self._run.steps += self._log.new_steps()
        return self._run.current_step

    @property
    def remediations(self) -> Sequence[Remediation]:
        return self._run.job.remediations

    def next_steps(self, count: int) -> list[float]:
        """The times of the steps after the one under way, in ms.

        It reads only the log meanwhile, since kubectl would take CPU from the job.
        """
        first = self.current_step + 1
        last = first + count - 1
        for number in range(first, last + 1):
            self._wait_for_step(number)
        return [step.ms for step in self._run.steps if first <= step.number <= last]

    def step_ms(self, count: int) -> float:
        return median(self.next_steps(count))

    def wait_for_health(self) -> None:
        def is_healthy() -> bool:
            status = self._run.job.status
            return status.health is Health.HEALTHY and not status.remedy

        self._audience.watch_until("the job is healthy", is_healthy)
        self.next_steps(_SETTLING_STEPS)

    def wait_for_repair(self) -> Remediation | None:
        """The first new remedy that the operator verifies. None if there is none in a minute."""
        known = {remediation.metadata.name for remediation in self.remediations}
        deadline = time.monotonic() + _PATIENCE_S

        def verified() -> Remediation | None:
            new = (each for each in self.remediations if each.metadata.name not in known)
            return next((each for each in new if each.phase is RemediationPhase.ACTIVE), None)

        self._wait_for(lambda: bool(verified()) or time.monotonic() > deadline)
        return verified()

    def tell_events(self) -> None:
        """The audience's reading of the cluster is one behind, so it takes a while."""
        self._audience.watch_steps(1)

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        self._audience.watch_until("the operator has acted", condition)

    def _wait_for_step(self, number: int) -> None:
        wait_until(f"step {number} has ended", lambda: self.current_step > number, period_s=0.05)


class Lab:
    def __init__(self, site: Site) -> None:
        self.site = site
        self._numbers = itertools.count(1)

    @contextmanager
    def job(self, workload: Workload, *, stock: bool = False) -> Iterator[Job]:
        """Yields once its pods run, which is seconds before its script has imported torch."""
        view = Commentary(workload.script)
        namespace = f"job-{next(self._numbers)}"
        try:
            testbed = start_job(
                self.site,
                view,
                namespace,
                workload.flags,
                edit=lambda spec: spec.update(instrument=not stock),
            )
            yield Job(testbed, view)
        finally:
            self.heal()
            self.site.ledger.kill(namespace)
            kubectl = self.site.kubectl.within(namespace)
            kubectl("delete", "trainingjobs", "--all", "--cascade=foreground")
            kubectl("delete", "noderecords", "--all")  # or later jobs would avoid these nodes

    def heal(self) -> None:
        faults.clear_node_throttles(self.site)
        for spine in SPINES:
            faults.throttle_spine(self.site, spine, SPINE_MEGABITS)

    def turn_off(self, remedies: Collection[RemedyName]) -> None:
        """Gives the default policy these remedies as `Off`, and all else its default."""
        modes = {to_camel(remedy.name.lower()): {"mode": "Off"} for remedy in remedies}
        patch = [{"op": "add", "path": "/spec", "value": {"remedies": modes}}]
        flags = "--type=json", f"--patch={json.dumps(patch)}"
        self.site.kubectl("patch", "stragglerpolicy", "default", *flags)


@contextmanager
def running_lab() -> Iterator[Lab]:
    with demo_cluster(Commentary()) as site:
        yield Lab(site)
