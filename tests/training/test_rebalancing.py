"""balanced(), with real ranks. A single process that sees every sample gives the right answer."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from paceline.wire import batch_plan
from paceline.wire.channels import TELEMETRY_DIR_ENV
from paceline_torch import balanced
from ranks import STEPS_TO_AGREE, WIDTH, plain_layers, publish
from rebalancing import PARALLEL, Training, slow_ranks

RANKS = 4


def refusals(gang):
    return {
        own[-1].directive.refusal and own[-1].directive.refusal.reason for own in gang.records()
    }


@pytest.mark.parametrize("parallel", [*PARALLEL, "hooked ddp"])
def test_a_transformers_loss_curve_is_the_same_through_many_rebalances(gang, parallel):
    faults = [{1: 2.0}, {1: 4.0}, {0: 1.5, 3: 3.0}, {}, {2: 8.0}, {0: 2.0, 1: 2.0, 2: 2.0}, {}]

    def work(_):
        training = Training(parallel)
        training.run(2)
        for generation, fault in enumerate(faults, 1):
            publish(slow_ranks(generation, fault))
            training.run(STEPS_TO_AGREE)
            training.run(1, sizes=(4, 4, 1))  # a short last batch
        return training.samples_run, training.worst_error

    ran, errors = zip(*gang.run(work, RANKS), strict=True)
    assert max(errors) < 1e-10
    assert refusals(gang) == {None}
    by_step = list(zip(*ran, strict=True))
    assert {sum(step) for step in by_step} == {16 * RANKS, 9 * RANKS}
    for turn, fault in enumerate(faults, 1):
        settled = by_step[turn * (STEPS_TO_AGREE + 1)]
        assert {rank for rank in range(RANKS) if settled[rank] < 16} <= fault.keys()
        assert (min(settled) < 16) is bool(fault) or len(fault) == RANKS - 1


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_in_a_job_larger_than_a_team_only_teams_trade_and_the_gradient_is_the_same(
    gang, monkeypatch, parallel
):
    monkeypatch.setattr(batch_plan, "MOST_TEAM_RANKS", 3)
    faults = {1: 4.0}, {6: 8.0, 2: 3.0}
    ranks = 7

    def work(_):
        training, ran = Training(parallel), []
        training.run(1)
        for generation, fault in enumerate(faults, 1):
            publish(slow_ranks(generation, fault))
            training.run(STEPS_TO_AGREE)
            ran.append(training.samples_run[-1])
        training.run(1, sizes=lambda rank: (4, 4, 4, 1 + rank % 3))
        return *ran, training.worst_error

    first, second, errors = zip(*gang.run(work, ranks), strict=True)
    assert max(errors) < 1e-10
    for ran, fault, helpers in (first, faults[0], {2, 3}), (second, faults[1], {0, 1, 3, 4}):
        assert sum(ran) == 16 * ranks
        assert {rank for rank in range(ranks) if ran[rank] < 16} == fault.keys()
        assert {rank for rank in range(ranks) if ran[rank] > 16} == helpers


def test_ranks_with_unequal_batches_keep_their_own_weights(gang):
    def work(rank):
        training = Training("ddp")
        publish(slow_ranks(1, {0: 3.0}))
        training.run(STEPS_TO_AGREE + 2, sizes=lambda rank: (4, 4, 4, 2)[: 4 - rank])
        return training.samples_run[-1], training.worst_error

    ran, errors = zip(*gang.run(work), strict=True)
    assert max(errors) < 1e-10
    assert ran[0] < 14
    assert sum(ran) == 14 + 12 + 8


def test_no_microbatch_grows(gang):
    def work(_):
        training = Training("fsdp")
        publish(slow_ranks(1, {0: 4.0}))
        training.run(STEPS_TO_AGREE + 3)
        return training.largest, training.samples_run[-1]

    largest, ran = zip(*gang.run(work, RANKS), strict=True)
    assert max(largest) == 4
    assert ran[0] < 16


def steps_of(model, batches, **options):
    seen = []
    for _ in range(STEPS_TO_AGREE + 2):
        seen = list(batches)
        for batch, weight in balanced(batches, model, **options):
            assert batch is seen.pop(0)
            (model(batch["x"]).sum() * weight).backward()
    assert not seen


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ({"name": "text"}, "a microbatch holds a str"),
        ({"packed": torch.arange(7)}, "do not all have one row for each sample"),
    ],
)
def test_batches_that_cannot_be_cut_stay_and_the_reason_is_reported(gang, extra, reason):
    def work(_):
        publish(slow_ranks(1, {0: 4.0}))
        batches = [{"x": torch.randn(4, WIDTH), **extra} for _ in range(4)]
        steps_of(DistributedDataParallel(plain_layers(0)), batches)

    gang.run(work)
    assert all(reason in own[-1].batch.obstacle for own in gang.records())


def test_one_ranks_odd_batch_keeps_that_step_as_it_is_on_all(gang):
    def work(rank):
        publish(slow_ranks(1, {0: 4.0}))
        batches = [{"x": torch.randn(4, WIDTH), "mask": torch.ones(4)} for _ in range(4)]
        if rank == 2:
            batches = [batch | {"mask": None} for batch in batches]
        steps_of(DistributedDataParallel(plain_layers(0)), batches)

    gang.run(work)
    assert all(own[-1].directive.generation == 1 for own in gang.records())


def test_a_sample_with_no_tokens_is_never_run_alone(gang):
    def work(_):
        publish(slow_ranks(1, {0: 4.0}))
        batches = [{"x": torch.randn(4, WIDTH), "n": torch.arange(4)} for _ in range(4)]
        steps_of(DistributedDataParallel(plain_layers(0)), batches, tokens=lambda b: b["n"].sum())

    gang.run(work)
    assert all(own[-1].directive.generation == 1 for own in gang.records())


def test_a_model_that_is_parallel_in_other_ways_too_refuses(gang):
    def work(_):
        publish(slow_ranks(1, {0: 4.0}))
        replicas = init_device_mesh("cpu", (2, 2)).get_group(0)
        model = DistributedDataParallel(plain_layers(0), process_group=replicas)
        steps_of(model, [{"x": torch.randn(4, WIDTH)} for _ in range(4)])

    gang.run(work, RANKS)
    [reason] = refusals(gang)
    assert "not one DDP or FSDP2 model over all ranks" in reason


def test_a_rank_that_the_job_lacks_is_refused(gang):
    def work(_):
        publish(slow_ranks(1, {7: 4.0}))
        steps_of(DistributedDataParallel(plain_layers(0)), [{"x": torch.randn(4, WIDTH)}] * 4)

    gang.run(work)
    [reason] = refusals(gang)
    assert "a rank that the job does not have" in reason


class BadBatch(Exception):
    pass


def gradients_with_a_retry(gang, failing, with_other_samples):
    """Each rank's gradient in a rebalanced step that some ranks begin twice, and the right one."""

    def work(rank):
        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Linear(WIDTH, 1).double())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        first, second = torch.randn(2, 3, 4, 4, WIDTH, dtype=torch.float64)

        def step(batches, fails=False):
            optimizer.zero_grad()
            for batch, weight in balanced(batches[rank].unbind(), model):
                if fails:
                    raise BadBatch
                (model(batch).mean() * weight).backward()
            optimizer.step()

        publish(slow_ranks(1, {0: 4.0}))
        for _ in range(STEPS_TO_AGREE + 1):
            step(first)
        used = first.clone()
        if with_other_samples:
            used[failing] = second[failing]
        if rank in failing:
            with pytest.raises(BadBatch):
                step(first, fails=True)
        step(used)
        return model.module.weight.grad.flatten().tolist(), used.mean((0, 1, 2)).tolist()

    return gang.run(work)


