"""In-network reduction, with real ranks and real aggregators."""

import copy
import gc
import hashlib
import os
import random
import signal
import threading
import time
from contextlib import closing, nullcontext
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from aggregators import Processes, reduction_directive, ticket, to_aggregators
from paceline.telemetry.codec import decode_heartbeat
from paceline.wire import channels
from paceline.wire.directive import TIMED_STEPS, Endpoint, ProbeRequest, Reduction
from paceline_torch import adapt_reduction, observe
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._agreement.directives import PREPARED
from paceline_torch._plugins.routes.reduction.aggregation import Aggregation
from paceline_torch._plugins.routes.reduction.groups import Groups
from ranks import STEPS_TO_AGREE, directive, one_at_a_time, publish

WIDTH = 300
ROUNDING = 3e-7
BUCKETS, MESSAGES_A_BUCKET = 3, 3


@pytest.fixture
def aggregators(tmp_path):
    with closing(Processes(tmp_path)) as processes:
        yield processes


def as_nodes(rank, ranks_a_node=1):
    os.environ["GROUP_RANK"] = str(rank // ranks_a_node)


def digest(tensors):
    flat = torch.cat([tensor.detach().flatten() for tensor in tensors])
    return hashlib.sha256(flat.view(torch.uint8).numpy()).hexdigest()


class Training:
    """Each step's gradients are also made by a plain all-reduce, from the same weights."""

    def __init__(self, dtype=torch.float32, ddp=None, **options):
        torch.manual_seed(0)
        layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(BUCKETS))).to(dtype)
        settings = {"bucket_cap_mb": 0.33 * dtype.itemsize / 4, **(ddp or {})}
        self.plain = copy.deepcopy(layers)
        self.model = DistributedDataParallel(layers, **settings)
        adapt_reduction(self.model, **options)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self._data, self._dtype = torch.Generator().manual_seed(dist.get_rank()), dtype
        self.digests, self.errors = [], []

    def run(self, steps, batches=1):
        for _ in range(steps):
            self.plain.load_state_dict(self.model.module.state_dict())
            inputs = torch.randn(batches, 4, WIDTH, generator=self._data).to(self._dtype)
            for model in self.plain, self.model:
                model.zero_grad()
                for left, batch in zip(reversed(range(batches)), inputs, strict=True):
                    with model.no_sync() if left and model is self.model else nullcontext():
                        model(batch).square().sum().backward()
            for weight in self.plain.parameters():
                dist.all_reduce(weight.grad.mul_(1 / dist.get_world_size()))
            ours, theirs = (
                torch.cat([weight.grad.flatten().double() for weight in model.parameters()])
                for model in (self.model, self.plain)
            )
            self.errors.append(float((ours - theirs).abs().max() / theirs.abs().max()))
            self.optimizer.step()
            self.digests.append(digest(self.model.parameters()))

    def follow(self, text, steps=3):
        self.run(max(0, 2 - len(self.errors)))  # the model is found in its second step
        publish(text)
        self.run(STEPS_TO_AGREE + steps)

    @property
    def outcome(self):
        return self.digests, self.errors


def assert_in_step(outcomes, tolerance):
    assert all(digests == outcomes[0][0] for digests, _ in outcomes)
    assert max(outcomes[0][1]) <= tolerance


def modes(steps):
    seen = [step.reduction_mode for step in steps]
    return [mode for mode, before in zip(seen, [None, *seen], strict=False) if mode != before]


