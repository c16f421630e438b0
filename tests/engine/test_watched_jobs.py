"""The live loop for jobs that are only watched, from agents' reports to the job's status."""

import io
from collections import defaultdict
from datetime import timedelta
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest

from builders import NOW, training_job
from captures import TRUTH, logs_of
from paceline.api.diagnosis import Finding
from paceline.detect.base import RELEARNING_STEPS
from paceline.detect.collective.search import find_faults
from paceline.detect.contention import explains
from paceline.engine.in_memory import InMemoryJob
from paceline.engine.job import JobEngine
from paceline.recording import entries
from paceline.telemetry import sum_log
from paceline.telemetry.codec import decode_report, encode_report
from paceline.telemetry.nccl.json_lines import LogDecoder
from paceline.telemetry.nccl.operations import Rows, Stream
from paceline.telemetry.nccl.pod_summer import PodSummer
from paceline.telemetry.sources.base import Host
from paceline.telemetry.summary import PodTelemetry, summarize
from paceline.wire.records import Heartbeat, Progress, Wait
from paceline.wire.reports import NicAnomaly, PodReport, StreamReport


class WatchedJob(InMemoryJob):
    def __init__(self, pods=4):
        super().__init__(training_job(status={"phase": "Running"}, nodes=pods))
        self.now, self.step, self.clock_us, self.anomalies = NOW, 0, 0, {}
        self.agents = defaultdict(PodSummer)

    @property
    def story(self):
        return [event.reason for event in self.events]

    @property
    def status(self):
        return self.job.status

    @property
    def places(self):
        return [(finding.kind, *finding.nodes) for finding in self.status.findings]

    def report(self, node, budget=10**6, operations=None, complete=False, **telemetry):
        telemetry["sums"] = self.agents[node].add(operations or {}, complete=complete)
        summary = summarize(
            {"uid": PodTelemetry(**telemetry)}, self.anomalies.get(node, ()), budget
        )
        body = encode_report(summary)
        assert len(body) <= budget
        sent = decode_report(body)
        self.engine.ingest(sent.pods[0], sent.symptoms, Host(f"pod{node}", f"node{node}"), self.now)

    def look(self, seconds=1):
        self.reconcile(self.now)
        self.now += timedelta(seconds=seconds)
        return self

    def heartbeat(self, rank, **news):
        heartbeat = Heartbeat(run="0", rank=rank, world_size=4, pid=7, steps_done=self.step, **news)
        self.report(rank, heartbeats=[heartbeat])

    def train(self, steps, syncs=(10, 10, 10, 10), **news):
        for _ in range(steps):
            self.step += 1
            for rank, ms in enumerate(syncs):
                waits = (Wait("world", "all_reduce", rank, 4, ms, ms),)
                self.heartbeat(rank, step_ms=200 + max(syncs), waits=waits, **news)
            self.look()
        return self

    def log(self, steps, waits=(10, 10, 10, 10)):
        """As Inspector would: one all-reduce a step."""
        for _ in range(steps):
            self.step, self.clock_us = self.step + 1, self.clock_us + 1000 * (900 + max(waits))
            for rank, ms in enumerate(waits):
                stream = Stream("host", 7, "comm", "world", rank, 4, 4, "AllReduce")
                row = self.step, self.step, 2**20, 1000 * ms, self.clock_us, self.clock_us
                self.report(rank, operations={stream: Rows(np.array(row)[:, None])})
            self.look()
        return self

    def stall(self, seconds, silent=(), unreported=(), gil_holders=(), gone=(), **by_rank):
        silences = {rank: {} for rank in silent}
        silences |= {rank: {"gil_holders": (rank,)} for rank in gil_holders}
        silences |= {rank: {"gone_ranks": (rank,)} for rank in gone}
        for stalled_s in range(0, seconds, 2):
            for rank in set(range(4)) - set(unreported):
                news = {"stalled_s": stalled_s} | progress(world=9) | by_rank.get(f"rank{rank}", {})
                if rank in silences:
                    self.report(rank, **silences[rank])
                else:
                    self.heartbeat(rank, **news)
            self.look(seconds=2)
        return self


@pytest.fixture
def job():
    job = WatchedJob().train(20)
    assert job.status.health == "Healthy"
    return job


