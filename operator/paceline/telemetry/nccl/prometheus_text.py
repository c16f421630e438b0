"""Decodes Inspector's two Prometheus text formats. Either holds one moment, with no history."""

import re
from collections import Counter

import numpy as np

from paceline.telemetry.nccl.json_lines import MAX_RANKS
from paceline.telemetry.nccl.operations import LogFormat, Rows, Stream, merge

_SAMPLE = re.compile(r"(\w+)\{(.*)\}\s+(\S+)(?:\s+\d+)?")
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.){0,256})"')
_SIZE = re.compile(r"([\d.]+)(?:-[\d.]+)?([KMGT]?)B")
_DURATIONS = {"nccl_collective_exec_time_microseconds", "nccl_p2p_exec_time_microseconds"}


def decode_snapshot(text: str, skipped: Counter[str]) -> dict[Stream, Rows]:
    """Bandwidth lines are passed over: they follow from size and time."""
    found = []
    for line in filter(None, map(str.strip, text.splitlines())):
        sample = _SAMPLE.fullmatch(line)
        try:
            if sample and sample[1] in _DURATIONS:
                found.append(_operation(dict(_LABEL.findall(sample[2])), float(sample[3])))
            elif not sample and not line.startswith("#"):
                raise ValueError(line)
        except (KeyError, ValueError, OverflowError):
            skipped["cut off, or not an Inspector metric"] += 1
    return merge(found)


def _operation(labels: dict[str, str], microseconds: float) -> dict[Stream, Rows]:
    size = _SIZE.fullmatch(labels["message_size"])
    ranks, nodes, rank = int(labels["nranks"]), int(labels["n_nodes"]), int(labels.get("rank", 0))
    if not size or not 0 <= rank < ranks <= MAX_RANKS or not 0 <= microseconds < 2**62:
        raise ValueError(labels)
    size_bytes = round(float(size[1]) * 1024 ** " KMGT".index(size[2] or " "))
    gpu = int(re.sub(r"\D", "", labels.get("gpu") or labels.get("gpu_device_id", ""))[:4] or 0)
    operation = labels.get("collective") or labels["p2p_operation"]
    name = labels.get("comm_name", "")

    if "comm_id" in labels:
        host, communicator, source = labels["hostname"], labels["comm_id"], LogFormat.LAST
        sequence = int(labels["coll_sn"])
    else:
        # Groups of one shape cannot be told apart, and sizes stand in for sequence numbers.
        host, communicator, source = (
            labels["node"],
            f"{ranks} ranks on {nodes} nodes",
            LogFormat.MEAN,
        )
        sequence = size_bytes
    stream = Stream(host, gpu, communicator, name, rank, ranks, nodes, operation, -1, source)
    row = sequence, sequence, size_bytes, round(microseconds), 0, 0
    return {stream: Rows(np.array(row, np.int64)[:, None])}
