import json
import os
import tracemalloc
from pathlib import Path

import pytest

from builders import step_record
from paceline import tailing
from paceline.tailing import FolderTail
from paceline.wire.records import Heartbeat
from paceline_agent.collector import Collector


@pytest.fixture
def volume(tmp_path):
    folder = tmp_path / "pod-uid/volumes/kubernetes.io~empty-dir/paceline-telemetry"
    folder.mkdir(parents=True)
    return folder


def append(volume, data):
    with (volume / "rank-0.steps.jsonl").open("ab") as file:
        file.write(data)


def lines_of(tail):
    return b"".join(block for _, block in tail.poll()).splitlines()


def claimed(pods_folder):
    """A collector whose pods the operator has said are its own."""
    collector = Collector(pods_folder)
    collector.collect()
    collector.delivered()
    return collector


def steps(report):
    return {pod.pod_uid: [record.step for record in pod.records] for pod in report.pods}


def test_each_line_is_read_once_and_only_when_whole(volume):
    tail = FolderTail(volume)
    append(volume, b"one\ntw")
    assert lines_of(tail) == [b"one"]
    assert lines_of(tail) == []

    append(volume, b"o\n")
    assert lines_of(tail) == [b"two"]


def test_what_was_read_is_freed_and_a_new_agent_starts_after_it(volume):
    append(volume, b"old\n" * 200_000)
    lines_of(FolderTail(volume))
    assert (volume / "rank-0.steps.jsonl").stat().st_blocks * 512 <= 8192

    append(volume, b"new\n")
    assert lines_of(FolderTail(volume)) == [b"new"]


def test_a_long_backlog_is_skipped_to_a_whole_line(volume, monkeypatch):
    monkeypatch.setattr(tailing, "MAX_READ_BYTES", 1000)
    append(volume, b"".join(b"%06d\n" % n for n in range(100_000)))
    lines = lines_of(FolderTail(volume))

    assert lines[-1] == b"099999"
    assert {len(line) for line in lines} == {6}
    assert len(lines) == 1000 // 7


def test_a_truncated_file_is_read_from_its_start(volume):
    tail = FolderTail(volume)
    append(volume, b"a long first line\n")
    lines_of(tail)
    (volume / "rank-0.steps.jsonl").write_bytes(b"short\n")

    assert lines_of(tail) == [b"short"]


def test_links_and_pipes_are_left_alone_and_nothing_stays_open(volume, tmp_path):
    outside = tmp_path / "outside"
    outside.write_text("not the pod's\n")
    (volume / "link.log").symlink_to(outside)
    os.mkfifo(volume / "pipe.log")
    append(volume, b"mine\n")
    open_before = set(Path("/proc/self/fd").iterdir())

    assert lines_of(FolderTail(volume)) == [b"mine"]
    assert outside.read_text() == "not the pod's\n"
    assert set(Path("/proc/self/fd").iterdir()) == open_before


def test_a_pod_is_known_by_its_path_and_its_garbage_is_skipped(volume, tmp_path):
    (tmp_path / "pod-without-telemetry").mkdir()
    append(volume, b"\xff{\n" + step_record(1).encode() + b'{"step": 2}\n')

    assert steps(claimed(tmp_path).collect()) == {"pod-uid": [1]}


def test_the_latest_steps_are_kept_until_they_are_delivered(volume, tmp_path):
    collector = claimed(tmp_path)
    for step in range(30):
        append(volume, step_record(step).encode())
        collector.collect()
    assert steps(collector.collect()) == {"pod-uid": list(range(22, 30))}

    collector.delivered()
    assert steps(collector.collect()) == {"pod-uid": []}


def test_another_operators_pod_is_named_but_never_read(volume, tmp_path):
    append(volume, step_record(1).encode())
    collector = Collector(tmp_path)
    for _ in range(2):
        assert steps(collector.collect()) == {"pod-uid": []}
        collector.delivered(strangers=["pod-uid"])

    assert steps(claimed(tmp_path).collect()) == {"pod-uid": [1]}


def test_an_endless_line_costs_bounded_memory_and_hides_no_later_step(volume, tmp_path):
    collector = claimed(tmp_path)
    tracemalloc.start()
    for _ in range(24):
        append(volume, b"x" * 2**20)
        assert steps(collector.collect()) == {"pod-uid": []}
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    append(volume, b"\n" + step_record(7).encode())

    assert peak < 6 * 2**20
    assert steps(collector.collect()) == {"pod-uid": [7]}


def test_a_pod_can_speak_neither_for_another_nor_for_its_nodes_paths(volume, tmp_path):
    forged = {"pod_uid": "victim", "paths": {"probes": [{"path": "spine-1", "dead": True}]}}
    line = json.dumps(json.loads(step_record(1).encode()) | forged | {"anomalies": [{}]})
    append(volume, line.encode() + b"\n")

    report = claimed(tmp_path).collect()

    assert (steps(report), report.paths, report.symptoms) == ({"pod-uid": [1]}, None, ())


