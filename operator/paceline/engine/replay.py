"""Runs the engine over a recording's entries.

Under the policy that ran, every input is as it was live, and so is every decision. Under another,
it is a dry run: the job keeps a status and Remediations of its own, while its telemetry stays
what was recorded.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from paceline.api.account import Answer, Decision, Reading
from paceline.api.diagnosis import Finding
from paceline.api.job import REVERT_ANNOTATION, TrainingJob
from paceline.api.policy import StragglerPolicySpec
from paceline.api.remediation import Proposal, Remediation
from paceline.engine.job import Outcome, Snapshot, decide
from paceline.policy.inputs import ClusterState, JobInputs
from paceline.recording import entries, format_v1
from paceline.recording.inputs import Settings, Stored, from_setting, from_state
from paceline.telemetry.store import Telemetry, TelemetryStore

Candidate = Callable[[TrainingJob], StragglerPolicySpec | None]
"""The policy to try on a job. None leaves the job only observed."""

_NOT_RECORDED = "the recording holds no answer to its query"
_MOST_PASSES_AT_ONCE = 8


@dataclass
class Episode:
    """One fault, from when it was found."""

    finding: Finding
    attempt: int
    pids: tuple[int, ...]
    ended: bool


@dataclass
class Replay:
    """What one policy made of one recording."""

    job: str = ""
    episodes: dict[object, Episode] = field(default_factory=dict)
    decisions: list[tuple[Decision, Proposal | None]] = field(default_factory=list)
    dry_run: bool = False
    differs_at: datetime | None = None
    """The first pass that had the live inputs, and not the live outcome."""
    first_pass: datetime | None = None
    last_pass: datetime | None = None
    unrecorded_guards: set[str] = field(default_factory=set)


def play(
    recording: Iterable[format_v1.Entry], candidates: Sequence[Candidate | None]
) -> list[Replay]:
    """A replay for each candidate. None stands for the policy that ran, edits included."""
    players = [_Player(candidate) for candidate in candidates]
    store = TelemetryStore()
    for entry in recording:
        match entry:
            case format_v1.Reported():
                store.add(store.summed(entries.from_reported(entry))[0])
            case format_v1.Stepped():
                store.steps.adopt(entries.from_stepped(entry))
            case format_v1.Turn():
                telemetry = store.view(players[0].pods, entry.at)
                for player in players:
                    player.reconcile(telemetry, entry.at)
            case format_v1.Outcome():
                for player in players:
                    player.compare(entry)
            case format_v1.State():
                for player in players:
                    player.take_state(from_state(entry))
            case format_v1.Setting():
                for player in players:
                    player.take_setting(from_setting(entry))
            case format_v1.Memory():
                store = entries.from_memory(entry)
    return [player.replay for player in players]


class _Player:
    def __init__(self, candidate: Candidate | None) -> None:
        self.replay, self._candidate = Replay(), candidate
        self._stored: Stored | None = None
        self._settings: Settings | None = None
        self._readings: dict[str, Reading] = {}
        self._spare_nodes: int | None = None
        self._unconfirmed: format_v1.Outcome | None = None

    @property
    def pods(self) -> int:
        return self._state[0].pods

    @property
    def _state(self) -> Stored:
        if not self._stored:
            raise entries.RecordingError("it does not begin with the job's state")
        return self._stored

    def take_state(self, recorded: Stored) -> None:
        metadata = recorded[0].metadata
        if self._stored and self._stored[0].metadata.uid != metadata.uid:
            raise entries.RecordingError("it goes on with another job. Give each job a file")
        self.replay.job = "/".join(filter(None, (metadata.namespace, metadata.name)))
        if self.replay.dry_run:
            recorded = _in_step_with(recorded, self._state)
        elif self._stored:
            recorded = _in_own_words(recorded, self._stored)
        self._stored = recorded

    def take_setting(self, recorded: Settings) -> None:
        ran, placement, cluster = recorded
        policy = self._candidate(self._state[0]) if self._candidate else ran
        self._readings |= cluster.guards
        if cluster.spare_nodes is not None:
            self._spare_nodes = cluster.spare_nodes
        if not self.replay.dry_run and (policy != ran or cluster.rehearsal):
            self.replay.dry_run, self._unconfirmed = True, None
            self._stored = _in_step_with(self._state, self._state)
        if self.replay.dry_run:
            cluster = self._for_dry_run(cluster, policy, ran)
        self._settings = policy, placement, cluster

    def reconcile(self, telemetry: Telemetry, now: datetime) -> None:
        replay = self.replay
        if self._unconfirmed:
            replay.differs_at = replay.differs_at or replay.last_pass
        replay.first_pass, replay.last_pass, self._unconfirmed = replay.first_pass or now, now, None
        # Live, a Remediation that moves wakes the operator again. A dry run lacks those passes.
        for _ in range(_MOST_PASSES_AT_ONCE if replay.dry_run else 1):
            before = self._state[1]
            self._decide(telemetry, now)
            if self._state[1] == before:
                break

    def compare(self, live: format_v1.Outcome) -> None:
        if not self.replay.dry_run and _unworded(self._unconfirmed) != _unworded(live):
            self.replay.differs_at = self.replay.differs_at or self.replay.last_pass
        self._unconfirmed = None

    def _decide(self, telemetry: Telemetry, now: datetime) -> None:
        if not self._settings:
            raise entries.RecordingError("it does not begin with the job's policy")
        (job, remediations), (policy, placement, cluster) = self._state, self._settings
        inputs = JobInputs(
            job=job, remediations=remediations, policy=policy, placement=placement, cluster=cluster
        )
        outcome = decide(Snapshot(inputs, telemetry, now))
        self._note(outcome, telemetry)
        if not self.replay.dry_run:
            findings = job.status.findings, outcome.job.status.findings
            self._unconfirmed = entries.to_outcome(*findings, outcome.decisions)
        self._stored = outcome.job, outcome.kept

    def _note(self, outcome: Outcome, telemetry: Telemetry) -> None:
        status, episodes = outcome.job.status, self.replay.episodes
        if outcome.decisions:
            proposals = {r.metadata.name: r.spec.proposal for r in outcome.remediations}
            self.replay.decisions += (
                (made, proposals.get(made.remediation or "")) for made in outcome.decisions
            )
        for episode in episodes.values():
            episode.ended = True
        for finding in (*status.past_findings, *status.findings):
            key, ended = (status.attempt, finding.identity), finding not in status.findings
            pids = episodes[key].pids if key in episodes else _pids(finding, telemetry)
            if finding.pods:  # it may have been found with no place
                unplaced = finding.replace(pods=(), stages=())
                if unplaced.identity not in {
                    f.identity for f in (*status.past_findings, *status.findings)
                }:
                    episodes.pop((status.attempt, unplaced.identity), None)
            episodes[key] = Episode(finding, status.attempt, pids, ended)

    def _for_dry_run(
        self,
        recorded: ClusterState,
        policy: StragglerPolicySpec | None,
        ran: StragglerPolicySpec | None,
    ) -> ClusterState:
        """Where the operator had no cause to look, the last that it saw stands in."""
        guards, asked = dict(self._readings), {guard.query for guard in ran.guards} if ran else ()
        for guard in policy.guards if policy else ():
            if guard.query not in asked and guard.query not in guards:
                self.replay.unrecorded_guards.add(guard.name)
                unknown = Reading(name=guard.name, answer=Answer.UNKNOWN, detail=_NOT_RECORDED)
                guards[guard.query] = unknown
        spares = self.pods if self._spare_nodes is None else self._spare_nodes
        return recorded.replace(guards=guards, spare_nodes=spares, rehearsal=True)


def _in_step_with(recorded: Stored, own: Stored) -> Stored:
    """A dry run follows the job's own life, and what people said of each remedy."""
    (job, live_remediations), (own_job, remediations) = recorded, own
    live, status = job.status, own_job.status
    if status.attempt != live.attempt or live.is_requeued:
        status = status.afresh()
    conditions = {c.type: c for c in status.conditions}
    conditions |= {c.type: c for c in live.conditions if c.type == "Running"}
    status = status.replace(
        phase=live.phase,
        restarts=live.restarts,
        interruptions=live.interruptions,
        evacuations=live.evacuations,
        attachment=live.attachment,
        conditions=tuple(conditions.values()),
    )
    live_ones = {r.spec.remedy: r for r in live_remediations if not r.phase.ended}

    def as_answered(remediation: Remediation) -> Remediation:
        if remediation.phase.ended or not (twin := live_ones.get(remediation.spec.remedy)):
            return remediation
        rejected = twin.spec.rejected or twin.metadata.name in job.reverts
        spec = remediation.spec.replace(approved=twin.spec.approved, rejected=rejected)
        return remediation.replace(spec=spec)

    # The annotation names the live Remediations, whose numbers are not the dry run's.
    orders = {k: v for k, v in job.metadata.annotations.items() if k != REVERT_ANNOTATION}
    followed = job.replace(metadata=job.metadata.replace(annotations=orders), status=status)
    return followed, tuple(map(as_answered, remediations))


def _in_own_words(recorded: Stored, own: Stored) -> Stored:
    """Another release's reason for passing over a remedy would look like a new one."""
    (job, remediations), ours = recorded, own[0].status
    remedies = (
        mine if (mine := ours.availability(each.name)) and mine.reason and each.reason else each
        for each in job.status.remedies
    )
    return job.replace(status=job.status.replace(remedies=tuple(remedies))), remediations


def _unworded(outcome: format_v1.Outcome | None) -> object:
    """A later release may put the same decision in other words, or date a fault more exactly."""
    if not outcome:
        return None
    decisions = [made | {"message": ""} for made in outcome.decisions]
    return decisions, [
        finding | {"evidence": "", "foundAfterMs": 0} for finding in outcome.findings
    ]


def _pids(finding: Finding, telemetry: Telemetry) -> tuple[int, ...]:
    return tuple(telemetry.pids[rank] for rank in finding.ranks if rank in telemetry.pids)
