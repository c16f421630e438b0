"""Real ranks in a grid of groups, one of which stops short of a collective."""

import json
import threading
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from typer.testing import CliRunner

from builders import NOW, training_job
from paceline.cli import app
from paceline.engine.in_memory import InMemoryJob
from paceline.local.job import host_of
from paceline.wire.reports import PodReport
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


def stalled(gang):
    """Each rank's last heartbeat, once all have stood still."""
    latest = [beat for rank in range(RANKS) for beat in gang.heartbeats(rank)[-1:]]
    return len(latest) == RANKS and all(beat.progress for beat in latest) and latest


@pytest.fixture(autouse=True)
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(_heartbeat, "BEAT_S", 0.2)


@pytest.mark.parametrize("culprit", [0, 3])
def test_the_rank_its_group_and_the_collective_are_named_before_the_time_out(gang, culprit):
    def work(rank):
        seen = []
        train(rank, culprit, lambda: seen.extend(wait_until("all stall", lambda: stalled(gang))))
        return seen

    heartbeats = gang.run(work, ranks=RANKS)[culprit]

    job = InMemoryJob(training_job(status={"phase": "Running"}, nodes=RANKS))
    for beat in heartbeats:
        report = PodReport(pod_uid="", pulses=(replace(beat, stalled_s=601),))
        job.engine.ingest(report, (), host_of(beat.rank), NOW)
    job.reconcile(NOW + timedelta(seconds=1))
    (finding,) = job.job.status.findings
    assert (finding.kind, finding.ranks) == ("Hang", (culprit,))
    assert "collective 4 (all_reduce) of process group mesh_" in finding.evidence


@pytest.mark.parametrize("culprit", [1, 2])
def test_torchs_own_dumps_name_them_too(gang, tmp_path_factory, culprit):
    folder = tmp_path_factory.mktemp("dumps")

    def dump_when_all_stall(rank):
        wait_until("all stall", lambda: stalled(gang))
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