def test_a_newer_librarys_lines_are_used_if_they_can_be_and_else_skipped(volume, tmp_path, caplog):
    for step, news in enumerate([{"version": 2}, {"a_later_field": 1}]):
        fields = json.loads(step_record(step).encode()) | news
        append(volume, json.dumps(fields).encode() + b"\n")

    assert steps(claimed(tmp_path).collect()) == {"pod-uid": [1]}
    assert "version" in caplog.text


def heartbeats_reported(volume, world_size, steps_ms):
    collector, reported = claimed(volume.parents[3]), []
    for step, ms in enumerate(steps_ms):
        beat = Heartbeat(
            run="0", rank=0, world_size=world_size, pid=1, steps_done=step + 1, step_ms=ms
        )
        with (volume / "rank-0.pulses.jsonl").open("ab") as file:
            file.write(beat.encode())
        (heard,) = collector.collect().pods[0].pulses
        collector.delivered()
        reported += [step] * bool(heard.step_ms)
    return reported


def test_a_large_job_reports_few_steps_until_its_pace_moves_and_is_always_heard(volume):
    reported = heartbeats_reported(volume, 512, [1000] * 50 + [3000] + [1000] * 49 + [1300] * 5)

    assert reported == [*range(25), 64, 101, 102, 103, 104]


def test_a_small_job_reports_every_step(volume):
    assert heartbeats_reported(volume, 8, [1000] * 50) == [*range(50)]


def inspector_lines(numbers, version="v4.0"):
    def line(number):
        us = 10**9 + 1000 * number
        where = {"hostname": "h", "pid": 1, "dump_timestamp_us": us}
        perf = {"coll": "AllReduce", "coll_sn": number, "coll_msg_size_bytes": 2**20}
        perf |= {
            "coll_exec_time_us": 5,
            "event_trace_ts": {"kernel_events": [{"kernel_stop_ts": us}]},
        }
        return {
            "header": {"id": "c", "rank": 0, "n_ranks": 2, "nnodes": 2},
            "metadata": where | {"inspector_output_format_version": version},
            "coll_perf": perf,
        }

    return "".join(json.dumps(line(number)) + "\n" for number in numbers)


def test_thousands_of_equal_operations_are_summed_by_the_steps_that_the_rank_reports(
    volume, tmp_path
):
    collector, parts = claimed(tmp_path), []
    for step in range(4):
        ended_us = 10**9 + 1000 * (2000 * step + 1999)
        beat = Heartbeat(
            run="0", rank=0, world_size=2, pid=1, steps_done=step + 1, ended_us=ended_us
        )
        with (volume / "rank-0.pulses.jsonl").open("ab") as file:
            file.write(beat.encode())
        with (volume / "h-pid1.log").open("a") as file:
            file.write(inspector_lines(range(2000 * step, 2000 * (step + 1))))
        parts += collector.collect().pods[0].sums
        collector.delivered()

    ((_, (step, _, count, total_us, *_)),) = parts[-1].streams
    assert (parts[-1].steps[:2], step, count, total_us) == ((3, 2 * 10**6), 3, 2000, 10_000)


def test_a_backlog_that_is_skipped_is_counted_and_idle_files_take_no_share(
    volume, tmp_path, monkeypatch
):
    collector, lines = claimed(tmp_path), inspector_lines(range(1000, 2000))
    monkeypatch.setattr(tailing, "MAX_READ_BYTES", len(lines) // 4)
    for rank in range(8):
        (volume / f"rank-{rank}.pulses.jsonl").touch()
    (volume / "h-pid1.log").write_text(lines)

    (part,) = collector.collect().pods[0].sums

    assert part.lost == pytest.approx(750, abs=5)


def test_an_unknown_version_of_inspectors_format_is_named(volume, tmp_path, caplog):
    (volume / "h-pid1.log").write_text(inspector_lines(range(3), version="v9.1"))

    assert claimed(tmp_path).collect().pods[0].sums
    assert "v9.1" in caplog.text


def test_an_older_library_need_send_only_what_the_first_did(volume, tmp_path):
    append(volume, b'{"run": "0", "rank": 0, "world_size": 2, "step": 3, "step_ms": 9}\n')

    assert steps(claimed(tmp_path).collect()) == {"pod-uid": [3]}


def test_a_rank_whose_lifeline_has_no_writer_is_reported_as_gone(volume, tmp_path):
    os.mkfifo(volume / "rank-5.lifeline")

    (pod,) = claimed(tmp_path).collect().pods

    assert (pod.gone_ranks, pod.gil_holders) == ((5,), ())
