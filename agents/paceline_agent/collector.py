"""Finds the training pods on this node, and keeps their records until they are delivered."""

import logging
from pathlib import Path

from paceline.telemetry.codec import decode_record
from paceline.telemetry.summary import summarize
from paceline.wire.channels import TELEMETRY_VOLUME
from paceline.wire.records import MAX_RECORD_BYTES, StepRecord
from paceline.wire.reports import Report
from paceline_agent.tailing import FolderTail

log = logging.getLogger(__name__)

_VOLUME = Path("volumes/kubernetes.io~empty-dir", TELEMETRY_VOLUME)
_MAX_LINES_A_POLL = 8192
_STEPS_KEPT_FOR_RETRY = 8


class PodRecords:
    def __init__(self, folder: Path) -> None:
        self._folder, self._tail = folder, FolderTail(folder)
        self._warned = False
        self.undelivered: list[StepRecord] = []

    def poll(self) -> None:
        self._forget_old_steps()
        for line in self._tail.poll()[-_MAX_LINES_A_POLL:]:
            try:
                if len(line) > MAX_RECORD_BYTES:
                    raise ValueError(f"a line is longer than {MAX_RECORD_BYTES} bytes")
                self.undelivered.append(decode_record(line))
            except ValueError as error:
                if not self._warned:
                    log.warning("Skipping unreadable records in %s: %s", self._folder, error)
                self._warned = True

    def _forget_old_steps(self) -> None:
        """What an absent operator has missed for long is of no use to it when it returns."""
        if self.undelivered:
            newest = self.undelivered[-1]
            self.undelivered = [
                record
                for record in self.undelivered[-_MAX_LINES_A_POLL:]
                if record.run == newest.run and record.step > newest.step - _STEPS_KEPT_FOR_RETRY
            ]


class Collector:
    def __init__(self, pods_folder: Path) -> None:
        self._pods_folder = pods_folder
        self._pods: dict[str, PodRecords] = {}

    def collect(self) -> Report:
        """Everything not yet delivered. A pod's identity is its folder's name, never its word."""
        self._pods = {
            pod.name: self._pods.get(pod.name) or PodRecords(pod / _VOLUME)
            for pod in self._pods_folder.iterdir()
            if _has_telemetry(pod)
        }
        for records in self._pods.values():
            records.poll()
        return summarize({uid: p.undelivered for uid, p in self._pods.items() if p.undelivered})

    def delivered(self) -> None:
        for records in self._pods.values():
            records.undelivered.clear()


def _has_telemetry(pod: Path) -> bool:
    try:
        return (pod / _VOLUME).is_dir()
    except PermissionError:
        return False
