"""Keeps a driver at one plan: reads it back, and applies it again for as long as it differs."""

import time
from dataclasses import dataclass

from paceline.api.paths import PathPlan
from paceline.drivers.base import DriverError, PathDriver
from paceline.wire.paths import Misconfiguration


@dataclass(frozen=True)
class Progress:
    in_force: bool
    problem: Misconfiguration | None = None


class Rollout:
    def __init__(self, driver: PathDriver) -> None:
        self.driver = driver
        self._plan: PathPlan | None = None
        self._progress, self._due = Progress(in_force=False), 0.0

    async def advance(self, plan: PathPlan) -> Progress:
        if plan != self._plan or time.monotonic() >= self._due:
            self._plan, self._progress = plan, await self._attempt(plan)
            pause_s = self.driver.recheck_s / (1 if self._progress.in_force else 3)
            self._due = time.monotonic() + pause_s
        return self._progress

    async def _attempt(self, plan: PathPlan) -> Progress:
        try:
            if await self.driver.in_force(plan):
                return Progress(in_force=True)
        except DriverError as error:
            # A device that cannot be read must not keep the others from being restored.
            if not plan.empty or not plan.generation:
                return Progress(in_force=False, problem=error.problem)
        try:
            await self.driver.apply(plan)
            return Progress(await self.driver.in_force(plan))
        except DriverError as error:
            return Progress(in_force=False, problem=error.problem)
