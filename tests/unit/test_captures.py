"""Verdicts on real logs, as they are and as they might have been."""

import json

import pytest

from analyzing import analyze, findings, verdict
from captures import CAPTURES, LATE, LINK, TRUTH, edited, logs_of, write_logs

LOGS = [capture for capture in TRUTH if "prom" not in capture]
ONE_STREAM = ["st-230-late-verbose", "st-230-link-verbose", "st-228-link"]


def expected(capture):
    return [TRUTH[capture][0]] if TRUTH[capture][0] else []


@pytest.mark.parametrize("capture", TRUTH)
def test_each_capture_gets_its_verdict(capture):
    found = findings(CAPTURES / capture)

    assert [(finding["kind"], finding["hosts"]) for finding in found] == expected(capture)
    if steps := TRUTH[capture][1]:
        assert (found[0]["first_step"], found[0]["last_step"]) == pytest.approx(steps, abs=1)
        assert found[0]["ended"]


def test_only_ring_order_and_thin_logs_make_a_place_likely():
    likely = {capture for capture in TRUTH for f in findings(CAPTURES / capture) if f["likely"]}

    assert likely == {c for c in TRUTH if "link" in c or "prom" in c or "sparse" in c}


def test_all_captures_in_one_folder_are_judged_apart():
    assert sorted(verdict(CAPTURES)) == sorted(v for capture in TRUTH for v in expected(capture))


@pytest.mark.parametrize("capture", LOGS)
def test_names_sizes_and_clocks_do_not_matter(capture, tmp_path):
    names = {"node0": "zeta", "node1": "b", "node2": "gpu-9", "node3": "a"}

    def disguise(record, perf):
        skew = 3_600_000_000 * int(record["metadata"]["hostname"][-1])
        record["metadata"]["hostname"] = names[record["metadata"]["hostname"]]
        record["metadata"]["dump_timestamp_us"] += skew
        for kernel in perf.get("event_trace_ts", {}).get("kernel_events", []):
            kernel["kernel_stop_ts"] += skew
        perf[next(key for key in perf if key.endswith("size_bytes"))] *= 3

    assert verdict(write_logs(tmp_path, edited(capture, disguise))) == [
        (kind, [names[host] for host in hosts]) for kind, hosts in expected(capture)
    ]


@pytest.mark.parametrize("capture", LOGS)
def test_plain_logs_dumped_once_a_second_give_the_same_verdict(capture, tmp_path):
    def coarsen(record, perf):
        perf.pop("event_trace_ts", None)
        second, within = divmod(record["metadata"]["dump_timestamp_us"], 10**6)
        record["metadata"]["dump_timestamp_us"] = (second + 1) * 10**6 + within // 1000

    # Without timestamps, nothing times a send that fits in the buffers.
    truth = [("Network", [])] if capture == "mp-1f1b" else expected(capture)
    assert verdict(write_logs(tmp_path, edited(capture, coarsen))) == truth


@pytest.mark.parametrize("capture", ONE_STREAM)
def test_a_job_that_is_slow_throughout_its_logs_is_still_diagnosed(capture, tmp_path):
    def faulty_steps_only(record, perf):
        per_step = 3 if (perf.get("coll"), record["header"]["n_ranks"]) == ("AllReduce", 4) else 1
        return "coll" in perf and 13 <= perf["coll_sn"] // per_step <= 24

    assert verdict(write_logs(tmp_path, edited(capture, faulty_steps_only))) == expected(capture)


def mixed(*parts):
    """The healthy capture, with a share of each faulty one's extra time."""

    def key(record, perf):
        number = perf.get("coll_sn", perf.get("p2p_sn"))
        return record["metadata"]["hostname"], record["header"]["n_ranks"], perf.get("coll"), number

    def times(capture):
        records = (
            json.loads(line) for log in logs_of(capture).values() for line in log.splitlines()
        )
        perfs = ((r, r.get("coll_perf") or r["p2p_perf"]) for r in records)
        return {key(r, p): p.get("coll_exec_time_us", p.get("p2p_exec_time_us")) for r, p in perfs}

    faulty, added = [(times(capture), share) for capture, share in parts], {}

    def mix(record, perf):
        field, host = (
            "coll_exec_time_us" if "coll" in perf else "p2p_exec_time_us",
            key(record, perf)[0],
        )
        extra = round(sum(s * (t[key(record, perf)] - perf[field]) for t, s in faulty))
        perf[field] = max(1, perf[field] + extra)
        perf.pop("event_trace_ts")
        added[host] = added.get(host, 0) + extra
        record["metadata"]["dump_timestamp_us"] += added[host]

    return edited("st-230-healthy-verbose", mix)


@pytest.mark.parametrize(
    ("parts", "truth"),
    [
        pytest.param([("st-230-late-verbose", 0.06)], [LATE], id="6 ms late"),
        pytest.param([("st-230-link-verbose", 0.025)], [LINK], id="a link that costs 9 ms"),
        pytest.param(
            [("st-230-late-verbose", 0.3), ("st-230-link-verbose", 0.5)], [LATE, LINK], id="both"
        ),
    ],
)
def test_milder_and_double_faults_are_placed(parts, truth, tmp_path):
    assert sorted(verdict(write_logs(tmp_path, mixed(*parts)))) == truth


@pytest.mark.parametrize("missing", range(4))
@pytest.mark.parametrize("capture", [*ONE_STREAM, "mp-1f1b"])
def test_a_missing_log_is_announced_and_puts_no_blame_on_the_innocent(capture, missing, tmp_path):
    logs = {name: log for name, log in logs_of(capture).items() if f"node{missing}" not in name}
    write_logs(tmp_path, logs)

    assert all(
        said in (TRUTH[capture][0], (TRUTH[capture][0][0], [])) for said in verdict(tmp_path)
    )
    assert "logs are missing" in analyze(tmp_path).stderr
