"""torch's own schedules, adopted in place. A torch is supported when this file passes on it."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import schedules

from paceline.pipeline import Problem, interleaved_one_f_one_b, peak_activations
from paceline.telemetry.sources.steps import typical_timings
from paceline.wire.channels import MAX_ACTIVATIONS_ENV
from paceline_torch._agreement import ballot as _ballot
from paceline_torch._plugins.pipeline import memory
from paceline_torch._plugins.pipeline import schedules as runtime
from paceline_torch._report import Reporter
from pauses import PAUSE_MS, shared_pauses
from pipelines import (
    MICROBATCHES,
    Job,
    instrument,
    with_and_without,
    with_ddp,
    with_fsdp,
    with_tensor_parallelism,
)
from ranks import STEPS_TO_AGREE, WIDTH, directive, plain_layers, publish

interleaved = partial(Job, "ScheduleInterleaved1F1B", chunks=2)

JOBS = {
    "1F1B": Job(ranks=4),
    "1F1B with DDP": Job(parallel=with_ddp),
    "1F1B with FSDP": Job(parallel=with_fsdp),
    "1F1B with FSDP that reshards": Job(parallel=partial(with_fsdp, reshard=True)),
    "1F1B with tensor parallelism": Job(parallel=with_tensor_parallelism),
    "interleaved round a ring": interleaved(ranks=4),
    "interleaved with DDP": interleaved(parallel=with_ddp),
    "interleaved with FSDP": interleaved(parallel=with_fsdp),
    "four stages a rank with FSDP": interleaved(chunks=4, parallel=with_fsdp),
    "interleaved with tensor parallelism": interleaved(parallel=with_tensor_parallelism),
    "zero-bubble": Job("ScheduleInterleavedZeroBubble", ranks=4, chunks=2),
    "zero-bubble in a V": Job("ScheduleZBVZeroBubble", chunks=2),
}


def watch(gang, job, steps, ranks):
    def work(_):
        instrument()
        job.build().run(steps)

    gang.run(work, ranks)


def send(training, order, generation=1):
    publish(directive(generation, order))
    return training.run(STEPS_TO_AGREE + 1)


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_every_number_is_the_stock_schedules_under_any_order(gang, job):
    first, second = job.orders(2)
    last_link = job.ranks - 1 if job.ranks > 2 and job.chunks > 1 else 0
    courses = [(first, ()), (second, (last_link,)), (None, ())]

    for stock, ours in gang.run(lambda _: with_and_without(job, courses), ranks=4):
        assert ours == stock

    assert all(any(step.follows(*course) for step in gang.steps()[1:]) for course in courses)
    assert not gang.steps()[-1].directed_order
    if "ZeroBubble" not in job.schedule:
        for record in (record for records in gang.records() for record in records):
            assert record.stage.peak_activations == peak_activations(record.stage.order)


@pytest.mark.parametrize("job", [Job(), interleaved()], ids=["1F1B", "interleaved"])
def test_evaluation_under_a_new_order_is_the_stock_schedules(gang, job):
    courses = [(order, (0,)) for order in job.orders(2)]

    def work(_):
        return with_and_without(job, courses, lambda training: training.run(1, evaluate=True))

    for stock, ours in gang.run(work, ranks=2):
        assert ours == stock


@pytest.mark.parametrize("job", [Job(), interleaved()], ids=["1F1B", "interleaved"])
def test_before_and_after_a_remedy_it_makes_exactly_the_stock_calls(gang, job):
    def work(_):
        calls, start = [], schedules._batch_p2p

        def noting(operations, **kwargs):
            calls.extend((op.op.__name__, op.peer) for op in operations)
            return start(operations, **kwargs)

        def one_step(training):
            calls.clear()
            training.run(1)
            return list(calls)

        def layers(stage):
            module = plain_layers(stage)
            module.register_forward_hook(lambda *_: calls.append(f"F{stage}"))
            module[0].weight.register_hook(lambda _: calls.append(f"B{stage}"))
            return module

        schedules._batch_p2p, job.layers = noting, layers
        stock = one_step(job.build().run(1))
        instrument()
        before = one_step(training := job.build().run(1))
        during = one_step(send(training, job.orders(1)[0]))
        return stock, before, during, one_step(send(training, None, 2))

    for stock, before, during, after in gang.run(work, ranks=2):
        assert before == stock == after != during


def test_the_planners_interleaved_order_is_torchs(gang):
    watch(gang, interleaved(ranks=4), steps=1, ranks=4)

    pipeline = gang.steps()[0].pipeline
    assert pipeline.own_order == interleaved_one_f_one_b(pipeline.measured)


@pytest.mark.parametrize("job", [Job(ranks=4), interleaved(ranks=4), interleaved()])
def test_where_receives_stay_as_on_nccl_no_order_deadlocks_even_if_each_transfer_blocks(job):
    shape = Problem.even(MICROBATCHES, [99] * job.ranks, job.placement)
    for order in job.orders(5):
        queues = {}
        for rank in range(job.ranks):
            lowered = runtime.lower(shape, order, rank, split=False, early_from=())
            names = ((a.computation_type.name, a) for a in lowered)
            queues[rank] = [
                (name[-1], a.stage_index - (name in ("RECV_F", "SEND_B")), a.microbatch_index)
                for name, a in names
                if name.startswith(("SEND", "RECV"))
            ]
        while met := [
            q for q in queues.values() if q and sum(p[:1] == q[:1] for p in queues.values()) == 2
        ]:
            for queue in met:
                queue.pop(0)
        assert not any(queues.values())


def with_dropout(stage):
    return nn.Sequential(plain_layers(stage), nn.Dropout(0.2))


def tied():
    first = []

    def layers(stage):
        module = plain_layers(stage)
        first[:] = [module[0].weight] if stage < 2 else first
        module[0].weight = first[0]
        return module

    return layers


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (Job("ScheduleGPipe"), "it has a loop of its own"),
        (Job("ScheduleLoopedBFS", chunks=2), "it takes microbatches out of order"),
        (Job("ScheduleDualPipeV", chunks=2), "it overlaps forward and backward passes"),
        (interleaved(layers=with_dropout), "a rank draws random numbers in more than one place"),
        (interleaved(layers=tied()), "two stages on a rank share a weight"),
    ],
    ids=["GPipe", "LoopedBFS", "DualPipeV", "dropout", "tied weights"],
)
def test_what_another_order_would_change_is_declined_by_name_and_trains_as_before(
    gang, job, reason
):
    courses = [(job.orders(1)[0], ())]

    for stock, ours in gang.run(lambda _: with_and_without(job, courses), ranks=2):
        assert ours == stock

    assert gang.steps()[-1].cannot_replan.startswith(
        f"{job.schedule} cannot be re-planned: {reason}"
    )
    assert not any(step.directed_order for step in gang.steps())


def test_dropout_on_one_stage_a_rank_draws_the_same_numbers_under_any_order(gang):
    job = Job(layers=with_dropout)
    courses = [(job.orders(1)[0], ())]

    for stock, ours in gang.run(lambda _: with_and_without(job, courses), ranks=2):
        assert ours == stock

    assert gang.steps()[-1].directed_order


def test_dropout_that_begins_after_the_first_steps_is_seen_before_a_plan_is_taken(gang):
    job = interleaved(layers=with_dropout)

    def work(_):
        instrument()
        training = job.build()
        for is_training in False, True:
            for stage in training.stages:
                stage.submod.train(is_training)
            training.run(3)
        send(training, job.orders(1)[0])

    gang.run(work, ranks=2)

    assert not gang.steps()[5].cannot_replan
    assert "draws random numbers" in gang.steps()[-1].directive.refusal.reason
    assert not any(step.directed_order for step in gang.steps())


@pytest.mark.parametrize("delegated", [(), (0,)], ids=["direct", "delegated"])
def test_a_step_that_fails_before_it_has_sent_anything_can_be_tried_again(gang, delegated):
    job = Job()

    def refuse(*_):
        raise ValueError("a bad batch")

    def fail_once(training):
        if dist.get_rank() == 0:
            batch = torch.ones(2 * MICROBATCHES, WIDTH)
            hook = training.stages[0].submod.register_forward_pre_hook(refuse)
            with hook, pytest.raises(RuntimeError, match="failed to run forward"):
                training.schedule.step(batch)
        training.run(2)

    courses = [(job.orders(1)[0], delegated)]
    for stock, ours in gang.run(lambda _: with_and_without(job, courses, fail_once), ranks=2):
        assert ours == stock

    assert gang.steps()[-1].directed_order
    assert [step.number for step in gang.steps()] == list(range(STEPS_TO_AGREE + 4))


def test_a_torch_that_lacks_something_is_declined_whatever_its_number(gang):
    def work(rank):
        instrument()
        if rank == 1:
            del schedules._PipelineScheduleRuntime._prepare_schedule_with_comms
        Job().build().run(2)

    gang.run(work, ranks=2)

    assert "this torch lacks _PipelineScheduleRuntime._prepare" in gang.steps()[-1].cannot_replan


def test_an_order_that_the_job_loads_itself_becomes_its_own(gang):
    job = interleaved()

    def work(_):
        instrument()
        training = send(job.build().run(1), job.orders(1)[0])
        schedule = training.schedule
        forwards_first = {
            rank: sorted(filter(None, own), key=lambda a: a.computation_type.name != "FORWARD")
            for rank, own in schedule.pipeline_order.items()
        }
        publish("")
        schedule._prepare_schedule_with_comms(forwards_first)
        training.run(1)

    gang.run(work, ranks=2)

    last = gang.steps()[-1]
    assert (last.number, last.directed_order) == (STEPS_TO_AGREE + 2, None)
    assert last.directive.instructions == ()
    assert peak_activations(last.pipeline.own_order[0]) == 2 * MICROBATCHES


def test_a_schedule_that_the_job_drops_takes_its_model_with_it(gang):
    def work(_):
        instrument()
        training = send(Job().build().run(1), Job().orders(1)[0])
        schedule, stage = weakref.ref(training.schedule), weakref.ref(training.stages[0])
        del training
        gc.collect()
        return schedule(), stage()

    assert gang.run(work, ranks=2) == [(None, None)] * 2


class Wide(nn.Module):
    """It keeps 4 MiB for each microbatch, in the result of its tanh."""

    def __init__(self, stage):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.linear(x).unsqueeze(-1).expand(-1, -1, 2**16).tanh().mean(-1)


@pytest.mark.parametrize(
    ("free_mib", "stated", "cap"),
    [(1, "", 2), (28, "", 5), (1000, "", 8), (1, "6", 6), (99, "1", 2)],
)
def test_the_cap_is_what_half_the_free_memory_holds_unless_it_is_stated(
    gang, monkeypatch, free_mib, stated, cap
):
    monkeypatch.setattr(memory, "free_bytes", lambda _: free_mib * 2**20)
    gang.environment[MAX_ACTIVATIONS_ENV] = stated

    watch(gang, Job(layers=Wide), steps=2, ranks=2)

    assert gang.steps()[-1].pipeline.measured.max_activations[0] == cap


def test_a_plan_is_refused_if_the_memory_has_gone_since_it_was_measured(gang):
    job = Job(layers=Wide)

    def work(_):
        instrument()
        training = job.build().run(2)
        memory.free_bytes = lambda _: 2**20
        send(training, job.orders(1)[0])

    gang.run(work, ranks=2)

    assert "MiB more, and 0 are spare" in gang.steps()[-1].directive.refusal.reason


@pytest.mark.parametrize("slow", range(3))
@pytest.mark.parametrize("job", [Job(ranks=3), interleaved(ranks=4)], ids=["1F1B", "interleaved"])
def test_under_the_jobs_own_order_a_slow_rank_shows_on_no_link(gang, monkeypatch, job, slow):
    pause = shared_pauses(monkeypatch)

    def work(rank):
        instrument()
        training = job.build()
        for stage in training.stages if rank == slow else ():
            stage.submod.register_forward_hook(pause)
        training.run(3)

    gang.run(work, ranks=job.ranks)

    timings = typical_timings(gang.steps()[1:])
    assert [ms >= PAUSE_MS for ms in timings.forward_ms] == [r == slow for r in job.placement]
    assert max(timings.link_delay_ms) < PAUSE_MS / 4


@pytest.mark.parametrize(
    ("parallel", "synchronized"), [(with_fsdp, ()), (with_tensor_parallelism, (0, 1))]
)
def test_ranks_say_whether_their_operations_wait_for_other_pipelines(gang, parallel, synchronized):
    watch(gang, Job(parallel=parallel), steps=2, ranks=4)

    assert {each.synchronized for each in gang.steps()[-1].pipeline.replicas} == {synchronized}


@pytest.mark.parametrize("parallel", [with_fsdp, with_tensor_parallelism])
def test_a_wait_for_a_slow_peer_passes_for_neither_compute_nor_a_link(gang, monkeypatch, parallel):
    pause, job = shared_pauses(monkeypatch), Job(parallel=parallel)

    def work(rank):
        instrument()
        training = job.build()
        if rank == 0:
            training.stages[0].submod.register_forward_pre_hook(pause)
        training.run(3)

    gang.run(work, ranks=4)

    slow, waiting = gang.steps()[-1].pipeline.replicas
    assert slow.measured.rank_ms(0) - slow.stall_ms[0] > PAUSE_MS / 2
    assert waiting.measured.rank_ms(0) - waiting.stall_ms[0] < PAUSE_MS / 2
    assert max(*slow.measured.link_delay_ms, *waiting.measured.link_delay_ms) < PAUSE_MS / 4


@pytest.mark.parametrize("when", ["before a plan", "under a plan"])
def test_a_failure_on_one_rank_is_one_line_in_its_log_and_changes_no_number(
    gang, monkeypatch, when
):
    job = interleaved()
    first, second = job.orders(2)
    courses = [(None if when == "before a plan" else first, ()), (second, ())]
    monkeypatch.setattr(_ballot, "ANSWER_S", 0.5)

    def fail_once_watched(training):
        if dist.get_rank() == 1 and gang.records():
            Reporter.add = lambda *_: 1 / 0
        training.run(1)

    for stock, ours in gang.run(lambda _: with_and_without(job, courses, fail_once_watched), 2):
        assert ours == stock

    assert gang.heartbeats(1)[-1].failure == "ZeroDivisionError: division by zero"
    assert gang.heartbeats(1)[-1].exited
    assert gang.records()[0][-1].stage.order != second[0]
    assert gang.log(1).count("Paceline is off in this process, and training goes on") == 1