@pytest.mark.parametrize("capture", [c for c, (_, steps) in TRUTH.items() if "prom" not in c])
def test_a_capture_that_arrives_unevenly_tells_one_story(capture):
    job, logs = WatchedJob(), [log.splitlines(keepends=True) for log in logs_of(capture).values()]
    decoders, done = [LogDecoder() for _ in logs], [0] * 4
    for turn in range(1, 44):
        node = turn % 4
        until = len(logs[node]) * turn // 40
        news = decoders[node].decode(b"".join(logs[node][done[node] : until]))
        job.report(node, operations=news, complete=turn >= 40)
        done[node] = until
        job.look()

    said = [(f.kind, list(f.nodes)) for f in (*job.status.past_findings, *job.status.findings)]
    assert said == [TRUTH[capture][0]] * bool(TRUTH[capture][0])
    assert sum(reason.startswith("Slow") for reason in job.story) == len(said)


@pytest.mark.parametrize("capture", ["st-228-link", "st-230-late-verbose"])
def test_a_fault_has_its_true_steps_whichever_pass_is_the_first_to_see_its_end(capture):
    logs = [log.splitlines(keepends=True) for log in logs_of(capture).values()]
    steps, spans = 37, set()
    for cut in range(27, steps + 1):
        job, decoders = WatchedJob(), [LogDecoder() for _ in logs]
        for start, stop in pairwise((0, 22, cut, steps)):
            for node, lines in enumerate(logs):
                news = lines[len(lines) * start // steps : len(lines) * stop // steps]
                job.report(node, operations=decoders[node].decode(b"".join(news)))
            job.look()
        spans.add(tuple((f.first_step, f.last_step) for f in job.status.past_findings))

    assert spans == {(TRUTH[capture][1],)}


@pytest.mark.parametrize("budget", [10**6, 12_000], ids=["whole", "every other step"])
def test_one_pod_may_hold_all_ranks_and_a_tight_budget_keeps_them_comparable(budget):
    job = WatchedJob(pods=1)
    for log in logs_of("st-230-late-verbose").values():
        job.report(0, budget, operations=LogDecoder().decode(log))

    (finding,) = job.look().status.past_findings
    assert (finding.kind, finding.ranks) == ("Compute", (2,))


def test_a_finding_opens_closes_and_is_then_forgotten(job):
    (finding,) = job.train(6, (110, 10, 110, 110)).status.findings
    assert (finding.ranks, finding.pods, finding.cost_ms) == ((1,), ("pod1",), 100)

    assert job.train(6).story == ["BaselineLearned", "SlowCompute", "RemedyDeclined", "Recovered"]
    assert [past.identity for past in job.status.past_findings] == [finding.identity]

    job.now += timedelta(hours=2)
    assert job.look().status.past_findings == ()


@pytest.mark.parametrize("syncs", [(110, 10, 110, 110), (110,) * 4], ids=["a rank", "a link"])
def test_a_lasting_fault_outlives_the_window_and_the_operator(job, syncs):
    before = job.train(6, syncs).status
    job.engine = JobEngine()

    after = job.train(2 * sum_log.KEPT_STEPS, syncs).status

    assert (after.health, after.baseline) == ("Degraded", before.baseline)
    assert [f.identity for f in after.findings] == [f.identity for f in before.findings]
    assert job.train(8).status.health == "Healthy"


def pauses(per_second):
    facts = {"trouble": "congestion", "counter": "rx_pause", "evidence": "pauses"}
    return [NicAnomaly(port="mlx5_0:1", per_second=per_second, **facts)]


def test_a_counter_raises_nothing_but_places_slow_transfers(job):
    job.anomalies = {0: pauses(20), 1: pauses(30), 2: pauses(5000)}
    assert job.train(6).places == []

    assert job.train(6, (110,) * 4).places == [("Network", "node2")]
    assert job.status.findings[0].port == "node2/mlx5_0:1"


def test_a_counter_that_moves_on_all_nodes_places_nothing(job):
    job.anomalies = {node: pauses(1000 + node) for node in range(4)}

    assert job.train(6, (110,) * 4).places == [("Network",)]


def test_neither_the_first_nor_the_last_node_to_show_a_shared_fault_is_blamed(job):
    job.train(6, (110,) * 4)
    seen = []
    for showing in [2], [2], [0, 2], *[range(4)] * 6, [1, 3], [3], [3]:
        job.anomalies = {node: pauses(1000) for node in showing}
        seen += job.train(1, (110,) * 4).places

    assert set(seen) == {("Network",)}


@pytest.mark.parametrize("late", range(4))
def test_a_slow_rank_is_named_at_every_position_and_its_waiters_are_not(job, late):
    syncs = [10 if rank == late else 110 for rank in range(4)]

    assert job.train(6, syncs).places == [("Compute", f"node{late}")]


@pytest.mark.parametrize("frozen", range(4))
def test_a_frozen_rank_is_named_at_every_position_and_let_go(job, frozen):
    assert job.stall(30, silent=[frozen]).places == [("Hang", f"node{frozen}")]
    assert job.status.health == "Degraded"
    assert job.train(5).places == []


def test_a_live_rank_that_never_joins_a_collective_is_named_after_the_policys_time(job):
    assert job.stall(590, rank1=progress(world=8)).places == []
    assert job.stall(610, rank1=progress(world=8)).places == [("Hang", "node1")]


def test_a_rank_that_keeps_the_gil_is_named_only_after_the_policys_time(job):
    assert job.stall(590, gil_holders=[1]).places == []

    (finding,) = job.stall(610, gil_holders=[1]).status.findings
    assert finding.nodes == ("node1",)
    assert "has kept the GIL" in finding.evidence


def test_a_frozen_rank_is_named_and_one_that_keeps_the_gil_beside_it_is_not(job):
    assert job.stall(30, silent=[2], gil_holders=[1]).places == [("Hang", "node2")]


def test_a_rank_that_freezes_while_it_keeps_the_gil_is_named(job):
    assert job.stall(60, gil_holders=[1]).places == []
    assert job.stall(30, silent=[1]).places == [("Hang", "node1")]


@pytest.mark.parametrize(
    ("last_waits", "places"), [(True, [("Hang", "node1")]), (False, []), (None, [])]
)
def test_a_rank_that_has_ended_is_named_only_if_all_others_wait(job, last_waits, places):
    waits = {"blocked": True}

    job.stall(60, gone=[1], rank0=waits, rank2=waits, rank3={"blocked": last_waits})

    assert job.places == places


def test_ranks_that_have_ended_are_not_named_while_one_keeps_the_gil(job):
    assert job.stall(60, gone=[1, 2], gil_holders=[0], rank3={"blocked": True}).places == []


def test_a_pod_cannot_excuse_another_pods_frozen_rank(job):
    job.report(0, gone_ranks=(1,))

    assert job.stall(30, silent=[1]).places == [("Hang", "node1")]


def test_a_recordings_memory_knows_why_a_rank_is_silent(job):
    job.stall(30, gone=[2], gil_holders=[1])
    (memory,) = entries.read(io.BytesIO(entries.memory_of(job.engine.store)()))

    job.engine.store = entries.from_memory(memory)

    assert job.look().places == []


def test_a_dead_agent_during_a_pause_is_unknown_and_no_hang(job):
    assert job.stall(60, unreported=[3]).places == []
    assert job.status.health == "Unknown"


def test_ranks_that_have_finished_are_not_frozen(job):
    job.heartbeat(3, exited=True)

    assert job.stall(60, silent=[3]).places == []


def first_releases(pid, steps):
    """As its agent sends them, an operation at a time."""
    numbers = np.arange(steps)
    ended = 10**6 * (numbers + 1)
    columns = numbers, numbers, 0 * numbers + 2**20, 0 * numbers + 5, ended, ended
    stream = "host", pid, "comm", "", 0, 2, 2, "AllReduce", -1
    return StreamReport(stream=stream, columns=tuple(tuple(c.tolist()) for c in columns))


def test_memory_is_bounded_and_a_misshapen_table_is_dropped():
    engine, misshapen = (
        JobEngine(),
        StreamReport(stream=first_releases(1, 1).stream, columns=((1,), (1, 2))),
    )
    parts = first_releases(0, 5000), misshapen, *(first_releases(n, 10) for n in range(1, 100))

    ingested = engine.ingest(PodReport(pod_uid="", operations=parts), (), Host("p", "n"), NOW)

    kept = [len(log.step_table.number) for log in engine.store.view(1, NOW).inspector.logs.values()]
    assert (ingested.unsound, len(kept), max(kept)) == (37, 64, sum_log.KEPT_STEPS)


@pytest.mark.parametrize("late", [0, 1, 3])
def test_steady_logs_are_compared_every_64_steps_and_a_late_rank_at_once(late):
    job = WatchedJob().log(30)

    with patch("paceline.detect.collective.detector.find_faults", wraps=find_faults) as compared:
        job.log(64)
    assert (compared.call_count, job.status.health) == (1, "Healthy")

    waits = [10 if rank == late else 210 for rank in range(4)]
    assert job.log(5, waits).places == [("Compute", f"node{late}")]
    assert job.log(20, waits).log(5).places == []


def test_a_restored_store_holds_what_the_first_did():
    job = WatchedJob().log(12).train(5)

    (memory,) = entries.read(io.BytesIO(entries.memory_of(job.engine.store)()))
    restored, first = (
        entries.from_memory(memory).view(4, job.now),
        job.engine.store.view(4, job.now),
    )

    assert len(first.inspector.logs) == len(first.heartbeats.logs) == 4
    assert restored == first


def test_a_hang_is_blamed_on_the_rank_that_is_silent_now(job):
    assert job.stall(30, silent=[1]).places == [("Hang", "node1")]

    for stalled_s in range(30, 60, 2):
        for rank in range(4):
            job.report(rank) if rank == 2 else job.heartbeat(rank, stalled_s=stalled_s)
        assert job.look(seconds=2).places in ([], [("Hang", "node2")])
    assert job.places == [("Hang", "node2")]


def test_a_hang_that_is_placed_later_is_the_same_hang(job):
    job.policy = job.policy.replace(hang_timeout="10s")
    (unplaced,) = job.stall(16, silent=[1]).status.findings
    for stalled_s in range(16, 30, 2):
        for rank in range(4):
            job.report(rank) if rank == 1 else job.heartbeat(rank, stalled_s=stalled_s)
        job.look(seconds=2)

    (placed,) = job.status.findings
    assert (unplaced.nodes, placed.nodes, placed.began) == ((), ("node1",), unplaced.began)
    assert job.status.past_findings == ()


def test_a_frozen_rank_stays_named_when_the_operator_restarts(job):
    (before,) = job.stall(30, silent=[1]).status.findings
    job.engine = JobEngine()
    for rank in 0, 2, 3:
        job.heartbeat(rank, stalled_s=32)

    assert job.look().status.findings == (before,)


@pytest.mark.parametrize(("is_timed", "health"), [(True, "Healthy"), (False, "Degraded")])
def test_longer_steps_become_the_baseline_only_where_waits_are_timed(is_timed, health):
    job = WatchedJob()
    for job.step in range(1, 100):
        for rank in range(4):
            waits = (Wait("world", "all_reduce", rank, 4, 10, 10),) if is_timed else None
            job.heartbeat(rank, step_ms=210 if job.step < 20 else 320, waits=waits)
        job.look()

    assert job.status.health == health


def test_workers_that_restart_inside_their_pods_keep_their_ranks_and_their_room():
    job, steps = WatchedJob(pods=2), np.arange(10)
    for restart in range(12):
        ended = 10**6 * (30 * restart + steps + 1)
        rows = Rows(np.array([steps, steps, 0 * steps + 1024, 0 * steps + 5, ended, ended]))
        for pod in range(2):
            places = ((100 * restart + n, f"c{restart}", "world", 8 * pod + n) for n in range(8))
            logged = {Stream("h", *place, 16, 2, "AllReduce"): rows for place in places}
            job.report(pod, operations=logged)

        ranks = job.engine.store.view(2, NOW).ranks
        assert {pid // 100 for _, pid in ranks} == {restart}
        assert sorted(ranks.values()) == [*range(16)]


def progress(timeout_s=0, **begun):
    return {
        "progress": tuple(Progress(g, "", n, "all_gather", timeout_s) for g, n in begun.items())
    }


@pytest.mark.parametrize("on_cuda", [False, True])
def test_a_hang_is_traced_through_groups_well_before_they_time_out(job, on_cuda):
    """Rank 3 waits for rank 2 in their shard, and so keeps rank 1 waiting among the replicas."""
    counts = {
        "rank0": progress(600, shard0=8, replicas0=5),
        "rank1": progress(600, shard0=8, replicas1=5),
        "rank2": progress(600, shard1=6, replicas0=4),
        "rank3": progress(600, shard1=7, replicas1=4),
    }
    for name, news in counts.items():
        news["blocked"] = None if on_cuda else name != "rank2"

    assert job.stall(390, **counts).places == []
    assert job.stall(410, **counts).places == [("Hang", "node2")]
    assert "(all_gather) of process group" in job.status.findings[0].evidence
    assert bool(job.status.findings[0].likely) == on_cuda, "a host's counts alone are not sure"


def on_a_gpu(begun, blocked, lags=True):
    return progress(world=begun) | {"blocked": blocked, "device_lags": lags}


@pytest.mark.parametrize(
    ("second", "third", "named"),
    [
        (on_a_gpu(75, True), on_a_gpu(74, False), ["node2"]),
        (on_a_gpu(75, True), on_a_gpu(20, False, lags=False), ["node2"]),
        (on_a_gpu(75, True), on_a_gpu(74, True), []),
        (on_a_gpu(75, False), on_a_gpu(74, False), []),
        (on_a_gpu(75, None), on_a_gpu(74, False), []),
        (on_a_gpu(20, False, lags=False), on_a_gpu(74, False), []),
    ],
    ids=["a GPU", "a host", "all wait", "two compute", "one cannot tell", "a host or a GPU"],
)
def test_a_host_that_has_stopped_early_to_wait_for_its_gpu_is_never_named(
    job, second, third, named
):
    ranks = on_a_gpu(21, True), second, third, on_a_gpu(75, True)

    job.stall(610, **{f"rank{rank}": news for rank, news in enumerate(ranks)})

    assert job.places == [("Hang", *named)]


def test_a_rank_that_falls_silent_while_another_gpu_is_stuck_is_not_named(job):
    waiting = on_a_gpu(75, True)

    job.stall(610, silent=[1], rank0=waiting, rank2=on_a_gpu(74, False), rank3=waiting)

    assert job.places == [("Hang",)]


@pytest.mark.parametrize(
    "stray", [{"world_size": 1}, {"world_size": 5, "exited": True}], ids=["helper", "goodbye"]
)
def test_a_heartbeat_of_another_run_that_is_not_the_jobs_changes_nothing(job, stray):
    for _ in range(8):
        job.report(0, heartbeats=[Heartbeat(run="other", rank=0, pid=9, steps_done=3, **stray)])
        job.train(1, (110, 10, 110, 110))

    assert job.places == [("Compute", "node1")]


def test_a_job_that_goes_on_with_fewer_pods_is_still_judged(job):
    for step in range(1, 60):
        for rank, ms in enumerate((110, 10, 110) if step > 40 else (10, 10, 10)):
            waits = (Wait("world", "all_reduce", rank, 3, ms, ms),)
            timed = {"step_ms": 310 if step > 40 else 210, "waits": waits}
            beat = Heartbeat(run="1", rank=rank, world_size=3, pid=7, steps_done=step, **timed)
            job.report(rank, heartbeats=[beat])
        job.look()

    assert job.places == [("Compute", "node1")]


def test_a_rank_whose_device_has_reported_fewer_steps_is_not_blamed_for_a_hang(job):
    for rank in range(4):
        job.step -= rank == 1
        job.heartbeat(rank, stalled_s=700, **progress(world=5000))

    assert job.look().places == [("Hang",)]


def test_ranks_that_wait_for_a_cpu_are_not_blamed_and_the_status_says_why(job):
    job.train(12, (110, 10, 110, 110), cpu_wait_ms=80)

    assert (job.places, job.status.condition("Healthy").reason) == ([], "ShortOfCpu")


@pytest.mark.parametrize(("cpu_wait_ms", "places"), [(25, []), (10, [("Network",)])])
def test_waits_for_a_cpu_add_up_round_a_ring_and_slight_ones_hide_no_fault(
    job, cpu_wait_ms, places
):
    job.train(12, (110, 110, 110, 110), cpu_wait_ms=cpu_wait_ms)

    assert job.places == places
    assert (job.status.condition("Healthy").reason == "ShortOfCpu") == (not places)


@pytest.mark.parametrize(("later_wait_ms", "is_explained"), [(5, True), (30, False)])
def test_a_busy_start_explains_transfers_that_are_slow_beside_later_ones(
    later_wait_ms, is_explained
):
    job = WatchedJob().train(30, cpu_wait_ms=30).train(10, cpu_wait_ms=later_wait_ms)
    finding = Finding(
        kind="Network",
        since=NOW,
        pods=("rank-0", "rank-1"),
        first_step=20,
        last_step=29,
        cost_ms=25,
        evidence="",
    )

    heartbeats = job.engine.store.view(4, job.now).heartbeats
    assert explains(finding, heartbeats) is is_explained


def test_steps_that_are_slow_for_want_of_a_cpu_are_never_learned_as_healthy(job):
    healthy = job.status.baseline.step_ms

    job.train(RELEARNING_STEPS + 10, (110, 110, 110, 110), cpu_wait_ms=25)

    assert "Relearning" not in job.story
    assert job.status.baseline.step_ms == healthy


def test_the_status_says_on_which_node_records_were_lost(job):
    stream = Stream("host", 7, "comm", "world", 0, 4, 4, "AllReduce")
    sums = PodSummer().add({stream: Rows(np.ones((6, 1), np.int64))}, lost=40)
    job.engine.ingest(PodReport(pod_uid="", sums=tuple(sums)), (), Host("pod2", "node2"), job.now)

    assert "lost on node2" in job.train(1).status.condition("TelemetryComplete").message
