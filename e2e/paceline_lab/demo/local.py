"""The demo with no cluster: four processes, and the operator's own loop run in this one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from paceline.actuators.directive import next_directive
from paceline.api.base import Metadata, Notice
from paceline.api.job import JobPhase, TrainingJob, TrainingJobSpec, TrainingJobStatus
from paceline.api.policy import StragglerPolicySpec
from paceline.api.remediation import Remediation
from paceline.policy.assessment import assess
from paceline.policy.story import job_notices, remediation_notice
from paceline.telemetry.codec import decode_record
from paceline.telemetry.history import History, Host
from paceline.wire import channels
from paceline_agent.tailing import FolderTail
from paceline_lab import paths
from paceline_lab.delays import DelayTable, both_ways
from paceline_lab.demo.run import STAGES, JobState, StepLog
from paceline_lab.demo.view import View
from paceline_lab.host import python_module, require_modules
from paceline_lab.janitor import Janitor
from paceline_lab.ledger import Ledger


class LocalTestbed:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._job = TrainingJob(
            metadata=Metadata(name="pipeline", uid="local"),
            spec=TrainingJobSpec(nodes=STAGES, template={}),
            status=TrainingJobStatus(phase=JobPhase.RUNNING),
        )
        self._remediations: tuple[Remediation, ...] = ()
        self._notices: list[Notice] = []
        self._history, self._telemetry = History(), FolderTail(ledger.folder)
        self._directive = ledger.folder / "directive.json"
        self._directive.touch()
        self._delays = ledger.folder / "delays.json"

        self.hosts = [f"rank-{rank}" for rank in range(STAGES)]
        for rank in range(STAGES):
            self._start(rank)
        self.log = StepLog(ledger.log(self.hosts[-1]))

    def observe(self) -> JobState:
        self._ledger.check_processes()  # nothing here restarts one
        now, stepped = datetime.now(UTC), False
        for record in map(decode_record, b"".join(self._telemetry.poll().values()).splitlines()):
            name = self.hosts[record.rank]
            stepped |= self._history.add(record, Host(pod=name, node=name), now)
        # In a cluster, each write wakes the operator for another turn.
        while stepped and self._turn(now):
            pass
        return JobState(self._job.status, self._remediations, tuple(self._notices))

    def delay_link(self, stages: tuple[int, int], ms: float) -> None:
        DelayTable(self._delays).write(both_ways(*stages, ms))

    def _turn(self, now: datetime) -> bool:
        """Whether any remediation has moved."""
        window, before = self._history.window(now), self._remediations
        outcome = assess(self._job, window, StragglerPolicySpec(), before, now)
        self._notices += job_notices(self._job.status, outcome.status)
        self._notices += (remediation_notice(r) for r in outcome.remediations if r not in before)
        self._job = self._job.replace(status=outcome.status)
        self._remediations = (*outcome.remediations, *filter(None, [outcome.proposed]))

        published, latest = self._directive.read_text(), window.steps[-1] if window else None
        if directive := next_directive(self._job, self._remediations, published, latest):
            draft = self._directive.with_suffix(".draft")
            draft.write_text(directive.encode())
            draft.replace(self._directive)
        return self._remediations != before

    def _start(self, rank: int) -> None:
        folder = self._ledger.folder
        environment = os.environ | {
            "RANK": str(rank),
            "WORLD_SIZE": str(STAGES),
            "OMP_NUM_THREADS": "1",
            "TMPDIR": str(folder),
            channels.JOB_UID_ENV: self._job.metadata.uid,
            channels.ATTEMPT_ENV: str(self._job.status.attempt),
            channels.TELEMETRY_DIR_ENV: str(folder),
            channels.DIRECTIVE_FILE_ENV: str(self._directive),
        }
        launcher = [*python_module("paceline_lab.demo.launcher"), self._delays]
        command = [*launcher, paths.EXAMPLE / "train.py", "--steps=1000"]
        self._ledger.start(self.hosts[rank], command, environment)


@contextmanager
def local_testbed(view: View) -> Iterator[LocalTestbed]:
    require_modules("torch")
    view.introduce("in four local processes, with no cluster")
    ledger = Ledger.create(Path(tempfile.mkdtemp(prefix="paceline-demo-")))
    with Janitor(ledger.folder):
        view.tell("Starting the processes, joined by relays on the loopback interface.")
        yield LocalTestbed(ledger)
