"""Replays each source under each policy, and collects what there is to say."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from paceline.analysis.errors import AnalysisError
from paceline.analysis.replay.policy_file import read_policies
from paceline.analysis.replay.sources import Source
from paceline.analysis.report import OfflineFinding
from paceline.api.job import TrainingJob
from paceline.api.policy import DEFAULT_POLICY, StragglerPolicySpec
from paceline.api.remediation import Proposal
from paceline.engine.replay import Candidate, Episode, Replay, play
from paceline.recording.entries import RecordingError

ESTIMATES = "Gains are estimates: a recording cannot show what another action would have done."
_AS_RECORDED = "as recorded"


@dataclass
class Trial:
    """One policy, and what it made of each source."""

    label: str
    candidate: Candidate | None = None
    replays: list[Replay] = field(default_factory=list)

    @property
    def matches_live(self) -> bool | None:
        """None unless it ran on the live inputs throughout."""
        if any(replay.differs_at for replay in self.replays):
            return False
        return None if any(replay.dry_run for replay in self.replays) else True

    def to_json(self) -> dict[str, Any]:
        return {
            "policy": self.label,
            "matches_live": self.matches_live,
            "findings": [
                _finding(episode, replay) for replay in self.replays for episode in episodes(replay)
            ],
            "decisions": [
                decision.model_dump(mode="json") | {"job": replay.job, "predicted_gain": gain(plan)}
                for replay in self.replays
                for decision, plan in replay.decisions
            ],
        }


def trial_of(file: Path | None, notices: list[str]) -> Trial:
    """With no file, of the policy that ran. Logs have none, and get the default."""
    if file is None:
        return Trial(_AS_RECORDED)
    policies = read_policies(file)

    def candidate(job: TrainingJob) -> StragglerPolicySpec | None:
        name = next(n for n in (job.policy, DEFAULT_POLICY, *policies) if n in policies)
        if len(policies) > 1:
            notices.append(f"{file} holds {len(policies)} policies, of which {name} is used")
        if (namespace := job.metadata.namespace) and not policies[name].admits(namespace):
            notices.append(f"{name} is not for the namespace {namespace}, so it only observes")
            return None
        return policies[name]

    return Trial(file.name, candidate)


def replay(sources: Sequence[Source], trials: Sequence[Trial], notices: list[str]) -> None:
    for source in sources:
        try:
            replays = play(source.entries, [trial.candidate for trial in trials])
        except RecordingError as error:
            raise AnalysisError(f"{source.name}: {error}") from None
        except ValidationError as error:
            raise AnalysisError(f"{source.name}: it holds a damaged {error.title}") from None
        if replays[0].first_pass is None:
            raise AnalysisError(f"{source.name}: it ends before the operator's first look")
        for trial, replay in zip(trials, replays, strict=True):
            trial.replays.append(replay)
            notices += _caveats(replay)
    for trial in trials:
        if not trial.candidate and all(replay.dry_run for replay in trial.replays):
            trial.label = DEFAULT_POLICY


def to_json(trials: Sequence[Trial], notices: list[str]) -> dict[str, Any]:
    first, *second = trials
    against = {"against": second[0].to_json()} if second else {}
    return first.to_json() | against | {"notices": notices, "note": ESTIMATES}


def episodes(replay: Replay) -> list[Episode]:
    return sorted(replay.episodes.values(), key=lambda episode: episode.finding.since)


def gain(proposal: Proposal | None) -> float | None:
    """The share of a step that it should win back."""
    if proposal and proposal.degraded_step_ms and proposal.predicted_step_ms:
        return round(1 - proposal.predicted_step_ms / proposal.degraded_step_ms, 3)
    return None


def _caveats(replay: Replay) -> Iterator[str]:
    if replay.differs_at:
        yield (
            f"{replay.job}: the outcome differs from the live one at {replay.differs_at:%H:%M:%S}. "
            "Was it recorded by another version of Paceline?"
        )
    for guard in sorted(replay.unrecorded_guards):
        yield f"the guard {guard} was not recorded, so it cannot be evaluated and holds all actions"


def _finding(episode: Episode, replay: Replay) -> dict[str, Any]:
    finding = episode.finding
    as_in_analyze = OfflineFinding(
        kind=finding.kind,
        hosts=finding.nodes,
        pids=episode.pids,
        likely=bool(finding.likely),
        loss=finding.loss,
        cost_ms=float(finding.cost_ms or 0),
        evidence=finding.evidence,
        attempt=episode.attempt,
        first_step=finding.first_step,
        last_step=finding.last_step,
        started_at=_time(finding.began),
        ended=episode.ended,
    )
    after_ms = finding.found_after_ms
    return asdict(as_in_analyze) | {
        "job": replay.job,
        **finding.model_dump(mode="json", include={"pods", "ranks", "stages", "path", "port"}),
        "found_at": _time(finding.since),
        "time_to_detect_s": None if after_ms is None else after_ms / 1000,
    }


def _time(time: datetime) -> str:
    return time.isoformat(timespec="milliseconds")
