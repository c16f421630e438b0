import json
from dataclasses import replace
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from builders import NOW, link_ends, stage_record, step_record
from paceline.analysis.report import analyze
from paceline.api.policy import StragglerPolicySpec
from paceline.telemetry.codec import encode_report
from paceline.telemetry.links import link_timing
from paceline.telemetry.nccl.json_lines import LogDecoder
from paceline.telemetry.sources.base import Host
from paceline.telemetry.sources.steps import StepSource
from paceline.telemetry.steps import join
from paceline.telemetry.summary import PodTelemetry, summarize
from paceline.wire.records import DirectiveState, ReductionRecord


def history_of(records):
    history = StepSource()
    for record in records:
        history.add(record, Host("pod", "node"), NOW)
    return history


def whole_steps(numbers, **changes):
    return [step_record(number, rank, **changes) for number in numbers for rank in range(2)]


def numbers(history):
    return [step.number for step in history.view(NOW).steps]


def timing(near, far):
    return link_timing(stage_record(0, downstream=near), stage_record(1, upstream=far))


@pytest.mark.parametrize(
    ("gaps", "delay"),
    [((0, 0), 100), ((100, 0), 100), ((0, 200), 100)],
    ids=["none", "on the way out", "on the way back"],
)
def test_transfers_that_queue_show_lost_bandwidth(gaps, delay):
    assert timing(*link_ends(100, gaps)) == (delay, gaps)


@pytest.mark.parametrize(
    ("arrived", "gap"),
    [
        pytest.param([60, 290, 465, 680, 862], 0, id="jitter"),
        pytest.param([900, 1020, 1020, 1020, 1020], 0, id="a late receiver"),
        pytest.param(
            [400, 800, 1500, 1500, 2000], 400, id="a narrow link that delivers in bunches"
        ),
    ],
)
def test_the_gap_is_not_misread_from(arrived, gap):
    near, far = link_ends(60, sent_ms=[0, 200, 400, 600, 800], clock_offset_ms=0)

    assert timing(near, replace(far, arrived_ms=arrived)).gap_ms.activations == gap


