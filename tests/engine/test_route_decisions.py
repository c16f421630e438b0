"""Where a probe places a network fault, and what `ReorderRing` and `Multipath` make of it."""

import json
from dataclasses import replace
from io import BytesIO

import pytest

from paceline.api.policy import RemedyName, StragglerPolicySpec
from paceline.detect.places import place
from paceline.detect.start_check import FIRST_CHECK
from paceline.recording import entries
from paceline.recording.format_v1 import Stepped
from paceline.telemetry.group_waits import GroupWaits
from paceline.telemetry.probes import SlowLink
from paceline.wire.records import CollectivesRecord, Wait
from simulation import DataParallelJob, PipelineJob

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
    assert job.link_probes <= 5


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


def after_a_quicker_remedy():
    """The fault has gone, and the policy has withdrawn `Multipath` before a probe could say so."""
    job = spoilt(PATH, steps=30, spines=3)
    assert job.step_ms < 0.6 * job.status.baseline.step_ms
    job.recover()
    job.policy = StragglerPolicySpec(remedies={"multipath": {"mode": "Off"}})
    return job


def test_a_jobs_own_pace_does_not_keep_a_fault_open_after_a_remedy_that_was_quicker():
    job = after_a_quicker_remedy().run(1)

    job.run_unseen(8).run(16)

    assert (places(job), len(job.status.past_findings), job.status.health) == ([], 1, "Healthy")


def test_a_jobs_own_pace_is_not_found_in_hindsight_when_a_new_fault_comes():
    job = after_a_quicker_remedy().run(20).set(**PAIR).run(14)

    (finding,) = job.status.findings
    assert (finding.nodes, len(job.status.past_findings)) == (("node-1", "node-2"), 1)
    assert finding.cost_ms == pytest.approx(2265, rel=0.02)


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


@pytest.mark.parametrize("healthy_steps", [0, 14])
def test_a_node_whose_firewall_stops_the_probe_is_neither_named_nor_avoided(healthy_steps):
    class Firewalled(DataParallelJob):
        def _link(self, rank, other_node, use):
            link = super()._link(rank, other_node, use)
            return link._replace(mbps=0, multipath_mbps=0) if 0 in (rank, link.peer) else link

    job = Firewalled().run(healthy_steps).set(**PAIR).run(14).run_for(30)

    assert places(job) == [("Link", ("node-1", "node-2"))]
    assert (job.endings, job.route.avoided_links) == ([(RING, "Active", "Verified")], ((1, 2),))


def test_a_second_slow_link_gets_an_order_that_avoids_both():
    job = spoilt(PAIR, ranks=6)
    job.slow_links = job.slow_links | {frozenset((4, 5)): 20}
    job.run_for(90)

    assert set(job.route.avoided_links) == {(1, 2), (4, 5)}
    assert job.status.health == "Mitigated"


def test_a_healthy_job_is_probed_only_at_its_start_and_one_that_is_only_watched_never():
    assert [each.probe.time for each in DataParallelJob().run(40).followed] == [FIRST_CHECK]
    policy = StragglerPolicySpec.model_validate(
        {"remedies": {"replanPipeline": {"mode": "Observe"}}}
    )
    watched = spoilt(PAIR, policy=policy)
    assert (places(watched), watched.published) == ([(None, ())], "")


def test_on_nccl_a_pair_of_four_nodes_is_placed_and_no_order_is_tried():
    job = spoilt(PAIR, backend="nccl")

    assert (places(job), job.remediations) == ([("Link", ("node-1", "node-2"))], [])
    assert "NCCL's ring and trees join every pair of four nodes" in job.why_not(RING)


class TwoGroups(DataParallelJob):
    """Its gradients go round one group, and a loss round another over the same nodes."""

    operation = "all_reduce"

    def _probe(self, rank):
        links = [link._replace(group="gradients") for link in super()._probe(rank)]
        return (*links, *(link._replace(group="loss", step_bytes=8) for link in links))

    def _waits(self, rank, ms):
        return (
            Wait("gradients", self.operation, rank, self.world_size, ms, ms),
            Wait("loss", "all_reduce", rank, self.world_size, 1, 1),
        )


@pytest.mark.parametrize("fault", [PAIR, PATH])
def test_only_the_group_that_loses_the_time_is_moved(fault):
    job = TwoGroups().run(14).set(**fault).run(14)

    (remediation,) = job.remediations
    assert remediation.spec.proposal.route.groups == ("gradients",)
    assert "of process group gradients" in remediation.spec.proposal.summary
    assert {each.groups for each in job.followed if each.remediation} == {("gradients",)}


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"unmovable": (("gradients", "a graph holds it"),)}, "gradients cannot be moved: a graph"),
        ({"keeps_bits": True}, "deterministic algorithms"),
    ],
)
def test_a_job_that_cannot_be_moved_gets_a_place_and_the_reason(facts, reason):
    job = TwoGroups(route=CollectivesRecord(**facts)).run(14).set(**PAIR).run(14)

    assert (places(job), job.remediations) == ([("Link", ("node-1", "node-2"))], [])
    assert reason in job.why_not(RING)
    assert reason in job.why_not(MULTIPATH)


