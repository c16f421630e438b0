"""Real ranks in a grid of groups, one of which stops short of a collective."""

import json
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from typer.testing import CliRunner

from judging import after_a_long_stall, stalled_heartbeats
from paceline.cli import app
from paceline_lab.host import wait_until
from paceline_torch import _heartbeat, observe

RANKS, STUCK_STEP = 4, 3


def train(rank, culprit, while_stuck):
    """Its row and its column wait for the culprit, and the fourth rank only for them."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("column", "row"))
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    observe(optimizer)
    for step in range(STUCK_STEP + 1):
        if (rank, step) == (culprit, STUCK_STEP):
            while_stuck()
        for side in "row", "column":
            dist.all_reduce(torch.ones(1), group=mesh.get_group(side))
        optimizer.step()


@pytest.fixture(autouse=True)
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(_heartbeat, "BEAT_S", 0.2)


@pytest.mark.parametrize("culprit", [0, 3])
def test_the_rank_its_group_and_the_collective_are_named_before_the_time_out(gang, culprit):
    def work(rank):
        seen = []
        train(
            rank,
            culprit,
            lambda: seen.extend(wait_until("all stall", lambda: stalled_heartbeats(gang, RANKS))),
        )
        return seen

    heartbeats = gang.run(work, ranks=RANKS)[culprit]

    (finding,) = after_a_long_stall(heartbeats).job.status.findings
    assert (finding.kind, finding.ranks) == ("Hang", (culprit,))
    assert "collective 4 (all_reduce) of process group mesh_" in finding.evidence


@pytest.mark.parametrize("culprit", [1, 2])
def test_torchs_own_dumps_name_them_too(gang, tmp_path_factory, culprit):
    folder = tmp_path_factory.mktemp("dumps")

    def dump_when_all_stall(rank):
        wait_until("all stall", lambda: stalled_heartbeats(gang, RANKS))
        (folder / f"trace_{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())

    def all_have_dumped():
        wait_until("all have dumped", lambda: len(list(folder.iterdir())) == RANKS)

    def work(rank):
        dumper = threading.Thread(target=dump_when_all_stall, args=[rank])
        dumper.start()
        train(rank, culprit, all_have_dumped)
        dumper.join()

    gang.run(work, ranks=RANKS)

    report = CliRunner().invoke(app, ["analyze", str(folder), "--json"]).stdout
    (finding,) = json.loads(report)["findings"]
    assert (finding["kind"], finding["ranks"]) == ("Hang", [culprit])
    assert "collective 4 (all_reduce) of process group mesh_" in finding["evidence"]
