"""Real Inspector logs with their truth, and ways to edit them."""

import gzip
import json
import os
from pathlib import Path

import pytest

CAPTURES = Path(__file__).parent / "inspector"

LATE, LINK = ("Compute", ["node2"]), ("Network", ["node1", "node2"])
TRUTH = {
    "st-230-healthy-verbose": (None, None),
    "mp-230-healthy": (None, None),
    "st-230-late-verbose": (LATE, (13, 24)),
    "mp-230-late-verbose": (LATE, (13, 24)),
    "st-229-late-sparse": (LATE, (21, 40)),
    "mp-228-late-flight": (LATE, (7, 12)),
    "st-230-link-verbose": (LINK, (13, 24)),
    "st-228-link": (LINK, (13, 24)),
    "mp-1f1b": (LINK, (4, 7)),
    "mp-229-prom-late": (LATE, None),
    "mp-230-prom-late": (LATE, None),
}
"""The finding, and its first and last step. A warm-up step counts as step 0."""


def logs_of(capture):
    files = sorted((CAPTURES / capture).glob("*.gz"))
    return {file.stem: gzip.decompress(file.read_bytes()) for file in files}


def write_logs(folder, logs):
    for name, content in logs.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def edited(capture, edit):
    """`edit` gets each record and its measurements to change, and returns False to drop it."""

    def lines(log):
        for record in map(json.loads, log.splitlines()):
            if edit(record, record.get("coll_perf") or record["p2p_perf"]) is not False:
                yield json.dumps(record).encode() + b"\n"

    return {name: b"".join(lines(log)) for name, log in logs_of(capture).items()}


def public_data(name):
    """Other people's files, which are not in this repository."""
    folder = os.environ.get("PACELINE_PUBLIC_DATA")
    if not folder:
        pytest.skip("set PACELINE_PUBLIC_DATA to the folder of public samples")
    return Path(folder, name)
