"""The demo with no cluster: four processes, followed from this one as `paceline run` does."""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from paceline.local.job import LocalJob, host_of
from paceline.local.monitor import PERIOD_S
from paceline_lab import paths
from paceline_lab.delays import DelayTable, both_ways
from paceline_lab.demo.run import STAGES, JobState, StepLog
from paceline_lab.demo.view import View
from paceline_lab.host import python_module, require_modules
from paceline_lab.janitor import Janitor
from paceline_lab.ledger import Ledger


class LocalTestbed:
    def __init__(self, ledger: Ledger, flags: Sequence[str], instrument: bool) -> None:
        self._ledger, self._job = ledger, LocalJob(ledger.folder, "pipeline")
        self._delays = ledger.folder / "delays.json"
        self.hosts = [host_of(rank).node for rank in range(STAGES)]
        self._environment = self._job.instrument(os.environ) if instrument else dict(os.environ)
        self._due = 0.0
        for rank in range(STAGES):
            self._start(rank, flags)
        self.log = StepLog(ledger.log(self.hosts[-1]))

    def observe(self) -> JobState:
        self._ledger.check_processes()  # nothing here restarts one
        local = self._job
        if time.monotonic() >= self._due:
            local.catch_up()
            self._due = time.monotonic() + PERIOD_S
        return JobState(local.job.status, tuple(local.remediations), tuple(local.events))

    def delay_link(self, stages: tuple[int, int], ms: float) -> None:
        table = DelayTable(self._delays)
        table.write(table.read() | both_ways(*stages, ms))

    def _start(self, rank: int, flags: Sequence[str]) -> None:
        environment = self._environment | {
            "RANK": str(rank),
            "WORLD_SIZE": str(STAGES),
            "OMP_NUM_THREADS": "1",
            "TMPDIR": str(self._ledger.folder),
        }
        launcher = [*python_module("paceline_lab.demo.launcher"), self._delays]
        command = [*launcher, paths.EXAMPLE / "train.py", "--steps=1000", *flags]
        self._ledger.start(self.hosts[rank], command, environment)


@contextmanager
def local_testbed(
    view: View, flags: Sequence[str] = (), instrument: bool = True
) -> Iterator[LocalTestbed]:
    require_modules("torch")
    view.introduce("in four local processes, with no cluster")
    ledger = Ledger.create(Path(tempfile.mkdtemp(prefix="paceline-demo-")))
    with Janitor(ledger.folder):
        view.tell("Starting the processes, joined by relays on the loopback interface.")
        yield LocalTestbed(ledger, flags, instrument)
