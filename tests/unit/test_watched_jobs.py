"""The live loop for jobs that are only watched, from agents' reports to the job's status."""

import io
from datetime import timedelta
from unittest.mock import patch

import numpy as np
import pytest

from builders import NOW, training_job
from captures import TRUTH, logs_of
from paceline.detect.collective.search import find_faults
from paceline.engine.in_memory import InMemoryJob
from paceline.engine.job import JobEngine
from paceline.recording import entries
from paceline.telemetry.codec import decode_report, encode_report
from paceline.telemetry.nccl.json_lines import LogDecoder
from paceline.telemetry.nccl.operations import Rows, Stream
from paceline.telemetry.sources import heartbeats as step_log
from paceline.telemetry.sources.base import Host
from paceline.telemetry.sources.inspector import KEPT_OPERATIONS
from paceline.telemetry.summary import PodTelemetry, summarize
from paceline.wire.records import Heartbeat
from paceline.wire.reports import NicAnomaly, PodReport, StreamReport


class WatchedJob(InMemoryJob):
    def __init__(self, pods=4):
        super().__init__(training_job(status={"phase": "Running"}, nodes=pods))
        self.now, self.step, self.clock_us, self.anomalies = NOW, 0, 0, {}

    @property
    def story(self):
        return [event.reason for event in self.events]

    @property
    def status(self):
        return self.job.status

    @property
    def places(self):
        return [(finding.kind, *finding.nodes) for finding in self.status.findings]

    def report(self, node, budget=10**6, **telemetry):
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

    def train(self, steps, syncs=(10, 10, 10, 10)):
        for _ in range(steps):
            self.step += 1
            for rank, ms in enumerate(syncs):
                self.heartbeat(rank, step_ms=200 + max(syncs), sync_ms=ms)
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

    def stall(self, seconds, silent=(), unreported=(), **by_rank):
        for stalled_s in range(0, seconds, 2):
            for rank in set(range(4)) - set(unreported):
                news = {"collectives": 9, "stalled_s": stalled_s} | by_rank.get(f"rank{rank}", {})
                self.report(rank) if rank in silent else self.heartbeat(rank, **news)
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
        job.report(node, operations=decoders[node].decode(b"".join(logs[node][done[node] : until])))
        done[node] = until
        job.look()

    said = [(f.kind, list(f.nodes)) for f in (*job.status.past_findings, *job.status.findings)]
    assert said == [TRUTH[capture][0]] * bool(TRUTH[capture][0])
    assert sum(reason.startswith("Slow") for reason in job.story) == len(said)


@pytest.mark.parametrize(("budget", "thinned"), [(10**6, False), (16_000, True)])
def test_one_pod_may_hold_all_ranks_and_a_tight_budget_keeps_them_comparable(budget, thinned):
    job = WatchedJob(pods=1)
    for log in logs_of("st-230-late-verbose").values():
        job.report(0, budget, operations=LogDecoder().decode(log))

    (finding,) = job.look().status.past_findings
    assert (finding.kind, finding.ranks, bool(finding.likely)) == ("Compute", (2,), thinned)


def test_a_finding_opens_closes_and_is_then_forgotten(job):
    (finding,) = job.train(6, (110, 10, 110, 110)).status.findings
    assert (finding.ranks, finding.pods, finding.cost_ms) == ((1,), ("pod1",), 100)

    assert job.train(6).story == ["BaselineLearned", "SlowCompute", "RemedyDeclined", "Recovered"]
    assert [past.identity for past in job.status.past_findings] == [finding.identity]

    job.now += timedelta(hours=2)
    assert job.look().status.past_findings == ()


@pytest.mark.parametrize("syncs", [(110, 10, 110, 110), (110,) * 4], ids=["a rank", "a link"])
def test_a_lasting_fault_outlives_the_window_and_the_operator(job, syncs, monkeypatch):
    monkeypatch.setattr(step_log, "KEPT_STEPS", 24)
    before = job.train(6, syncs).status
    job.engine = JobEngine()

    after = job.train(40, syncs).status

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
    assert job.stall(590, rank1={"collectives": 8}).places == []
    assert job.stall(610, rank1={"collectives": 8}).places == [("Hang", "node1")]


