"""ByteDance's three training traces (ByteDance-Seed/StragglerAnalysis). None is a network fault."""

from collections import defaultdict

import duckdb
import numpy as np
import pytest

from captures import public_data
from paceline.analysis.report import analyze
from paceline.api.policy import StragglerPolicySpec
from paceline.telemetry.nccl.operations import Rows, Stream

TRANSFERS = {
    "forward-send": ("Send", 1),
    "forward-recv": ("Recv", -1),
    "backward-send": ("Send", -1),
    "backward-recv": ("Recv", 1),
}
AMONG_REPLICAS = {"params-all-gather": "AllGather", "grads-reduce-scatter": "ReduceScatter"}


def as_inspector_would_log(trace):
    """Compute is left out. The traces have no sizes, and their sampled steps are put end to end."""
    events = duckdb.execute(
        "SELECT step, rank, dp_rank, stage, optype, start_ts, duration FROM read_parquet(?) "
        "ORDER BY step, start_ts",
        [str(public_data("bytedance-straggler") / f"trace-{trace}.parquet")],
    ).fetchall()
    replicas, stages = (1 + max(event[n] for event in events) for n in (2, 3))
    rows, sent, step, began, ended = defaultdict(list), defaultdict(int), None, 0, 1

    for number, rank, replica, stage, name, start, seconds in events:
        if number != step:
            step, began = number, ended
        ended = max(ended, end := began + start + seconds)
        operation, peer = "AllReduce", -1
        if name in TRANSFERS:
            operation, peer = TRANSFERS[name][0], stage + TRANSFERS[name][1]
            group = f"pipeline-{replica}", stage, stages
        elif name in AMONG_REPLICAS:
            operation, group = AMONG_REPLICAS[name], (f"replicas-{stage}", replica, replicas)
        elif name == "embedding-grads-all-reduce" and stage in (0, stages - 1):
            group = f"embedding-{replica}", int(stage > 0), 2
        elif name == "optimizer-clip-main-grad":
            group = f"norm-{replica}", stage, stages
        else:
            continue
        stream = Stream(
            f"rank-{rank}", 1, group[0], "unknown", *group[1:], group[2], operation, peer
        )
        sent[rank] += peer >= 0
        ordinal = len(rows[stream])
        sequence = sent[rank] if peer >= 0 else ordinal
        rows[stream].append((sequence, ordinal, 2**20, seconds * 1e6, end * 1e6, 0))
    return {stream: Rows(np.array(table).T.astype(np.int64)) for stream, table in rows.items()}


@pytest.mark.parametrize(
    ("trace", "truth"), [("AR", [("Compute", ("rank-0",))]), ("SE", []), ("ST", [])]
)
def test_only_the_slowed_worker_is_named(trace, truth):
    report = analyze(as_inspector_would_log(trace), StragglerPolicySpec())

    assert report.attempts
    assert [(finding.kind, finding.hosts) for finding in report.findings] == truth
