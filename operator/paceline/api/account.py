"""What a job's status keeps of the policy's work: its decisions, and the time at stake."""

from datetime import datetime
from enum import StrEnum

from paceline.api.base import Model
from paceline.api.policy import RemedyName

SKIPPED, HELD = "Skipped", "Held"
NOT_TRIED = "Not tried: "


class Decision(Model):
    time: datetime
    """When it was taken."""
    action: str
    """`Skipped`, `Held`, or the phase that a Remediation entered."""
    remedy: RemedyName | None = None
    """The remedy, unless it is about all of them."""
    remediation: str | None = None
    """The Remediation, if one was made."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, in a sentence."""

    @property
    def why(self) -> str:
        """The message, to follow words that give the action."""
        return self.message.removeprefix(NOT_TRIED).removesuffix(".")


class Signal(StrEnum):
    STEP_TIMES = "StepTimes"
    INSPECTOR = "Inspector"
    PIPELINE = "Pipeline"
    BUCKETS = "Buckets"
    SAMPLES = "Samples"
    PATH_PROBES = "PathProbes"
    CHECKPOINTS = "Checkpoints"


class Answer(StrEnum):
    SERIES = "Series"
    EMPTY = "Empty"
    UNKNOWN = "Unknown"


class Reading(Model):
    name: str
    """The policy's query."""
    answer: Answer
    """`Unknown` for an error, a time-out or NaN."""
    detail: str = ""
    """The first series, or what went wrong."""


class TimeAccount(Model):
    as_of: datetime
    """When the totals were last brought up to date. They grow at the rates from then on."""
    lost_seconds: float = 0
    """What faults have cost, against the healthy step time. An estimate."""
    won_seconds: float = 0
    """What they would also have cost with no remedy. An estimate."""
    losing: float = 0
    """Seconds lost in each second."""
    winning: float = 0
    """Seconds won back in each second."""
    winning_until: datetime | None = None
    """When that ends, for a gain that can no longer be measured."""

    def at(self, now: datetime) -> "TimeAccount":
        def seconds(until: datetime) -> float:
            return max(0.0, (until - self.as_of).total_seconds())

        won_s = seconds(min(now, self.winning_until or now))
        return self.replace(
            as_of=now,
            lost_seconds=round(self.lost_seconds + self.losing * seconds(now), 1),
            won_seconds=round(self.won_seconds + self.winning * won_s, 1),
        )
