"""Agent to operator: the latest steps of one node's pods. The token names the node."""

from dataclasses import dataclass
from typing import Literal

from paceline.wire.records import StepRecord

MAX_REPORT_BYTES = 1024 * 1024


@dataclass(frozen=True, kw_only=True)
class PodReport:
    pod_uid: str
    """Taken from the volume's path, which the pod cannot choose."""
    records: tuple[StepRecord, ...]


@dataclass(frozen=True, kw_only=True)
class Report:
    version: Literal[1] = 1
    pods: tuple[PodReport, ...]