def test_replicas_that_run_different_plans_make_no_step():
    stages = [stage_record(n % 2, replica=n // 2) for n in range(4)]
    stages[2] = stage_record(0, replica=1, order="FFBWBW")

    with pytest.raises(ValueError, match="do not run one plan"):
        join([step_record(rank=n, world_size=4, stage=stage) for n, stage in enumerate(stages)])


def test_stages_are_ordered_by_index_and_not_by_rank():
    step = join([step_record(rank=rank, stage=stage_record(1 - rank)) for rank in range(2)])

    assert step.pipeline.replicas[0].ranks == (1, 0)


@pytest.mark.parametrize(
    ("second", "complaint"),
    [
        ({"stage": stage_record(0)}, "do not form one pipeline"),
        ({"stage": stage_record(1, own_order="FFBBWW")}, "deadlock"),
        ({"stage": stage_record(1, upstream=link_ends(1, sent_ms=[0])[1])}, "shorter"),
        ({"directive": DirectiveState(generation=1)}, "disagree on the directive"),
    ],
)
def test_records_that_contradict_each_other_make_no_step(second, complaint):
    with pytest.raises(ValueError, match=complaint):
        join(
            [
                step_record(stage=stage_record(0, downstream=link_ends(1)[0])),
                step_record(rank=1, **second),
            ]
        )


@given(st.permutations(whole_steps(range(5)) * 2))
def test_steps_come_out_in_order_and_once_however_records_arrive(records):
    seen = numbers(history_of(records))

    assert seen == sorted(set(seen))
    assert seen[-1] == 4


def test_one_silent_rank_leaves_no_window():
    assert history_of(step_record(number) for number in range(5)).view(NOW) is None


@pytest.mark.parametrize(("step_ms", "patience_s"), [(100, 10), (60_000, 180)])
def test_silence_ends_the_window_after_ten_seconds_or_three_steps(step_ms, patience_s):
    history = history_of(whole_steps(range(3), step_ms=step_ms))

    assert history.view(NOW + timedelta(seconds=patience_s))
    assert history.view(NOW + timedelta(seconds=patience_s + 1)) is None


def test_a_restart_inside_the_pods_starts_a_new_history():
    assert numbers(history_of(whole_steps([7, 8]) + whole_steps([0], run="1.0"))) == [0]


def test_a_chatty_pod_is_thinned_and_crowds_out_no_other():
    chatty, quiet = [step_record(n) for n in range(1000)], [step_record(3)]

    report = summarize({"chatty": PodTelemetry(chatty), "quiet": PodTelemetry(quiet)}, budget=4000)

    assert len(encode_report(report)) <= 4000
    assert report.pods[0].records
    assert report.pods[1].records == tuple(quiet)


def test_nodes_that_thin_differently_keep_steps_in_common():
    records = [step_record(n) for n in range(1, 200)]
    roomy, tight = (
        summarize({"pod": PodTelemetry(records)}, budget=size).pods[0].records
        for size in (10**6, 1500)
    )

    assert set() < set(tight) < set(roomy)


@pytest.mark.parametrize(
    ("how", "timed", "kept"),
    [
        pytest.param({}, range(21, 29), range(21, 29), id="buckets that the operator asked for"),
        pytest.param({"mode": "aggregator", "trial": True}, [29, 30], [29, 30], id="a trial"),
        pytest.param({}, range(1, 61), range(4, 61, 4), id="a library that times every step"),
    ],
)
def test_short_steps_are_thinned_around_the_few_that_were_timed_on_the_ring(how, timed, kept):
    bucket = {"buckets": 1, "bucket_bytes": (4,), "ready_ms": (1.0,), "done_ms": (2.0,)}
    reduction = ReductionRecord(nodes=2, bits=32, values=1, **bucket, **how)
    records = [step_record(n, reduction=reduction if n in timed else None) for n in range(1, 61)]

    sent = summarize({"pod": PodTelemetry(records)}).pods[0].records

    assert [record.step for record in sent if record.reduction] == list(kept)
    assert 8 < len(sent) <= 16


def transfer_lines(rank, numbered):
    """Each is a sequence number, an operation, its microseconds, and when it ended."""
    header = {"id": "c", "rank": rank, "n_ranks": 2, "nnodes": 2, "comm_name": "pp"}
    return b"".join(
        json.dumps(
            {
                "header": header,
                "metadata": {"hostname": f"host-{rank}", "pid": 1, "dump_timestamp_us": ended_us},
                "p2p_perf": {
                    "p2p": operation,
                    "p2p_sn": number,
                    "p2p_msg_size_bytes": 1024,
                    "p2p_exec_time_us": us,
                    "p2p_peer": 1 - rank,
                },
            }
        ).encode()
        + b"\n"
        for number, operation, us, ended_us in numbered
    )


def transfers(steps, slow_from, missed):
    """Each end waits for the other in turn, and the link takes 1 ms until it takes 40."""
    logs = {}
    for rank in 0, 1:
        lines, now_us = [], 0
        for step in range(steps):
            link_us = 40_000 if step >= slow_from else 1000
            for turn, operation in enumerate(("Send", "Recv")[:: 1 - 2 * rank] * 4):
                now_us += 100_000 + link_us
                us = link_us + 90_000 * (turn // 2 % 2 == rank)
                lines.append((8 * step + turn + 1, operation, us, now_us))
        logs |= LogDecoder().decode(transfer_lines(rank, lines[missed * (rank == 0) :]))
    return analyze(logs, StragglerPolicySpec()).findings


@pytest.mark.parametrize("missed", [0, 203], ids=["whole logs", "after an agent's restart"])
def test_no_wait_passes_for_a_slow_link_and_a_slow_link_is_found(missed):
    assert transfers(100, 100, missed) == []
    assert {(f.kind, *sorted(f.hosts)) for f in transfers(100, 70, missed)} == {
        ("Network", "host-0", "host-1")
    }
