"""One step has one number, on every rank and in every file, whatever a rank does by itself."""

import multiprocessing
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from judging import after_each_step, findings_of, judged
from paceline_torch import _process
from paceline_torch._agreement.step_numbers import StepNumbers
from pipelines import instrument

RANKS, PAUSE_S = 3, 0.03
MOST_STEPS = 2000


class Training:
    def __init__(self):
        self.model = DistributedDataParallel(nn.Linear(2, 2))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.0)

    def run(self, steps, pause_s=0.0, update=True):
        for _ in range(steps):
            time.sleep(pause_s)
            self.model(torch.ones(2)).sum().backward()
            if update:
                self.optimizer.step()

    def run_until_numbers_agree(self):
        for _ in range(MOST_STEPS):
            self.run(1, PAUSE_S)
            numbers = [None] * dist.get_world_size()
            dist.all_gather_object(numbers, _process.runtime.steps_done)
            if len(set(numbers)) == 1:
                return
        raise AssertionError(f"the ranks still count {numbers}")


def train_alone(steps):
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.0)
    for _ in range(steps):
        weight.sum().backward()
        optimizer.step()


def with_a_longer_shard(training, rank):
    with training.model.join():
        training.run(3 + 10 * (rank == 1))


def with_a_skipped_update(training, rank):
    training.run(3)
    training.run(2, update=rank != 1)


def with_a_probe_first(training, rank):
    train_alone(12 * (rank == 0))


def with_a_probe_later(training, rank):
    training.run(3)
    train_alone(12 * (rank == 0))


def with_calls_that_gloo_counts_unevenly(training, rank):
    training.run(3)
    dist.monitored_barrier()
    if rank < 2:
        (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)


def stepped(gang, rank):
    return [beat for beat in gang.heartbeats(rank) if beat.ended_us]


@pytest.mark.parametrize(
    "disturb",
    [
        with_a_longer_shard,
        with_a_skipped_update,
        with_a_probe_first,
        with_a_probe_later,
        with_calls_that_gloo_counts_unevenly,
    ],
)
def test_after_ranks_have_stepped_unevenly_the_slow_rank_is_named_and_no_other(gang, disturb):
    def work(rank):
        instrument()
        disturb(training := Training(), rank)
        training.run_until_numbers_agree()
        training.run(20, PAUSE_S)
        training.run(8, PAUSE_S * (10 if rank == 2 else 1))

    gang.run(work, RANKS)

    last_steps = {(b.steps_done, b.positions) for b in (stepped(gang, r)[-1] for r in range(RANKS))}
    assert len(last_steps) == 1
    assert findings_of(judged(gang, RANKS)) == [("Compute", 2)]


def test_an_optimizer_that_one_rank_steps_alone_adds_no_step(gang):
    def work(rank):
        instrument()
        with_a_probe_later(training := Training(), rank)
        training.run(4)

    gang.run(work, RANKS)

    for rank in range(RANKS):
        assert [beat.steps_done for beat in stepped(gang, rank)] == list(range(1, 8))


def test_while_ranks_cannot_be_matched_the_status_says_so_and_nobody_is_named(gang, monkeypatch):
    monkeypatch.setattr(StepNumbers, "compare_with_peers", lambda _: None)

    def work(rank):
        instrument()
        with_a_longer_shard(training := Training(), rank)
        training.run(20, PAUSE_S)
        training.run(8, PAUSE_S * (10 if rank == 2 else 1))

    gang.run(work, RANKS)

    passes = [findings_of(job) for job in after_each_step(gang, RANKS)]
    assert not any(passes)
    healthy = judged(gang, RANKS).job.status.condition("Healthy")
    assert (healthy.status, healthy.reason) == ("Unknown", "RanksUnmatched")


def test_a_step_has_one_number_in_the_heartbeats_and_in_the_records(gang):
    def work(_):
        instrument()
        Training().run(6)

    gang.run(work, ranks=2)

    by_heartbeat = {beat.steps_done - 1: beat.step_ms for beat in stepped(gang, 0) if beat.step_ms}
    by_record = {record.step: record.step_ms for record in gang.records()[0]}
    assert by_record == by_heartbeat
    assert list(by_record) == [1, 2, 3, 4, 5]


def test_a_new_group_is_a_new_run_whatever_each_node_has_counted_or_stepped_before(gang):
    def work(rank):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)
        instrument()
        Training().run(3)
        dist.barrier()
        dist.destroy_process_group()
        train_alone(5 * rank)
        if rank != 1:
            store = dist.FileStore(str(gang.folder / "second"), 2)
            dist.init_process_group("gloo", store=store, rank=rank // 2, world_size=2)
            Training().run(4)
            dist.barrier()

    gang.meet_at_the_end = False
    gang.run(work, RANKS)

    runs = {}
    for beat in (beat for rank in range(RANKS) for beat in stepped(gang, rank)):
        runs.setdefault((beat.world_size, beat.run), set()).add((beat.rank, beat.steps_done))
    assert [steps for _, steps in sorted(runs.items())] == [
        {(rank, step) for rank in range(2) for step in range(1, 5)},
        {(rank, step) for rank in range(3) for step in range(1, 4)},
    ]


def test_a_store_that_outlives_a_restart_gives_each_run_a_name_of_its_own(gang):
    def work(rank):
        instrument()
        shared, names = dist.FileStore(str(gang.folder / "shared"), -1), []
        for attempt in range(2):
            dist.destroy_process_group()
            store = OneNameForAllAttempts(shared, attempt)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
            Training().run(2)
            names.append(_process.runtime.run.name)
            dist.barrier()
        return names

    gang.meet_at_the_end = False
    first, second = gang.run(work, ranks=2)

    assert first == second
    assert first[0] != first[1]


class OneNameForAllAttempts(dist.Store):
    """Keeps gloo's addresses apart for each attempt, and leaves Paceline's keys as they are."""

    def __init__(self, store, attempt):
        super().__init__()
        self._store, self._attempt = store, attempt

    def _key(self, key):
        return key if "paceline" in key else f"{self._attempt}/{key}"

    def set(self, key, value):
        self._store.set(self._key(key), value)

    def get(self, key):
        return self._store.get(self._key(key))

    def add(self, key, value):
        return self._store.add(self._key(key), value)

    def compare_set(self, key, expected, desired):
        return self._store.compare_set(self._key(key), expected, desired)

    def check(self, keys):
        return self._store.check(list(map(self._key, keys)))

    def wait(self, keys, *timeout):
        self._store.wait(list(map(self._key, keys)), *timeout)


def test_a_fork_of_a_rank_that_steps_an_optimizer_does_not_speak_for_the_rank(gang):
    def step_in_a_fork():
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        for _ in range(5):
            optimizer.step()

    def work(_):
        instrument()
        (training := Training()).run(2)
        child = multiprocessing.get_context("fork").Process(target=step_in_a_fork)
        child.start()
        child.join()
        training.run(2)
        return child.exitcode, os.getpid()

    (exit_code, pid), _ = gang.run(work, ranks=2)

    assert exit_code == 0
    assert {beat.pid for beat in gang.heartbeats(0)} == {pid}
    assert not any(beat.exited for beat in gang.heartbeats(0))
    assert [beat.steps_done for beat in stepped(gang, 0)] == [1, 2, 3, 4]
