"""The detector on jobs of many ranks. `make bench-detect` does the same at scale."""

from dataclasses import replace
from datetime import timedelta

import pytest

from builders import NOW, training_job
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.collective.search import find_faults
from paceline.engine.in_memory import InMemoryJob
from paceline.telemetry.nccl.summing import sum_by_step
from paceline.telemetry.sources.base import Host
from paceline.telemetry.timeline import build_timeline
from simulated_logs import Logging, SimulatedLogs
from simulated_ranks import SimulatedRanks
from simulator import MIB, Collective, Compute, Habits, Handover, Layout, Simulation, Trouble

LAYOUT = Layout(
    tp=2,
    dp=4,
    pp=2,
    ranks_per_host=2,
    step=(
        *(Compute(30), Collective("tp", "AllReduce", 4 * MIB)) * 3,
        Handover(4 * MIB, 4),
        Handover(4 * MIB, 4, backward=True),
        Collective("dp", "AllReduce", MIB),
        Collective("dp", "AllReduce", 24 * MIB),
        Collective("world", "AllReduce", MIB),
    ),
)
LATER = range(30, 60)


def faults(*troubles, steps=60, **habits):
    simulation = Simulation(LAYOUT, Habits(**habits), list(troubles), steps, seed=1)
    logs = SimulatedLogs(simulation, Logging(), seed=1)
    timeline = build_timeline(dict(sum_by_step(logs.operations)))
    assert len(timeline.steps) == pytest.approx(steps, abs=2)
    return find_faults(timeline, StragglerPolicySpec()).faults


def places(found):
    return sorted((fault.kind, *(int(host[-1]) for host in fault.hosts)) for fault in found)


@pytest.mark.parametrize("steps", [LATER, range(60)], ids=["later", "from the first step"])
@pytest.mark.parametrize("rank", [0, 5, 15])
def test_waiting_is_followed_back_to_one_rank(rank, steps):
    (fault,) = faults(Trouble(steps=steps, slow_ranks=(rank,), strength=0.3))

    assert (fault.kind, [process.pid - 100 for process in fault.processes]) == ("Compute", [rank])
    assert fault.cost_ms == pytest.approx(0.3 * 98, rel=0.25)


@pytest.mark.parametrize(("adds_latency", "loss"), [(True, "Latency"), (False, "Bandwidth")])
def test_added_latency_is_told_from_lost_bandwidth(adds_latency, loss):
    (fault,) = faults(Trouble(steps=LATER, link=(1, 2), adds_latency=adds_latency, strength=1.5))

    assert (fault.kind, fault.loss) == ("Network", loss)
    # A latency skews every operation alike, which can leave no break in the ring to see.
    assert fault.hosts == ("host-001", "host-002") or (adds_latency and not fault.hosts)


def test_a_link_between_stages_is_named_for_sure():
    (fault,) = faults(Trouble(steps=LATER, link=(1, 5), strength=20))

    assert (places([fault]), fault.likely) == ([("Network", 1, 5)], False)


def test_faults_at_once_and_one_after_another_are_kept_apart():
    late = Trouble(steps=range(20, 50), slow_ranks=(12, 13), strength=0.4)
    link = Trouble(steps=range(30, 60), link=(5, 6), strength=3)

    found = faults(late, link, replace(late, steps=range(75, 90), slow_ranks=(2,)), steps=90)

    assert places(found) == [("Compute", 1), ("Compute", 6), ("Network", 5, 6)]
    assert [fault.ended for fault in found] == [True, True, False]


@pytest.mark.parametrize(
    "habit",
    [
        {"warm_up_steps": 15},
        {"checkpoint_every": 20},
        {"evaluate_every": 100},
        {"stage_weights": (0.7, 1.4)},
        {"sequence_spread": 0.2},
    ],
    ids=str,
)
def test_an_awkward_job_is_not_a_faulty_one(habit):
    assert faults(steps=320, **habit) == []


def test_a_late_rank_is_named_in_a_large_job_whose_steady_steps_were_thinned():
    ranks, sent = SimulatedRanks(nodes=32), 0
    job = InMemoryJob(training_job(status={"phase": "Running"}, nodes=32))
    for second in range(0, 112, 2):
        ranks.late_rank = 173 if second >= 100 else None
        ranks.advance(second)
        news, sent, now = (
            range(sent, len(ranks.steps)),
            len(ranks.steps),
            NOW + timedelta(0, second),
        )
        for node in range(32):
            job.engine.ingest(ranks.report(node, news, ""), (), Host(f"p{node}", f"n{node}"), now)
        job.reconcile(now)

    assert not ranks.steps[95].reported
    assert [(f.ranks, f.nodes) for f in job.job.status.findings] == [((173,), ("n21",))]