def test_a_dead_agent_during_a_pause_is_unknown_and_no_hang(job):
    assert job.stall(60, unreported=[3]).places == []
    assert job.status.health == "Unknown"


def test_ranks_that_have_finished_are_not_frozen(job):
    job.heartbeat(3, exited=True)

    assert job.stall(60, silent=[3]).places == []


def test_memory_is_bounded_and_a_misshapen_table_is_dropped():
    def part(pid, columns):
        stream = "host", pid, "comm", "", 0, 2, 2, "AllReduce", -1
        return StreamReport(stream=stream, columns=columns)

    engine, long = JobEngine(), (tuple(range(3 * KEPT_OPERATIONS)),) * 6
    parts = [
        part(0, long),
        part(1, ((1,), (1, 2))),
        *(part(n, ((3 * KEPT_OPERATIONS - 1,),) * 6) for n in range(1, 100)),
    ]

    ingested = engine.ingest(
        PodReport(pod_uid="", operations=tuple(parts)), (), Host("p", "n"), NOW
    )

    kept = engine.store.view(1, NOW).operations
    assert (ingested.unsound, len(kept), max(map(len, kept.values()))) == (37, 64, KEPT_OPERATIONS)


@pytest.mark.parametrize("late", [0, 1, 3])
def test_steady_logs_are_compared_once_a_minute_and_a_late_rank_at_once(late):
    job = WatchedJob().log(20)

    with patch("paceline.detect.collective.detector.find_faults", wraps=find_faults) as compared:
        job.log(60)
    assert (compared.call_count, job.status.health) == (1, "Healthy")

    waits = [10 if rank == late else 210 for rank in range(4)]
    assert job.log(5, waits).places == [("Compute", f"node{late}")]
    assert job.log(20, waits).log(5).places == []


def test_a_restored_store_knows_which_operations_are_new():
    job = WatchedJob().log(3)
    stream = Stream("host", 7, "comm", "world", 0, 4, 4, "AllReduce")
    job.report(0, operations={stream: Rows(np.arange(4, 16).reshape(6, 2))})

    (memory,) = entries.read(io.BytesIO(entries.memory_of(job.engine.store)()))
    restored = entries.from_memory(memory).view(4, job.now)

    assert restored.inspector.new == {stream._replace(host="pod0/host"): 2}
    assert list(map(len, restored.operations.values())) == [5, 3, 3, 3]


def test_a_hang_is_blamed_on_the_rank_that_is_silent_now(job):
    assert job.stall(30, silent=[1]).places == [("Hang", "node1")]

    for stalled_s in range(30, 60, 2):
        for rank in range(4):
            job.report(rank) if rank == 2 else job.heartbeat(rank, stalled_s=stalled_s)
        assert job.look(seconds=2).places in ([], [("Hang", "node2")])
    assert job.places == [("Hang", "node2")]


def test_a_frozen_rank_stays_named_when_the_operator_restarts(job):
    (before,) = job.stall(30, silent=[1]).status.findings
    job.engine = JobEngine()
    for rank in 0, 2, 3:
        job.heartbeat(rank, stalled_s=32)

    assert job.look().status.findings == (before,)


@pytest.mark.parametrize(("sync_ms", "health"), [(10, "Healthy"), (None, "Degraded")])
def test_longer_steps_become_the_baseline_only_where_waits_are_timed(sync_ms, health):
    job = WatchedJob()
    for job.step in range(1, 100):
        for rank in range(4):
            job.heartbeat(rank, step_ms=210 if job.step < 20 else 320, sync_ms=sync_ms)
        job.look()

    assert job.status.health == health


def test_workers_that_restart_inside_their_pods_keep_their_ranks_and_their_room():
    job = WatchedJob(pods=2)
    for restart in range(12):
        row = Rows(np.array([[1], [1], [1024], [5], [restart + 1], [0]]))
        for pod in range(2):
            places = ((100 * restart + n, f"c{restart}", "world", 8 * pod + n) for n in range(8))
            job.report(
                pod, operations={Stream("h", *place, 16, 2, "AllReduce"): row for place in places}
            )

        ranks = job.engine.store.view(2, NOW).ranks
        assert sorted(rank for (_, pid), rank in ranks.items() if pid // 100 == restart) == [
            *range(16)
        ]
