"""A job whose ranks are processes on this machine. One folder stands in for its pods' volumes."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from paceline.api.base import Metadata
from paceline.api.job import JobPhase, TrainingJob, TrainingJobSpec, TrainingJobStatus
from paceline.engine.in_memory import InMemoryJob
from paceline.library import copy_library
from paceline.lifelines import Lifelines
from paceline.tailing import FolderTail
from paceline.telemetry.codec import decode_heartbeat, decode_record
from paceline.telemetry.sources.base import Host
from paceline.wire import channels
from paceline.wire.records import Heartbeat, StepRecord
from paceline.wire.reports import PodReport

T = TypeVar("T")


class LocalJob(InMemoryJob):
    """Each rank counts as a host of its own, named `rank-N`."""

    def __init__(self, folder: Path, name: str = "local") -> None:
        job = TrainingJob(
            metadata=Metadata(name=name, uid="local"),
            spec=TrainingJobSpec(nodes=1),
            status=TrainingJobStatus(phase=JobPhase.RUNNING),
        )
        super().__init__(job)
        self.cluster_state = self.cluster_state.replace(spare_nodes=0)
        self.steps_done: dict[int, int] = {}
        """By rank, for those that have been heard."""
        self._folder, self._telemetry = folder, FolderTail(folder)
        self._lifelines = Lifelines(folder)
        self._directive = folder / "directive.json"
        self.variables = {
            channels.JOB_UID_ENV: job.metadata.uid,
            channels.ATTEMPT_ENV: str(job.status.attempt),
            channels.TELEMETRY_DIR_ENV: str(folder),
            channels.DIRECTIVE_FILE_ENV: str(self._directive),
        }

    def instrument(self, environment: Mapping[str, str]) -> dict[str, str]:
        """The environment in which a Python program joins this job without knowing of it."""
        copy_library(library := self._folder / "library")
        path = str(library / channels.BOOTSTRAP_FOLDER), environment.get("PYTHONPATH")
        return {**environment, **self.variables, "PYTHONPATH": os.pathsep.join(filter(None, path))}

    def catch_up(self) -> None:
        """Read the ranks' telemetry, decide, and tell them."""
        published = self.published
        self.listen()
        while self.reconcile(datetime.now(UTC)):
            pass
        if self.published != published:
            self.publish(self.published)

    def listen(self) -> None:
        now, blocks = datetime.now(UTC), list(self._telemetry.poll())
        records = defaultdict[int, list[StepRecord]](list)
        for record in _decoded(blocks, channels.STEPS_SUFFIX, decode_record):
            self._note_rank(record.rank, record.world_size, 0)
            records[record.rank].append(record)
        heartbeats = defaultdict[int, list[Heartbeat]](list)
        for heartbeat in _decoded(blocks, channels.PULSES_SUFFIX, decode_heartbeat):
            self._note_rank(heartbeat.rank, heartbeat.world_size, heartbeat.steps_done)
            heartbeats[heartbeat.rank].append(heartbeat)
        silent = self._lifelines.poll(heartbeats, time.monotonic())
        # A silent rank is reported too, as its node's agent would. That is how a frozen one shows.
        for rank in sorted(self.steps_done):
            report = PodReport(
                pod_uid="",
                records=tuple(records[rank]),
                pulses=tuple(heartbeats[rank]),
                gil_holders=(rank,) if rank in silent.gil_holders else (),
                gone_ranks=(rank,) if rank in silent.gone else (),
            )
            self.engine.ingest(report, (), host_of(rank), now)

    def publish(self, directive: str) -> None:
        draft = self._directive.with_suffix(".draft")
        draft.write_text(directive)
        draft.replace(self._directive)

    def _note_rank(self, rank: int, world_size: int, steps_done: int) -> None:
        self.steps_done[rank] = steps_done or self.steps_done.get(rank, 0)
        if world_size != self.job.spec.nodes:
            self.job = self.job.replace(spec=self.job.spec.replace(nodes=world_size))


def host_of(rank: int) -> Host:
    return Host(pod=f"rank-{rank}", node=f"rank-{rank}")


def _decoded(
    blocks: Iterable[tuple[str, bytes]], suffix: str, decode: Callable[[bytes], T]
) -> Iterator[T]:
    for name, block in blocks:
        for line in block.splitlines() if name.endswith(suffix) else ():
            with contextlib.suppress(ValueError):  # a full disk cuts a line short
                yield decode(line)
