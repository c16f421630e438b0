"""Where a probe places a network fault, and what `ReorderRing` and `Multipath` make of it."""

from io import BytesIO

import pytest

from paceline.api.policy import RemedyName, StragglerPolicySpec
from paceline.recording import entries
from paceline.recording.format_v1 import Stepped
from simulation import DataParallelJob

RING, MULTIPATH = RemedyName.REORDER_RING, RemedyName.MULTIPATH
PAIR = {"slow_links": {frozenset((1, 2)): 20}}
NODE = {"slow_links": {frozenset((1, peer)): 20 for peer in (0, 2, 3)}}
PATH = {"slow_path_mbps": 20}


def spoilt(fault, steps=14, **how):
    return DataParallelJob(**how).run(14).set(**fault).run(steps)


def places(job):
    return [(finding.extent, finding.nodes) for finding in job.status.findings]


@pytest.mark.parametrize(
    ("fault", "place", "remedy"),
    [(PAIR, ("Link", ("node-1", "node-2")), RING), (PATH, ("Paths", ()), MULTIPATH)],
)
def test_a_fault_is_placed_answered_kept_in_view_and_let_go_when_it_ends(fault, place, remedy):
    job = spoilt(fault)
    assert (places(job), job.endings) == ([place], [(remedy, "Active", "Verified")])
    assert job.remediations[0].status.applied_at_step - 14 <= 6

    assert places(job.run_for(30)) == [place]
    assert job.status.health == "Mitigated"
    job.recover()
    job.run_for(45)

    assert job.endings == [(remedy, "Withdrawn", "CauseGone")]
    assert (places(job), job.status.health) == ([], "Healthy")
    assert (job.route.multipath, job.route.avoided_links) == (False, ())
    assert len(job.status.past_findings) == 1
    assert job.link_probes <= 4


@pytest.mark.parametrize(
    ("fault", "nodes", "place", "why_no_order"),
    [
        (NODE, 4, ("Node", ("node-1",)), "two of the slow node's links"),
        ({"link_mbps": 20}, 4, ("Fabric", ()), "all links are equally slow"),
        (PAIR, 3, ("Link", ("node-1", "node-2")), "all are neighbours"),
    ],
)
def test_both_are_declined_with_the_reason_where_no_route_helps(fault, nodes, place, why_no_order):
    job = spoilt(fault, ranks=nodes)

    assert (places(job), job.remediations) == ([place], [])
    assert why_no_order in job.why_not(RING)
    assert "would not beat the job's own transport" in job.why_not(MULTIPATH)


def test_multipath_is_not_switched_on_and_off_for_a_fabric_that_is_slow_throughout():
    job = spoilt({"link_mbps": 20, "spines": 3}, steps=60)

    assert (places(job), job.remediations) == ([("Fabric", ())], [])
    assert "all links are equally slow" in job.why_not(MULTIPATH)


def test_multipath_is_not_proposed_where_the_jobs_own_transport_is_faster_even_now():
    job = spoilt({"slow_path_mbps": 100_000}, link_mbps=400_000, bucket_bytes=(2 * 10**10 // 3,))

    assert not job.remediations
    assert "would not beat the job's own transport" in job.why_not(MULTIPATH)


@pytest.mark.parametrize(("fault", "remedy"), [(PAIR, RING), (PATH, MULTIPATH)])
def test_a_grave_fault_that_joins_a_mild_old_one_is_probed_and_repaired_at_once(fault, remedy):
    job = spoilt({"link_mbps": 130}, steps=120)
    (mild,) = job.status.findings

    job.set(**fault).run(10)

    assert job.status.findings[0].cost_ms > 5 * mild.cost_ms
    assert [each.spec.remedy for each in job.remediations] == [remedy]


def test_a_node_that_is_short_of_cpu_during_the_probe_is_not_named():
    assert places(spoilt(PATH | {"short_of_cpu": 2})) == [("Paths", ())]


@pytest.mark.parametrize("direction", [(0, 1), (1, 0), (1, 2), (2, 1)])
def test_a_slow_node_is_named_alone_though_one_direction_lies_idle_in_the_probe(direction):
    assert places(spoilt(NODE | {"idle_direction": direction})) == [("Node", ("node-1",))]


def test_a_second_slow_link_gets_an_order_that_avoids_both():
    job = spoilt(PAIR, ranks=6)
    job.slow_links = job.slow_links | {frozenset((4, 5)): 20}
    job.run_for(90)

    assert set(job.route.avoided_links) == {(1, 2), (4, 5)}
    assert job.status.health == "Mitigated"


def test_a_healthy_job_is_never_probed_and_nor_is_one_that_is_only_watched():
    assert DataParallelJob().run(40).published == ""
    policy = StragglerPolicySpec.model_validate(
        {"remedies": {"replanPipeline": {"mode": "Observe"}}}
    )
    watched = spoilt(PAIR | {"policy": policy})
    assert (places(watched), watched.published) == ([(None, ())], "")


def test_a_recording_keeps_what_the_probe_found():
    job = spoilt(PAIR)
    step = job.engine.store.steps.dump()[-1]

    (entry,) = entries.read(BytesIO(entries.encode(entries.to_stepped(step))))

    assert isinstance(entry, Stepped)
    assert entries.from_stepped(entry).step == step.step
    assert step.step.collectives.probe.slow_links