@pytest.mark.parametrize(
    ("failing", "with_other_samples"),
    [([0], False), ([1], False), ([1], True), ([0, 1, 2], True)],
    ids=["the slow rank", "a receiver", "a receiver, with other samples", "all, with others"],
)
def test_a_step_that_ranks_begin_again_gives_the_right_gradient(gang, failing, with_other_samples):
    for ours, right in gradients_with_a_retry(gang, failing, with_other_samples):
        assert ours == pytest.approx(right, abs=1e-12)
    assert gang.records()[0][-1].batch.slow_ranks


def test_a_rank_that_has_given_samples_away_cannot_drop_them_alone_and_is_told_why(gang):
    with pytest.raises(AssertionError, match="has begun its step again with other samples"):
        gradients_with_a_retry(gang, failing=[0], with_other_samples=True)


def test_a_job_that_asks_for_deterministic_algorithms_keeps_its_own_samples(gang):
    def work(_):
        training = Training("ddp")
        publish(slow_ranks(1, {0: 4.0}))
        training.run(STEPS_TO_AGREE + 1)
        torch.use_deterministic_algorithms(True)
        publish(slow_ranks(2, {0: 2.0}))
        training.run(STEPS_TO_AGREE + 1)
        return training.samples_run

    ran, *_ = gang.run(work)
    assert ran[STEPS_TO_AGREE] < 16
    assert set(ran[STEPS_TO_AGREE + 1 :]) == {16}
    [reason] = refusals(gang)
    assert "deterministic algorithms" in reason


def test_a_job_that_enters_join_under_a_plan_runs_its_own_samples(gang):
    def work(rank):
        model, ran = DistributedDataParallel(nn.Linear(WIDTH, 1)), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

        def train(steps):
            for _ in range(steps):
                ran.append(0)
                for batch, weight in balanced(torch.ones(4, 4, WIDTH).unbind(), model):
                    (model(batch).mean() * weight).backward()
                    ran[-1] += len(batch)
                optimizer.step()

        publish(slow_ranks(1, {0: 4.0}))
        train(STEPS_TO_AGREE + 1)
        with model.join():
            train(3 - rank)
        return ran[STEPS_TO_AGREE:]

    (under_the_plan, *joined), *_ = gang.run(work)
    assert under_the_plan < 16
    assert joined == [16] * 3


def test_a_model_that_takes_over_from_another_is_rebalanced_in_its_place(gang):
    def work(_):
        first, second = Training("ddp"), Training("ddp")
        publish(slow_ranks(1, {0: 4.0}))
        first.run(STEPS_TO_AGREE + 1)
        second.run(4)
        return second.samples_run[-1], second.worst_error

    (ran, error), *_ = gang.run(work)
    assert ran < 16
    assert error < 1e-10


def test_outside_a_job_it_is_a_plain_accumulation_loop(gang):
    def work(_):
        del os.environ[TELEMETRY_DIR_ENV]
        training = Training("ddp")
        publish(slow_ranks(1, {0: 4.0}))
        training.run(STEPS_TO_AGREE + 2)
        return set(training.samples_run), training.worst_error < 1e-10

    gang.prompt = False
    assert gang.run(work) == [({16}, True)] * 3
    assert not gang.records()


def test_it_needs_no_process_group():
    assert not dist.is_initialized()
    batches = [torch.zeros(3, 2), torch.zeros(1, 2)]
    assert [weight for _, weight in balanced(batches, nn.Linear(2, 2))] == [0.75, 0.25]
    with pytest.raises(TypeError, match="takes a torch module, not list"):
        balanced(nn.Linear(2, 2), batches)
