import json
import os
import tracemalloc
from pathlib import Path

import pytest

from builders import step_record
from paceline import tailing
from paceline.tailing import FolderTail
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
    return b"".join(tail.poll().values()).splitlines()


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
    FolderTail(volume).poll()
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
    tail.poll()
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


def test_an_older_library_need_send_only_what_the_first_did(volume, tmp_path):
    append(volume, b'{"run": "0", "rank": 0, "world_size": 2, "step": 3, "step_ms": 9}\n')

    assert steps(claimed(tmp_path).collect()) == {"pod-uid": [3]}
