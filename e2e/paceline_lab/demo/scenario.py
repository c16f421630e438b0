"""The pipeline's scenario. Each act lasts until Paceline has done its part."""

import time
from collections.abc import Callable
from typing import Protocol

from paceline.api.diagnosis import Health
from paceline_lab.demo.run import DELAY_MS, JobState, Run, StepLog
from paceline_lab.demo.view import View
from paceline_lab.host import LabError, wait_until

_STEPS_TO_WATCH = 8
_POLL_S = 0.05


class Testbed(Protocol):
    """The example job, started under Paceline."""

    hosts: list[str]
    log: StepLog

    def observe(self) -> JobState:
        """The latest state. It is called many times a second."""

    def delay_link(self, stages: tuple[int, int], ms: float) -> None: ...


class Audience:
    """Keeps a run and its view up to date while the script waits."""

    def __init__(self, testbed: Testbed, view: View, run: Run) -> None:
        self._testbed, self._view, self._run = testbed, view, run

    def watch_until(self, what: str, condition: Callable[[], bool]) -> None:
        run = self._run

        def refresh() -> bool:
            run.steps += self._testbed.log.new_steps()
            run.job = self._testbed.observe()
            self._view.show(run)
            if failure := run.job.status.last_failure:
                raise LabError(f"the example job has failed. {failure}")
            return condition()

        wait_until(what, refresh, period_s=_POLL_S)

    def watch_steps(self, count: int) -> None:
        enough = self._run.current_step + count
        self.watch_until("more steps have run", lambda: self._run.current_step >= enough)

    def watch_job_become(self, health: Health) -> None:
        self.watch_until(f"the job is {health}", lambda: self._run.job.status.health is health)
        self.watch_steps(_STEPS_TO_WATCH)


def play(testbed: Testbed, view: View) -> Run:
    run = Run(testbed.hosts, view.script)
    audience = Audience(testbed, view, run)
    audience.watch_job_become(Health.HEALTHY)

    ends = " and ".join(run.hosts[stage] for stage in run.script.slow_link)
    view.tell_fault(f"Delaying every packet between {ends} by {DELAY_MS} ms. Paceline is not told.")
    run.fault_started_at, run.fault_began_in = time.monotonic(), run.current_step
    testbed.delay_link(run.script.slow_link, DELAY_MS)
    audience.watch_job_become(Health.MITIGATED)

    view.tell_fault("Ending the delay.")
    run.fault_ended_in = run.current_step
    testbed.delay_link(run.script.slow_link, 0)
    audience.watch_job_become(Health.HEALTHY)
    return run
