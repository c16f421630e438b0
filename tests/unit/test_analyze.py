"""The command: its outputs, and its way with bad input."""

import gzip
import json

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st

from analyzing import HOSTILE, analyze, findings, hostile_logs, verdict
from captures import CAPTURES, LATE, edited, logs_of, write_logs
from paceline.analysis import report
from paceline.api.policy import StragglerPolicySpec
from paceline.telemetry.nccl.json_lines import MAX_LINE_BYTES, LogDecoder
from paceline.telemetry.nccl.operations import count

CAPTURE = "st-230-late-verbose"
LOGS = logs_of(CAPTURE)
LINE = next(iter(LOGS.values())).splitlines()[5] + b"\n"


def test_findings_come_first_and_then_the_four_views():
    result = analyze(CAPTURES / CAPTURE)
    parts = "Compute: node2", "Summary", "Over time", "By host", "By communicator class"

    assert result.exit_code == 0
    assert sorted(parts, key=result.stdout.index) == list(parts)


def test_bus_bandwidth_is_what_the_plugin_itself_reports():
    records = [json.loads(line) for log in LOGS.values() for line in log.splitlines()]
    buckets = json.loads(analyze(CAPTURES / CAPTURE, "--json").stdout)["views"]["buckets"]

    for bucket in (bucket for bucket in buckets if bucket["operation"] not in ("Send", "Recv")):
        logged = [
            perf["coll_busbw_gbs"]
            for record in records
            if (perf := record.get("coll_perf"))
            and (perf["coll"], perf["coll_msg_size_bytes"], record["header"]["n_ranks"])
            == (bucket["operation"], bucket["size_bytes"], bucket["ranks"])
        ]
        spread = bucket["bandwidth"]
        assert (spread["count"], spread["min"], spread["max"]) == pytest.approx(
            (len(logged), min(logged), max(logged)), rel=1e-3
        )
    assert len(buckets) == 10


@pytest.mark.parametrize(
    ("spoil", "notice"),
    [
        pytest.param(
            lambda log: b"\xef\xbb\xbf" + log.replace(b"\n", b"\r\n\r\n"), "", id="Windows"
        ),
        pytest.param(lambda log: log.replace(b'"pid"', b'"later":[1],"pid"'), "", id="new keys"),
        pytest.param(lambda log: b"\0" * 5000 + log, "", id="a hole"),
        pytest.param(lambda log: log[:-100], "4 lines: cut off", id="cut off"),
        pytest.param(lambda log: b"\xff\xfe junk\n{}\n" + log, "4 lines: not an", id="junk"),
        pytest.param(lambda log: log + log[:5000], "a repeat", id="written again"),
        pytest.param(lambda log: b'{"a":' + b"[" * 10**5 + b"\n" + log, "nested", id="deep"),
        pytest.param(
            lambda log: b"x" * 2 * MAX_LINE_BYTES + b"\n" + log, "4 lines: long", id="long"
        ),
        pytest.param(
            lambda log: gzip.compress(log)[:-300], "not be read to the end", id="cut gzip"
        ),
        pytest.param(
            lambda log: LINE.replace(b'bytes":', b'bytes":18446744073709551') + log,
            "4 lines: an impossible size",
            id="huge size",
        ),
    ],
)
def test_a_spoiled_log_keeps_its_verdict_and_the_damage_is_counted(spoil, notice, tmp_path):
    write_logs(tmp_path, {name: spoil(log) for name, log in LOGS.items()})

    assert verdict(tmp_path) == [LATE]
    messages = analyze(tmp_path).stderr
    assert notice in messages if notice else messages == ""


def test_logs_are_found_in_nested_folders_among_other_files(tmp_path):
    suffixes = ".log", ".jsonl", ".LOG.gz", ".log.1"
    logs = {
        f"run [1]/{name}/out{suffix}": gzip.compress(log) if "gz" in suffix else log
        for (name, log), suffix in zip(LOGS.items(), suffixes, strict=True)
    }
    write_logs(tmp_path, logs | {"notes.txt": b"hello", "train.log": b"loss 1.0\n"})
    (tmp_path / "loop").symlink_to(tmp_path)

    assert verdict(tmp_path, tmp_path / "run [1]") == [LATE]
    assert "notes.txt: not Inspector output" in analyze(tmp_path).stderr


