"""The ranks' side of the protocol: they follow directives, and send heartbeats and step records."""

from abc import ABC, abstractmethod
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from builders import NOW, training_job
from paceline.api import Remediation, TrainingJob
from paceline.api.job import JobPhase
from paceline.engine.in_memory import InMemoryJob
from paceline.engine.job import JobEngine
from paceline.telemetry.sources.base import Host
from paceline.wire.directive import CAPABILITIES, Directive
from paceline.wire.records import (
    DirectiveState,
    Heartbeat,
    Position,
    Progress,
    Refusal,
    StepRecord,
    Wait,
)
from paceline.wire.reports import PodReport

STEPS_TO_FORGET = 90
"""A fault that returns after so many is a new one."""


class RankStep(NamedTuple):
    """What one rank has measured in a step."""

    waits: tuple[Wait, ...]
    parts: dict
    """Its plug-ins' fields of the step record."""
    hidden_ms: float = 0.0
    """How much of its waits it has spent computing, as a GPU may."""
    cpu_wait_ms: float = 0.0


class SimulatedJob(InMemoryJob, ABC):
    def __init__(self, world_size, ranks_a_node=1):
        super().__init__(training_job({"phase": "Running"}, nodes=world_size // ranks_a_node))
        self.world_size, self.ranks_a_node = world_size, ranks_a_node
        self.capabilities = CAPABILITIES
        self.ignores_directives = False
        self.refusal = ""
        """Why the ranks turn down every remedy, if they do."""
        self.refuses_probes = False
        self.answers = [None] * world_size
        """What each rank says of the last request for a checkpoint."""
        self.faults_follow = False
        """Whether a restart on other nodes leaves the faults as they are."""

        self.now, self.step, self.step_ms = NOW, 0, 0.0
        self.directive = DirectiveState()
        self.followed, self.healths = [], []
        """Every directive that the ranks have switched to, and the job's health at every pass."""
        self._recorded = b""

    @abstractmethod
    def recover(self):
        """Ends every fault."""

    @abstractmethod
    def _switch_to(self, directive):
        """Carries out a directive's instructions, from the next step."""

    @abstractmethod
    def _run_step(self):
        """Sets `step_ms`, and returns a `RankStep` for each rank."""

    @property
    def status(self):
        return self.job.status

    @property
    def phases(self):
        return [remediation.phase for remediation in self.remediations]

    @property
    def story(self):
        return [event.reason for event in self.events]

    def condition(self, kind):
        return next(c for c in self.status.conditions if c.type == kind)

    def why_not(self, remedy):
        return self.status.availability(remedy).reason

    def run(self, steps):
        for _ in range(steps):
            self._train_one_step()
            self._settle()
        return self

    def run_unseen(self, steps):
        """With no pass of the engine, as when its agents report several steps at once."""
        for _ in range(steps):
            self._train_one_step()
        return self

    def run_for(self, seconds):
        until = self.now + timedelta(seconds=seconds)
        while self.now < until:
            self.run(1)
        return self

    def run_until(self, condition, limit=40):
        for _ in range(limit):
            if condition():
                return self
            self.run(1)
        raise AssertionError(f"not within {limit} steps; the story was {self.story}")

    def hang(self, seconds, behind=2):
        """One rank never comes to a collective, in which the others wait."""
        attempt = self.status.attempt
        for stalled_s in range(0, seconds, 5):
            self.now += timedelta(seconds=5)
            for rank in range(self.world_size):
                begun = self.step if rank == behind else self.step + 1
                progress = (Progress("world", "", begun, "all_reduce", 0),)
                stalled = {"stalled_s": stalled_s, "progress": progress, "blocked": rank != behind}
                self.report(rank, pulses=(self._heartbeat(rank, **stalled),))
            self._settle()
            if self.status.attempt != attempt:
                break
        return self

    def fall_silent(self, seconds):
        self.now += timedelta(seconds=seconds)
        self.reconcile()

    def restart_operator(self):
        """Only what is in Kubernetes objects survives."""
        self._recorded, self.engine = self.recording(), JobEngine()
        self.job = TrainingJob.model_validate(self.job.to_manifest())
        self.remediations = [Remediation.model_validate(r.to_manifest()) for r in self.remediations]
        self.reconcile()

    def annotate(self, key, value):
        metadata = self.job.metadata
        annotations = metadata.annotations | {key: value}
        self.job = self.job.replace(metadata=metadata.replace(annotations=annotations))

    def answer(self, **fields):
        """Approves or rejects whatever is proposed."""
        self.remediations = [
            r.replace(spec=r.spec.replace(**fields)) if r.phase == "Proposed" else r
            for r in self.remediations
        ]

    def reconcile(self):
        moved = super().reconcile(self.now)
        self.healths.append(self.status.health)
        if self.status.phase == "Restarting":
            self._start_attempt()
        return moved

    def report(self, rank, **telemetry):
        node = rank // self.ranks_a_node
        host = Host(f"pod-{node}", f"node-{node}")
        self.engine.ingest(PodReport(pod_uid="", **telemetry), (), host, self.now)

    def recording(self):
        self._recorded += b"".join(chunk.encode() for chunk in self.engine.recorder.drain())
        return self._recorded

    def _settle(self):
        while self.reconcile():
            pass

    def _start_attempt(self):
        if not self.faults_follow:
            self.recover()
        self.engine.reset()
        self.job = self.job.replace(status=self.status.replace(phase=JobPhase.RUNNING))
        self.published, self.step, self.directive = "", 0, DirectiveState()
        self._switch_to(Directive(job_uid="", attempt=0, generation=0))

    def _train_one_step(self):
        followed = len(self.followed)
        self._hear_directive()
        has_probed = any(each.probe and each.probe.links for each in self.followed[followed:])
        number, measured = self.step, self._run_step()
        self.now += timedelta(milliseconds=self.step_ms)
        self.step += 1
        ended_at = (Position("world", self.step),)
        if has_probed and "groups" in self.capabilities:  # the step is then left untimed
            for rank in range(self.world_size):
                self.report(rank, pulses=(self._heartbeat(rank, positions=ended_at),))
            return
        for rank, (waits, parts, hidden_ms, cpu_wait_ms) in enumerate(measured):
            record = StepRecord(
                step=number,
                step_ms=self.step_ms,
                directive=self.directive,
                capabilities=self.capabilities,
                **self._identity(rank),
                **parts,
            )
            heartbeat = self._heartbeat(
                rank,
                step_ms=self.step_ms,
                waits=waits,
                stall_ms=max(0, sum(wait.total_ms for wait in waits) - hidden_ms),
                cpu_wait_ms=cpu_wait_ms,
                positions=ended_at,
            )
            self.report(rank, records=(record,), pulses=(heartbeat,))

    def _hear_directive(self):
        asked = self.published and Directive.decode(self.published)
        if not asked or asked.generation <= self.directive.generation or self.ignores_directives:
            return
        reason = self.refusal if asked.lasting_instructions() else ""
        if self.refuses_probes and asked.probe:
            reason = "unfit: there is no room for a probe"
        if reason:
            refusal = Refusal(reason=reason, remediation=asked.remediation)
            self.directive = replace(self.directive, refusal=refusal)
            return
        self.directive = asked.in_force_from(self.step, self.directive)
        self.followed.append(asked)
        self._switch_to(asked)

    def _heartbeat(self, rank, **news):
        facts = {"pid": 7, "steps_done": self.step, "checkpoint": self.answers[rank]}
        return Heartbeat(**self._identity(rank), **facts, **news)

    def _identity(self, rank):
        return {"run": "0.0", "rank": rank, "world_size": self.world_size}
