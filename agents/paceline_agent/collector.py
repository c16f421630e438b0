"""Finds the training pods on this node, and keeps their telemetry until it is delivered."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import TypeVar

from paceline.lifelines import Lifelines
from paceline.tailing import MAX_FILES, FolderTail
from paceline.telemetry.codec import decode_heartbeat, decode_record
from paceline.telemetry.nccl.json_lines import LogDecoder, version_notice
from paceline.telemetry.nccl.operations import Operations, count, merge
from paceline.telemetry.nccl.pod_summer import PodSummer
from paceline.telemetry.summary import PodTelemetry, Thinner, summarize
from paceline.wire import channels
from paceline.wire.paths import PathReport
from paceline.wire.records import MAX_RECORD_BYTES
from paceline.wire.reports import NicAnomaly, Report
from paceline_agent import metrics

log = logging.getLogger(__name__)
T = TypeVar("T")

_VOLUME = Path("volumes/kubernetes.io~empty-dir", channels.TELEMETRY_VOLUME)
_MAX_LINES_A_POLL = 8192
_MAX_TABLES_A_POLL, _MAX_EXITS = 32768, 4096
_STEPS_KEPT_FOR_RETRY = 8


class PodReader:
    def __init__(self, folder: Path) -> None:
        self._folder, self._tail = folder, FolderTail(folder)
        self._lifelines = Lifelines(folder)
        self._decoders: dict[str, LogDecoder] = {}
        self._summer, self._thinner = PodSummer(), Thinner()
        self._warned: set[str] = set()
        self.undelivered = PodTelemetry()

    def poll(self, least_stride: int = 1) -> None:
        self._forget_old_news()
        pending, known = self.undelivered, len(self.undelivered.heartbeats)
        logged, logged_bytes, lost = list[Operations](), 0, 0
        for name, block in self._tail.poll():
            if name.endswith(channels.STEPS_SUFFIX):
                pending.records += self._decoded(block, decode_record)
                del pending.records[:-_MAX_LINES_A_POLL]
            elif name.endswith(channels.PULSES_SUFFIX):
                pending.heartbeats += self._decoded(block, decode_heartbeat)
                del pending.heartbeats[:-_MAX_LINES_A_POLL]
            else:
                operations, overwritten = self._logged(name, block)
                fits = sum(map(len, logged)) + len(operations) <= _MAX_TABLES_A_POLL
                logged += [operations] * fits
                lost += overwritten + count(operations) * (not fits)
                logged_bytes += len(block)
        used = sum(map(count, logged))
        lost += round(self._tail.skipped_bytes * used / max(1, logged_bytes))
        self._tail.skipped_bytes = 0
        self._summer.mark(pending.heartbeats[known:])
        heard = (heartbeat.rank for heartbeat in pending.heartbeats[known:])
        pending.gil_holders, pending.gone_ranks = self._lifelines.poll(heard, time.monotonic())
        pending.sums = self._summer.add(merge(logged), lost)
        metrics.LINES.labels("used").inc(used)
        metrics.LINES.labels("lost").inc(sum(part.lost for part in pending.sums))
        self.undelivered = self._thinner.thin(pending, least_stride)

    def _logged(self, name: str, block: bytes) -> tuple[Operations, int]:
        """With how many records the plugin itself has lost."""
        decoder = self._decoders.pop(name, None) or LogDecoder()
        self._decoders[name] = decoder
        if len(self._decoders) > MAX_FILES:
            del self._decoders[next(iter(self._decoders))]
        operations, overwritten = decoder.decode(block), decoder.overwritten
        for reason, lines in (+decoder.skipped).items():
            self._skip(lines, reason)
        for version in decoder.unknown_versions:
            self._warn_once("version", f"Inspector's logs are {version_notice(version)}")
        decoder.skipped.clear()
        decoder.overwritten = 0
        return operations, overwritten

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
        self._warn_once("unusable", f"Skipping unusable lines: {reason}")

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            log.warning("%s (in %s)", message, self._folder)
        self._warned.add(kind)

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
                -_MAX_EXITS:
            ],
        )


class Collector:
    def __init__(self, pods_folder: Path) -> None:
        self._pods_folder = pods_folder
        self._pods: dict[str, PodReader] = {}
        self._claimed, self._least_stride = set[str](), 1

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
            self._pods[uid].poll(self._least_stride)
        pods = {uid: reader.undelivered for uid, reader in self._pods.items()}
        return summarize(pods, anomalies, paths=paths)

    def delivered(self, strangers: Collection[str] = (), least_stride: int = 1) -> None:
        self._claimed, self._least_stride = self._pods.keys() - set(strangers), least_stride
        for reader in self._pods.values():
            reader.undelivered = PodTelemetry()


def _has_telemetry(pod: Path) -> bool:
    try:
        return (pod / _VOLUME).is_dir()
    except PermissionError:
        _warn_of_denial(pod.parent)
        return False


@cache
def _warn_of_denial(pods_folder: Path) -> None:
    log.warning("Some pods' volumes in %s may not be read. Does SELinux deny it?", pods_folder)