def test_only_a_moved_group_that_turns_unmovable_ends_its_route():
    job = TwoGroups().run(14).set(**PAIR).run(14)

    job.route = replace(job.route, unmovable=(("loss", "a graph holds it"),))
    assert job.run(3).endings == [(RING, "Active", "Verified")]
    job.route = replace(job.route, unmovable=(("gradients", "a graph holds it"),))
    assert job.run(3).endings == [(RING, "Withdrawn", "Unfit")]


def test_a_group_whose_bytes_are_unknown_is_placed_by_its_waits():
    class Compiled(DataParallelJob):
        def _link(self, *ends):
            return super()._link(*ends)._replace(step_bytes=0)

    job = Compiled().run(14).set(**PAIR).run(14).run_for(30)

    assert places(job) == [("Link", ("node-1", "node-2"))]
    assert job.endings == [(RING, "Active", "Verified")]


def test_a_slow_link_of_the_trees_is_not_blamed_in_a_group_that_only_gathers():
    class Sharded(TwoGroups):
        operation = "all_gather"

        def _own_mbps(self, a, b):
            return self.slow_path_mbps or self.link_mbps

    job = Sharded(8, backend="nccl", slow_links={frozenset((2, 4)): 20})

    assert places(job.run(14).set(**PATH).run(14)) == [("Paths", ())]


def test_a_pipelines_data_parallel_ring_is_reordered_and_its_own_link_gets_a_new_plan():
    job = PipelineJob(replicas=4)
    job.gradient_bytes = 2**24
    job.run(14).slow_links = {frozenset((6, 10)): 100}
    job.run(20).delay(1, 60)
    job.run(20)

    ring, plan = job.remediations
    assert (ring.spec.remedy, ring.spec.proposal.route.groups) == (RING, ("stage 2",))
    assert plan.spec.remedy is RemedyName.REPLAN_PIPELINE
    assert (job.phases, job.status.health) == (["Active", "Active"], "Mitigated")


def test_one_slow_link_outranks_the_counters_that_name_one_of_its_ends():
    job = spoilt(PAIR)
    window, (finding,) = job.engine.store.steps.view(job.now), job.status.findings
    probe = window.steps[-1].collectives.probe

    def placed_from(node):
        ends = {"ranks": (node,), "pods": (f"pod-{node}",), "nodes": (f"node-{node}",)}
        by_counters = finding.replace(extent=None, port=f"node-{node}/eth0", **ends)
        placed = place(by_counters, probe, GroupWaits(), window.hosts)
        return placed.nodes, placed.port

    assert placed_from(2) == (("node-1", "node-2"), "node-2/eth0")
    assert placed_from(3) == (("node-1", "node-2"), None)


def test_a_finding_that_a_probe_moves_to_a_surer_place_has_not_ended():
    job = DataParallelJob().run(14).set(ignores_directives=True, **PAIR).run(6)
    one_end = {"ranks": (2,), "pods": ("pod-2",), "nodes": ("node-2",), "port": "node-2/eth0"}
    (unplaced,) = job.status.findings
    job.job = job.job.replace(status=job.status.replace(findings=(unplaced.replace(**one_end),)))

    job.set(ignores_directives=False).run(12)

    assert places(job) == [("Link", ("node-1", "node-2"))]
    assert job.status.past_findings == ()
    assert "Recovered" not in job.story


def test_a_recording_from_before_links_had_groups_opens_whole():
    step = spoilt(PAIR).engine.store.steps.dump()[-1]
    entry = json.loads(entries.encode(entries.to_stepped(step)))
    link = {"ranks": [1, 2], "ring_nodes": 4, "mbps": 20.0, "step_ms": 2500.0}
    entry["heard"]["step"]["collectives"]["probe"]["slow_links"] = [link]

    (read,) = entries.read(BytesIO(json.dumps(entry).encode()))

    probe = entries.from_stepped(read).step.collectives.probe
    assert probe.slow_links == (SlowLink((1, 2), 4, 20.0, 2500.0),)


def test_a_recording_keeps_what_the_probe_found():
    job = spoilt(PAIR, route=CollectivesRecord(keeps_bits=True, unmovable=(("world", "why"),)))
    step = job.engine.store.steps.dump()[-1]

    (entry,) = entries.read(BytesIO(entries.encode(entries.to_stepped(step))))

    assert isinstance(entry, Stepped)
    assert entries.from_stepped(entry).step == step.step
    assert step.step.collectives.probe.slow_links
