"""What the engine finds and proposes, from ranks whose hosts run ahead of their GPUs."""

import os
import threading
import time

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import rerouting
from judging import after_a_long_stall, findings_of, judged, stalled_heartbeats
from paceline_lab.host import wait_until
from paceline_torch import _heartbeat, balanced
from paceline_torch._measure import waits
from pipelines import Job, instrument
from ranks import STEPS_TO_AGREE, WIDTH, directive, publish

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(200)]

RANKS, CULPRIT = 3, 2
CYCLES_A_SECOND = 2 * 10**9
HANG_S = 120


def keep_busy(seconds):
    """The GPU is busy for about that long, and the host goes on."""
    torch.cuda._sleep(int(CYCLES_A_SECOND * seconds))


class Block(nn.Module):
    busy_s = 0.0

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, batch):
        result = self.linear(batch)
        keep_busy(Block.busy_s)
        return result


def ddp():
    return DistributedDataParallel(nn.Sequential(Block(), Block()).cuda())


def fsdp():
    model = nn.Sequential(Block(), Block()).cuda()
    for module in *model, model:
        fully_shard(module)
    return model


def stepper(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    batch = torch.ones(2, WIDTH, device="cuda")

    def step():
        optimizer.zero_grad()
        (loss := model(batch).sum()).backward()
        optimizer.step()
        return loss

    return step


def captured(make_model):
    """A function that replays a whole step. DDP wants eleven eager ones on a side stream first."""
    with torch.cuda.stream(torch.cuda.Stream()):
        step = stepper(make_model())
        for _ in range(12):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step()
    return lambda: (graph.replay(), loss)[1]


@pytest.fixture(autouse=True)
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(_heartbeat, "BEAT_S", 0.3)


def job_once_stalled(gang, train):
    """The engine's view of a job that hangs. `train` calls its second argument where it does."""
    gang.meet_at_the_end = False
    has_hung = gang.folder / "hung"

    def settled():
        latest = stalled_heartbeats(gang, RANKS)
        # The stall must be younger than the hang, and not one of a slow start.
        hung_s = time.time() - has_hung.stat().st_mtime if has_hung.exists() else 0
        return latest and all(2 < beat.stalled_s < hung_s + 0.2 for beat in latest[:-1]) and latest

    def work(rank):
        instrument()
        threading.Thread(target=train, args=(rank, has_hung.touch), daemon=True).start()
        if rank == 0:
            return wait_until("all ranks stall", settled, 100), (gang.folder / "seen").touch()
        return wait_until("rank 0 has seen it", (gang.folder / "seen").exists, 120)

    (heartbeats, _), *_ = gang.run(work, RANKS)
    return after_a_long_stall(heartbeats)


def evacuated(job):
    return [pod for each in job.remediations for f in each.spec.proposal.findings for pod in f.pods]


@pytest.mark.parametrize(
    ("make_model", "hangs", "readers", "is_timed"),
    [
        pytest.param(ddp, "host", [0], True, id="DDP, a host"),
        pytest.param(ddp, "GPU", [0], True, id="DDP, a GPU, with rank 0 reading the loss"),
        pytest.param(ddp, "GPU", [0, 1, 2], True, id="DDP, a GPU, with all reading it"),
        pytest.param(fsdp, "GPU", [0], True, id="FSDP, a GPU"),
        pytest.param(fsdp, "GPU", [0], False, id="FSDP, a GPU, in a step that is not timed"),
    ],
)
def test_the_rank_that_hangs_is_named_and_only_its_node_is_to_be_left(
    on_gpu, monkeypatch, make_model, hangs, readers, is_timed
):
    if not is_timed:
        monkeypatch.setattr(waits, "ALWAYS_TIMED_CALLS", 0)
        monkeypatch.setattr(waits.StepSampler, "wants", lambda *_: False)

    def train(rank, note_hang):
        step = stepper(make_model())
        for number in range(10_000):
            if (rank, number) == (CULPRIT, 6):
                note_hang()
                (time.sleep if hangs == "host" else keep_busy)(HANG_S)
            loss = step()
            if rank in readers or number < 6:
                loss.item()

    job = job_once_stalled(on_gpu, train)

    assert findings_of(job) == [("Hang", CULPRIT)]
    assert evacuated(job) == [f"rank-{CULPRIT}"]


def test_a_gpu_that_hangs_while_its_peers_are_inside_a_graph_gets_no_other_rank_named(on_gpu):
    def train(rank, note_hang):
        replay = captured(ddp)
        for number in range(10_000):
            if (rank, number) == (CULPRIT, 3):
                note_hang()
                keep_busy(HANG_S)
            loss = replay()
            if rank == 0 or number < 3:
                loss.item()

    assert findings_of(job_once_stalled(on_gpu, train)) == [("Hang",)]


def test_each_replay_of_a_captured_step_is_a_step_and_no_route_is_taken_under_it(on_gpu):
    def work(rank):
        rerouting.as_nodes(rank)
        instrument()
        Block.busy_s = 0.1  # or a host that is a millisecond late would really be a straggler
        replay = captured(ddp)
        publish(directive(1, None, multipath=True))
        for _ in range(STEPS_TO_AGREE + 5):
            replay()
            torch.cuda.synchronize()

    on_gpu.run(work, ranks=2)

    first, second = ([b for b in on_gpu.heartbeats(rank) if b.ended_us] for rank in range(2))
    assert [beat.steps_done for beat in first[:19]] == list(range(1, 20))
    assert first[18].positions == second[18].positions != first[17].positions
    assert first[18].waits is None
    assert "a CUDA graph holds its" in on_gpu.records()[0][-1].directive.refusal.reason
    assert findings_of(judged(on_gpu, 2)) == []


def test_a_stalled_rank_that_looks_at_its_gpu_spoils_no_capture(on_gpu):
    def has_looked(since):
        return any(beat.blocked is not None for beat in on_gpu.heartbeats(0)[since:])

    def work(_):
        instrument()
        step = stepper(ddp())
        for _ in range(3):
            step()
        values = torch.zeros(1, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            values.add_(1)
            known = len(on_gpu.heartbeats(0)) + 1
            wait_until("the heartbeat's thread has asked the GPU", lambda: has_looked(known))
        graph.replay()
        return values.item()

    assert on_gpu.run(work, ranks=2) == [1, 1]


@pytest.mark.parametrize("make_model", [ddp, fsdp])
def test_a_slow_gpu_is_named_and_its_samples_are_to_be_moved(on_gpu, emulated, gpus, make_model):
    """Ranks that share one real GPU take turns on it, so there the slowness is not as set."""
    ranks = RANKS if emulated or gpus >= RANKS else 2

    def work(rank):
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        for step in range(24):
            Block.busy_s = 0.2 if rank == 1 and step >= 15 else 0.05
            for batch, weight in balanced([torch.ones(16, WIDTH, device="cuda")] * 2, model):
                (model(batch).sum() * weight).backward()
            optimizer.step()
            torch.cuda.synchronize()

    on_gpu.run(work, ranks)

    job = judged(on_gpu, ranks)
    assert findings_of(job) == [("Compute", 1)]
    (plan,) = filter(None, (each.spec.proposal.batch for each in job.remediations))
    assert [slow.rank for slow in plan.slow_ranks] == [1]
    for own in on_gpu.records():  # none of a GPU's own work is taken for a wait
        ((_, count, total_ms),) = own[10].batch.pieces
        assert total_ms / count > 0.9 * 2 * 50


@pytest.mark.parametrize(
    ("schedule", "chunks", "fault", "found"),
    [
        ("ScheduleInterleaved1F1B", 2, "GPU", ("Compute", 1)),
        ("Schedule1F1B", 1, "link", ("Network", 1, 2)),
    ],
)
def test_in_a_pipeline_whose_transfers_queue_no_healthy_link_is_named(
    on_gpu, emulated, schedule, chunks, fault, found
):
    if not emulated:
        pytest.skip("it needs a link that can be slowed, and a GPU for each of four ranks")
    job = Job(schedule, 4, chunks, lambda _: nn.Sequential(Block()), device="cuda")

    def work(rank):
        instrument()
        Block.busy_s = 0.03
        training = job.build().run(12)
        if fault == "link" and rank in (1, 2):
            os.environ.update(EMULATED_SLOW_PEER=str(3 - rank), EMULATED_SLOW_SEND_S="0.08")
        if fault == "GPU" and rank == 1:
            Block.busy_s = 0.09
        training.run(7)

    on_gpu.run(work, ranks=4)

    assert findings_of(judged(on_gpu, 4)) == [found]