@pytest.mark.parametrize(
    ("options", "ranks_a_node", "tolerance"),
    [
        pytest.param({}, 1, 1e-6, id="float32"),
        pytest.param({"bits": 16}, 1, 1e-3, id="16 bits"),
        pytest.param({"dtype": torch.float16}, 1, 4e-3, id="float16"),
        pytest.param({"dtype": torch.bfloat16, "bits": 16}, 1, 3e-2, id="bfloat16"),
        pytest.param({"ddp": {"gradient_as_bucket_view": True}}, 2, 1e-6, id="two ranks a node"),
        pytest.param({"ddp": {"find_unused_parameters": True}}, 3, 1e-6, id="uneven nodes"),
    ],
)
def test_parameters_stay_bit_identical_through_ring_aggregator_ring(
    gang, aggregators, options, ranks_a_node, tolerance
):
    endpoints = aggregators.start(), replace(aggregators.start(), share=2)

    def work(rank):
        as_nodes(rank, ranks_a_node)
        training = Training(**options)
        training.run(2)
        training.follow(to_aggregators(1, endpoints, seats=-(-4 // ranks_a_node)))
        training.run(1, batches=2)
        training.follow(reduction_directive(2))
        return training.outcome

    outcomes = gang.run(work, ranks=4)

    assert_in_step(outcomes, tolerance)
    steps = gang.steps()
    assert modes(steps) == ["ring", "aggregator", "ring"]
    assert not any(s.reduction.redone or s.reduction.lost for s in steps if s.reduction)
    # Off the aggregators, nothing lies in DDP's way.
    assert all(bool(step.reduction) == (step.reduction_mode != "ring") for step in steps)


def test_an_aggregator_killed_at_any_point_costs_one_bucket(gang, aggregators):
    dice, sums_a_bucket = random.Random(6), 4 * MESSAGES_A_BUCKET
    # After the first of these, some ranks have all of a bucket's sums and the others never will.
    points = [(2 * sums_a_bucket - missing, part) for missing in (1, 3) for part in (0, 0.5)]
    points += [(dice.randrange(2 * BUCKETS * sums_a_bucket), dice.random()) for _ in range(8)]
    doomed = [aggregators.start(*point) for point in [(0, 0), *points]]

    def work(rank):
        as_nodes(rank)
        training = Training()
        training.run(2)
        for generation, endpoint in enumerate(doomed, 1):
            training.follow(to_aggregators(generation, [endpoint], seats=4, stall_ms=60_000))
        training.run(2)
        return training.outcome

    assert_in_step(gang.run(work, ranks=4), 1e-6)
    for generation in range(1, len(doomed) + 1):
        own = [step.reduction for step in gang.steps() if step.directive.generation == generation]
        assert sum(record.redone for record in own) == 1
        assert own[-1].lost
        assert own[-1].why_lost.startswith("the aggregator at 127.0.0.1")


def test_a_frozen_aggregator_is_given_up_and_a_late_rank_is_waited_for(gang, aggregators):
    sound, frozen = aggregators.start(), aggregators.start(17, 0.5, signal.SIGSTOP)

    def work(rank):
        as_nodes(rank)
        training = Training()
        training.follow(to_aggregators(1, [sound], seats=3, stall_ms=500))
        weight = next(training.model.parameters())
        with weight.register_hook(lambda _: time.sleep(1.0 * (rank == 1))):
            training.run(1)
        training.follow(to_aggregators(2, [frozen], seats=3, stall_ms=500))
        return training.outcome

    assert_in_step(gang.run(work), 1e-6)
    steps = gang.steps()
    assert [
        step.directive.generation for step in steps if step.reduction and step.reduction.redone
    ] == [2]
    assert "no sum has come for 0.5 s" in steps[-1].reduction.why_lost


@pytest.mark.parametrize("ranks_a_node", [1, 2])
def test_loss_scaling_skips_the_same_steps_as_on_the_ring(gang, aggregators, ranks_a_node):
    endpoint, spoilt = aggregators.start(), {5: torch.inf, 7: torch.nan}

    def work(rank):
        as_nodes(rank, ranks_a_node)
        publish(to_aggregators(1, [endpoint], seats=4 // ranks_a_node))
        training, scaler, seen = Training(), torch.amp.GradScaler("cpu", init_scale=1024), []
        first = next(training.model.parameters())
        for step in range(10):
            factor = spoilt.get(step, 1) if rank == 3 else 1
            with first.register_hook(lambda gradient, factor=factor: gradient * factor):
                training.optimizer.zero_grad()
                scaler.scale(
                    training.model(torch.randn(4, WIDTH) + rank).square().mean()
                ).backward()
            scaler.step(training.optimizer)
            scaler.update()
            seen.append((scaler.get_scale(), digest(training.model.parameters())))
        return seen

    first, *others = gang.run(work, ranks=4)

    assert all(seen == first for seen in others)
    assert [scale for scale, _ in first] == [1024] * 5 + [512] * 2 + [256] * 3
    assert [step for step in range(1, 10) if first[step][1] == first[step - 1][1]] == [5, 7]
    assert sum(s.reduction.redone for s in gang.steps() if s.reduction) == 2
    assert not gang.steps()[-1].reduction.lost


def test_transfer_overlaps_the_backward_pass(gang, aggregators, monkeypatch):
    endpoint, add_up = aggregators.start(), Aggregation.sum

    def work(rank):
        as_nodes(rank)
        training, summed = Training(), threading.Event()
        training.follow(to_aggregators(1, [endpoint], seats=3))
        monkeypatch.setattr(Aggregation, "sum", lambda *args: (add_up(*args), summed.set())[0])
        in_time = []
        first = next(training.model.parameters())
        with first.register_hook(lambda _: in_time.append(summed.wait(20))):
            training.run(1)
        return in_time

    assert gang.run(work) == [[True]] * 3


def test_the_ring_is_tried_at_the_same_steps_on_all_ranks(gang, aggregators):
    endpoint = aggregators.start()

    def work(rank):
        as_nodes(rank)
        training = Training()
        training.follow(to_aggregators(1, [endpoint], seats=3, trial_every=5), steps=14)
        return training.outcome

    outcomes = gang.run(work)

    assert_in_step(outcomes, 1e-6)
    since = gang.steps()[-1].directive.since_step
    trials = [s.number - since for s in gang.steps() if s.reduction and s.reduction.trial]
    assert trials == [6, 7, 11, 12]


def test_what_cannot_be_followed_is_refused_by_all_ranks_and_training_goes_on(gang, aggregators):
    endpoint = aggregators.start()
    refusals = {
        to_aggregators(1, [endpoint], 3, ticket=ticket(3, key=b"other")): "not signed with",
        to_aggregators(2, [endpoint], seats=2): "no seat 2",
        to_aggregators(
            3, [endpoint, Endpoint("127.0.0.1", aggregators.unused_port())], 3
        ): "refused",
        to_aggregators(4, [Endpoint("a.name", 9420)], seats=3): "needs an IPv4 address",
        reduction_directive(5, Reduction(mode="collnet")): "CollNet needs CUDA tensors",
        directive(6, one_at_a_time()): "this job has no pipeline",
    }

    def work(rank):
        as_nodes(rank)
        training = Training(collnet=True)
        for text in refusals:
            training.follow(text, steps=1)
        return training.outcome

    assert_in_step(gang.run(work), ROUNDING)
    steps = gang.steps()
    reasons = dict.fromkeys(s.directive.refusal.reason for s in steps if s.directive.refusal)
    for words, reason in zip(refusals.values(), reasons, strict=True):
        assert words in reason
    assert not any(step.reduction for step in steps)


def test_a_rank_gives_its_reason_before_it_closes_its_groups(gang, aggregators, monkeypatch):
    """Or a rank that is still connecting could be the first to object, to the closing."""
    text = to_aggregators(1, [Endpoint("127.0.0.1", aggregators.unused_port())], 3)

    def work(rank):
        as_nodes(rank)
        events, decide = [], Ballot.decide

        def noting(ballot, key, value):
            events.append(key)
            return decide(ballot, key, value)

        monkeypatch.setattr(Ballot, "decide", noting)
        monkeypatch.setattr(Groups, "__del__", lambda _: events.append("closed"), raising=False)
        Training().follow(text, steps=1)
        return events

    for events in gang.run(work):
        assert events.index(PREPARED) < events.index("closed")


def test_float64_stays_on_the_ring_and_says_so(gang, aggregators):
    endpoint = aggregators.start()

    def work(rank):
        as_nodes(rank)
        training = Training(dtype=torch.float64)
        training.follow(to_aggregators(1, [endpoint], seats=3))
        return training.outcome

    assert_in_step(gang.run(work), ROUNDING)
    assert not gang.steps()[-1].reduction.fits_fixed_point


def test_sparse_gradients_stay_on_the_ring_beside_dense_ones_that_do_not(gang, aggregators):
    endpoint = aggregators.start()

    def work(rank):
        as_nodes(rank)
        layers = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 1))
        model = DistributedDataParallel(layers)
        observe(optimizer := torch.optim.SGD(model.parameters(), lr=0.01))
        for step in range(STEPS_TO_AGREE + 7):
            if step == 3:
                publish(to_aggregators(1, [endpoint], seats=3))
            optimizer.zero_grad()
            model(torch.tensor([rank])).sum().backward()
            optimizer.step()
        return digest(model.parameters())

    assert len(set(gang.run(work))) == 1
    last = gang.steps()[-1].reduction
    assert (last.mode, last.fits_fixed_point, last.redone) == ("aggregator", False, 0)


def test_outside_a_trainingjob_it_is_plain_ddp(gang):
    gang.environment = {}

    def work(_):
        training = Training()
        training.run(2)
        return training.outcome

    assert_in_step(gang.run(work), ROUNDING)
    assert not gang.records()


@pytest.mark.parametrize("observes", [False, True])
def test_it_sends_one_run_of_heartbeats_with_or_without_observe(gang, observes):
    def work(_):
        training = Training()
        if observes:
            observe(training.optimizer)
        training.run(5)

    gang.run(work)

    lines = (gang.folder / f"rank-1{channels.PULSES_SUFFIX}").read_bytes().splitlines()
    heartbeats = [heartbeat for heartbeat in map(decode_heartbeat, lines) if heartbeat.step_ms]
    assert len({heartbeat.run for heartbeat in heartbeats}) == 1
    assert len(heartbeats) == 4
    assert all(heartbeat.waits for heartbeat in heartbeats)


def test_a_loop_with_no_optimizer_is_followed_too(gang, aggregators):
    endpoint = aggregators.start()

    def work(rank):
        as_nodes(rank)
        adapt_reduction(model := DistributedDataParallel(nn.Linear(3, 3)))
        publish(to_aggregators(1, [endpoint], seats=3))
        for _ in range(STEPS_TO_AGREE + 6):
            model(torch.ones(1, 3)).sum().backward()
            with torch.no_grad():
                model.module.weight -= model.module.weight.grad

    gang.run(work)

    assert modes(gang.steps()) == ["ring", "aggregator"]


@pytest.mark.parametrize("by_initial_size", [True, False])
def test_under_join_it_divides_as_ddp_does_and_tries_the_ring_in_step(
    gang, aggregators, by_initial_size
):
    endpoint = aggregators.start()

    def gradients(rank, model):
        seen, optimizer = [], torch.optim.SGD(model.parameters(), lr=0)
        with model.join(divide_by_initial_world_size=by_initial_size):
            for _ in range(2 + 5 * rank):
                model.zero_grad()
                model(torch.full((1, WIDTH), rank + 1.0)).sum().backward()
                seen.append(model.module[-1].weight.grad.clone())
                optimizer.step()
        return torch.stack(seen)

    def work(rank):
        as_nodes(rank)
        training = Training()
        training.follow(to_aggregators(1, [endpoint], seats=3, trial_every=3), steps=1)
        plain = DistributedDataParallel(copy.deepcopy(training.model.module))
        torch.testing.assert_close(gradients(rank, training.model), gradients(rank, plain))

    gang.run(work)

    assert any(record.reduction and record.reduction.trial for record in gang.records()[2])


class LayerScaled(nn.Module):
    """The gradients of its branch are a millionth of their neighbours' in the bucket."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.full((37,), 1e-6))
        self.last, self.branch, self.first = (nn.Linear(37, 37) for _ in range(3))

    def forward(self, inputs):
        hidden = self.first(inputs)
        return self.last(hidden + self.scale * self.branch(hidden))


@pytest.mark.parametrize("ranks_a_node", [1, 2])
def test_a_gradients_error_is_bounded_by_its_own_largest_value(gang, aggregators, ranks_a_node):
    endpoint = aggregators.start()

    def work(rank):
        as_nodes(rank, ranks_a_node)
        torch.manual_seed(0)
        model = DistributedDataParallel(LayerScaled())
        plain = DistributedDataParallel(copy.deepcopy(model.module))
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        inputs = torch.randn(4, 4, 37)[rank]
        plain(inputs).square().sum().backward()
        everyones = [weight.grad for weight in plain.parameters()]
        del plain
        gc.collect()
        observe(optimizer)

        def run(steps, expected):
            for _ in range(steps):
                optimizer.zero_grad()
                model(inputs).square().sum().backward()
                optimizer.step()
                for weight, exact in zip(model.parameters(), expected, strict=True):
                    assert (weight.grad - exact).abs().max() <= 2e-6 * exact.abs().max()

        def rebuild_buckets():
            model.reducer._reset_state()

        alone = copy.deepcopy(model.module)
        (alone(inputs).square().sum() / 4).backward()
        run(3, everyones)
        publish(to_aggregators(1, [endpoint], seats=4 // ranks_a_node))
        run(STEPS_TO_AGREE + 3, everyones)
        rebuild_buckets()
        run(4, everyones)
        for rebuilds in False, True:
            with model.join():
                run(1, everyones)
                if rebuilds:
                    rebuild_buckets()
                    run(1, everyones)
                if rank == 3:
                    run(3, [weight.grad for weight in alone.parameters()])
        run(4, everyones)

    gang.run(work, ranks=4)

    records = [each.reduction for each in gang.records()[3] if each.reduction]
    assert any(record.redone for record in records), "new buckets take the ring until all know them"
    assert (records[-1].mode, records[-1].redone, records[-1].lost) == ("aggregator", 0, False)


def test_a_probe_has_buckets_timed_for_a_few_steps_and_then_leaves_ddp_alone(gang):
    def work(rank):
        as_nodes(rank)
        training = Training()
        request = ProbeRequest(time=1, buckets=True)
        training.follow(directive(1, None, probe=request), steps=TIMED_STEPS + 2)
        return training.outcome

    assert_in_step(gang.run(work), ROUNDING)
    steps = gang.steps()
    timed = [step.reduction for step in steps if step.reduction]
    assert [(each.mode, each.buckets) for each in timed] == [("ring", BUCKETS)] * TIMED_STEPS
    assert timed[0].latency_ms > 0
    assert (steps[-1].reduction, steps[-1].was_aided) == (None, False)


def test_mistakes_in_the_call_are_named(gang):
    def work(rank):
        with pytest.raises(TypeError, match="takes a DistributedDataParallel, not Linear"):
            adapt_reduction(nn.Linear(1, 1))
        model = DistributedDataParallel(nn.Linear(1, 1))
        with pytest.raises(ValueError, match="bits must be 16 or 32, not 8"):
            adapt_reduction(model, bits=8)
        with pytest.raises(ValueError, match="the same bits"):
            adapt_reduction(model, bits=16 if rank else 32)

    gang.run(work, ranks=2)


def test_a_dead_rank_fails_the_others_as_it_would_on_the_ring(gang, aggregators):
    endpoint, gang.meet_at_the_end = aggregators.start(), False

    def work(rank):
        as_nodes(rank)
        training = Training()
        training.follow(to_aggregators(1, [endpoint], seats=2))
        if rank:
            return
        with pytest.raises(RuntimeError, match=r"(?i)connection (closed|reset)"):
            training.model(torch.ones(WIDTH)).sum().backward()

    gang.run(work, ranks=2)
