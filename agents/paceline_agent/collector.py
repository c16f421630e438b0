"""Finds the training pods on this node, and keeps their telemetry until it is delivered."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from paceline.tailing import FolderTail
from paceline.telemetry.codec import decode_heartbeat, decode_record
from paceline.telemetry.nccl.json_lines import LogDecoder
from paceline.telemetry.nccl.operations import count, merge
from paceline.telemetry.summary import PodTelemetry, summarize
from paceline.wire import channels
from paceline.wire.paths import PathReport
from paceline.wire.records import MAX_RECORD_BYTES
from paceline.wire.reports import NicAnomaly, Report
from paceline_agent import metrics

log = logging.getLogger(__name__)
T = TypeVar("T")

_VOLUME = Path("volumes/kubernetes.io~empty-dir", channels.TELEMETRY_VOLUME)
_MAX_LINES_A_POLL = 8192
_MAX_STREAMS = 4096
_STEPS_KEPT_FOR_RETRY = 8


class PodReader:
    def __init__(self, folder: Path) -> None:
        self._folder, self._tail = folder, FolderTail(folder)
        self._decoders: dict[str, LogDecoder] = {}
        self._warned = False
        self.undelivered = PodTelemetry()

    def poll(self) -> None:
        self._forget_old_news()
        pending, blocks = self.undelivered, self._tail.poll()
        self._decoders = {name: self._decoders.get(name) or LogDecoder() for name in blocks}
        for name, block in blocks.items():
            if name.endswith(channels.STEPS_SUFFIX):
                pending.records += self._decoded(block, decode_record)
            elif name.endswith(channels.PULSES_SUFFIX):
                pending.heartbeats += self._decoded(block, decode_heartbeat)
            elif len(pending.operations) < _MAX_STREAMS:
                decoder = self._decoders[name]
                operations = decoder.decode(block)
                pending.operations = merge([pending.operations, operations])
                metrics.LINES.labels("used").inc(count(operations))
                for reason, lines in (+decoder.skipped).items():
                    self._skip(lines, reason)
                decoder.skipped.clear()

    def _decoded(self, block: bytes, decode: Callable[[bytes], T]) -> Iterator[T]:
        for line in block.splitlines()[-_MAX_LINES_A_POLL:]:
            try:
                if len(line) > MAX_RECORD_BYTES:
                    raise ValueError(f"a line is longer than {MAX_RECORD_BYTES} bytes")
                yield decode(line)
                metrics.LINES.labels("used").inc()
            except ValueError as error:
                self._skip(1, str(error))

    def _skip(self, lines: int, reason: str) -> None:
        metrics.LINES.labels("skipped").inc(lines)
        if not self._warned:
            log.warning("Skipping unusable lines in %s: %s", self._folder, reason)
        self._warned = True

    def _forget_old_news(self) -> None:
        """What an absent operator has missed for long is of no use to it when it returns.

        Old heartbeats would even pass for signs of life.
        """
        records = self.undelivered.records[-_MAX_LINES_A_POLL:]
        self.undelivered = PodTelemetry(
            records=[
                record
                for record in records
                if record.run == records[-1].run
                and record.step > records[-1].step - _STEPS_KEPT_FOR_RETRY
            ],
            heartbeats=[heartbeat for heartbeat in self.undelivered.heartbeats if heartbeat.exited][
                -_MAX_STREAMS:
            ],
        )


class Collector:
    def __init__(self, pods_folder: Path) -> None:
        self._pods_folder = pods_folder
        self._pods: dict[str, PodReader] = {}
        self._claimed: set[str] = set()

    def collect(
        self, anomalies: Sequence[NicAnomaly] = (), paths: PathReport | None = None
    ) -> Report:
        """Everything not yet delivered. A pod's identity is its folder's name, never its word.

        Reading frees the bytes, so a pod is only named until the operator has claimed it. It may be
        another operator's, with an agent of its own.
        """
        self._pods = {
            pod.name: self._pods.get(pod.name) or PodReader(pod / _VOLUME)
            for pod in self._pods_folder.iterdir()
            if _has_telemetry(pod)
        }
        metrics.PODS.set(len(self._pods))
        for uid in self._claimed & self._pods.keys():
            self._pods[uid].poll()
        pods = {uid: reader.undelivered for uid, reader in self._pods.items()}
        return summarize(pods, anomalies, paths=paths)

    def delivered(self, strangers: Collection[str] = ()) -> None:
        self._claimed = self._pods.keys() - set(strangers)
        for reader in self._pods.values():
            reader.undelivered = PodTelemetry()


def _has_telemetry(pod: Path) -> bool:
    try:
        return (pod / _VOLUME).is_dir()
    except PermissionError:
        return False