def test_logs_without_timestamps_are_judged_and_that_is_said(tmp_path):
    def untimed(record, perf):
        record["metadata"]["dump_timestamp_us"] = 0
        for kernel in perf["event_trace_ts"]["kernel_events"]:
            kernel["kernel_stop_ts"] = 0

    write_logs(tmp_path, edited(CAPTURE, untimed))

    assert verdict(tmp_path) == [LATE]
    assert "tell too little time" in analyze(tmp_path).stderr


def test_a_log_that_ends_early_is_named(tmp_path):
    write_logs(
        tmp_path, {n: log[: len(log) // 4] if "node0" in n else log for n, log in LOGS.items()}
    )

    assert verdict(tmp_path) == [LATE]
    assert "node0 end early" in analyze(tmp_path).stderr


def test_too_little_is_never_called_healthy(tmp_path):
    result = analyze(write_logs(tmp_path, {"one.log": LINE}))

    assert "too little was logged" in result.stdout


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({}, "no files"),
        ({"a.log": b"hello\n"}, "a.log: holds no"),
        ({"operations.parquet": b"x"}, "not a"),
    ],
)
def test_with_nothing_usable_it_says_why_and_fails(files, reason, tmp_path):
    result = analyze(write_logs(tmp_path, files), "--json")

    assert (result.exit_code, result.stdout) == (1, "")
    assert reason in result.stderr


@given(st.lists(st.tuples(st.integers(0, len(LINE) - 2), st.binary(max_size=3)), max_size=3))
def test_a_damaged_line_is_used_or_counted_and_spares_its_neighbours(damage):
    line, decoder = bytearray(LINE), LogDecoder()
    for at, replacement in damage:
        line[at : at + 1] = replacement
    neighbours = LOGS[max(LOGS)].splitlines(keepends=True)[:2]

    used = count(decoder.decode(neighbours[0] + bytes(line) + b"\n" + neighbours[1]))

    assert used >= 2
    assert used + decoder.skipped.total() >= 3


@given(
    st.sampled_from([b"_sn", b"_us", b"_bytes", b"rank", b"ranks"]),
    st.integers(0, 2**62),
    st.data(),
)
def test_no_number_in_a_log_can_crash_the_analysis(key, number, data):
    lines = [line for log in LOGS.values() for line in log.splitlines(keepends=True)[:90]]
    for at in data.draw(st.lists(st.integers(0, len(lines) - 1), min_size=1, max_size=3)):
        before, marker, after = lines[at].partition(key + b'":')
        lines[at] = before + marker + b"%d" % number + after.lstrip(b"0123456789")
    operations = LogDecoder().decode(b"".join(lines))

    result = report.analyze(operations, StragglerPolicySpec())

    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["records"] >= len(lines) - 3


@pytest.mark.parametrize("capture", [CAPTURE, "mp-1f1b", "mp-230-prom-late"])
def test_a_store_gives_what_its_logs_gave(capture, tmp_path):
    direct = json.loads(analyze(CAPTURES / capture, "--json", "--parquet", tmp_path / "a*").stdout)
    stored = json.loads(analyze(tmp_path / "a*", "--json").stdout)

    assert (stored["findings"], stored["views"]) == (direct["findings"], direct["views"])
    assert duckdb.sql(f"SELECT count(*) FROM '{tmp_path}/*/*.parquet'").fetchall() == [
        (direct["records"],)
    ]


def test_a_store_is_never_overwritten_and_a_later_format_is_refused(tmp_path):
    analyze(CAPTURES / CAPTURE, "--parquet", tmp_path)
    assert "exists" in analyze(CAPTURES / "mp-1f1b", "--parquet", tmp_path).stderr
    assert verdict(tmp_path) == [LATE]

    options = "KV_METADATA {paceline_format: '2'}"
    duckdb.sql(f"COPY (SELECT 1) TO '{tmp_path}/operations.parquet' ({options})")
    assert "format version 2" in analyze(tmp_path).stderr


def test_a_bad_query_is_an_error():
    result = analyze(CAPTURES / CAPTURE, "--sql", "SELECT nothing FROM operations")

    assert result.exit_code == 1
    assert "nothing" in result.stderr


def test_a_hostname_stays_text_in_sql_and_the_terminal(tmp_path):
    logs = hostile_logs(tmp_path)
    rows = analyze(logs, "--json", "--sql", "SELECT min(host) AS host FROM operations")

    assert json.loads(rows.stdout) == [{"host": HOSTILE}]
    assert findings(logs)[0]["hosts"] == [HOSTILE]
    assert "[red]?[2J" in analyze(logs).stdout
