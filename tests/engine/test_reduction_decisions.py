"""When in-network reduction is proposed, and what becomes of it."""

from itertools import pairwise

import pytest

from paceline.api.policy import RemedyName, StragglerPolicySpec
from paceline.wire.directive import Directive
from simulation.data_parallel import MIB, DataParallelJob

REDUCTION = RemedyName.IN_NETWORK_REDUCTION
ACTIVE = "Active", "Verified"
SWITCH = {"name": "switch", "address": "10.0.0.1", "linkMbps": 100_000}
ON_EACH_NODE = [f"node-{n}" for n in range(4)]


def pods(count, link_mbps=200):
    return [{"name": f"pod-{n}", "pod": f"pod-{n}", "linkMbps": link_mbps} for n in range(count)]


def job(ranks=4, ranks_a_node=1, offer=None, changes=None, **facts):
    ddp = DataParallelJob(ranks, ranks_a_node, latency_ms=1, reduction_facts=facts)
    return ddp.offer(**{"aggregators": [SWITCH]} | (offer or {})).set(**changes or {})


def endings(ddp):
    return [(r.phase, r.status.reason) for r in ddp.remediations if r.status]


def was_only_probed(ddp):
    published = [Directive.decode(ddp.published)] if ddp.published else []
    return not any(directive.lasting_instructions() for directive in (*ddp.followed, *published))


def test_a_fabric_that_was_always_slow_is_answered_and_the_forecast_holds():
    ddp = job().run(100)

    assert (endings(ddp), ddp.mode) == ([ACTIVE], "aggregator")
    proposal, result = ddp.remediations[0].spec.proposal, ddp.remediations[0].status.result
    assert proposal.reduction.link_mbps == 200
    assert proposal.predicted_step_ms == pytest.approx(result.step_ms, rel=0.03)
    assert (result.step_ms, result.without_remedy_ms) == (219, 303)


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ({"ranks": 2}, "three ranks or more"),
        ({"ranks_a_node": 4}, "on one node"),
        ({"fits_fixed_point": False}, "only dense gradients"),
        ({"offer": {"aggregators": []}}, "has no aggregators"),
        ({"changes": {"placement": None}}, "no Fabric names"),
        ({"changes": {"link_mbps": 10_000, "compute_ms": 5}}, "the fabric is fast"),
        ({"changes": {"compute_ms": 5000}}, "bound by compute"),
        ({"changes": {"compute_ms": 2000}}, "bound by compute"),
        ({"changes": {"loading_ms": {1: 5000}}}, "bound by compute"),
        (
            {"changes": {"compute_ms": 400, "bucket_bytes": (4 * MIB, 999), "ready_at": (0.3, 1)}},
            "bound by compute",
        ),
        ({"changes": {"latency_ms": 300}}, "bound by latency"),
        ({"offer": {"aggregators": pods(1)}}, "more aggregators, or faster links"),
        ({"offer": {"aggregators": pods(2)}}, "more aggregators, or faster links"),
        ({"offer": {"aggregators": pods(4), "on": ON_EACH_NODE}}, "more aggregators"),
        ({"offer": {"aggregators": pods(1, 1000), "used_by": ["other/job"]}}, "more aggregators"),
        ({"values": 2 * MIB}, "takes bits=16"),
        ({"offer": {"aggregators": [], "collnet": True}}, "CollNet takes NCCL 2.24"),
    ],
)
def test_it_is_declined_with_the_reason(how, reason):
    ddp = job(**how).run(30)
    assert reason in ddp.why_not(REDUCTION)
    assert ddp.remediations == []
    assert was_only_probed(ddp)


@pytest.mark.parametrize(
    ("how", "mode", "shares"),
    [
        ({"offer": {"aggregators": pods(4)}}, "aggregator", [100] * 4),
        ({"offer": {"aggregators": pods(1, 1000)}}, "aggregator", [100]),
        ({"offer": {"aggregators": [SWITCH, *pods(1, 500)]}}, "aggregator", [100, 10]),
        ({"offer": {"aggregators": pods(2, 900), "on": ["node-0", "node-7"]}}, "aggregator", [100]),
        ({"ranks": 16, "ranks_a_node": 8}, "aggregator", [100]),
        ({"offer": {"collnet": True}, "has_collnet": True}, "collnet", []),
    ],
)
def test_it_takes_the_best_that_is_offered(how, mode, shares):
    ddp = job(**how).run(30)
    reduction = Directive.decode(ddp.published).reduction
    assert (reduction.mode, [each.share for each in reduction.aggregators]) == (mode, shares)
    assert endings(ddp) == [ACTIVE]


def test_it_is_withdrawn_when_a_trial_of_the_ring_is_as_fast_and_returns_with_the_fault():
    ddp = job(changes={"aggregator_mbps": 1250}).run(40)
    ddp.link_mbps = 10_000
    assert (endings(ddp.run(35)), ddp.mode) == ([("Withdrawn", "CauseGone")], "ring")
    ddp.link_mbps = 200  # as it was from the start, so only the next probe shows it
    probed = ddp.route.probe
    ddp.run_until(lambda: ddp.route.probe != probed, limit=70)
    assert endings(ddp.run(25))[1:] == [ACTIVE]


def test_an_aggregator_that_is_slower_than_declared_is_reverted_and_not_tried_again():
    ddp = job(changes={"aggregator_mbps": 100}).run(300)
    assert (endings(ddp), ddp.mode) == ([("Reverted", "NoGain")], "ring")
    assert ddp.why_not(REDUCTION) == "llama-r1 gained nothing on links of this rate"
    ddp.link_mbps = 50
    assert endings(ddp.run(25))[1:] == [ACTIVE]


def test_a_recovery_during_verification_is_inconclusive():
    ddp = job()
    while ddp.mode == "ring":
        ddp.run(1)
    ddp.link_mbps = 10_000
    assert endings(ddp.run(30)) == [("Inconclusive", "CauseChanged")]


def test_a_lost_aggregator_is_tried_again_after_a_pause():
    ddp = job().run(30)
    ddp.aggregator_lost = True
    assert (endings(ddp.run(20)), ddp.mode) == ([("Failed", "AggregatorLost")], "ring")
    assert ddp.why_not(REDUCTION) == "llama-r1 failed, so the next try waits 30 s"
    assert endings(ddp.run(110))[1:] == [ACTIVE]


def test_the_pause_doubles_with_each_refusal():
    ddp = job(changes={"refusal": "unreachable", "compute_ms": 750}).run(200)
    times = [r.status.last_transition_time for r in ddp.remediations]
    assert set(endings(ddp)) == {("Failed", "Refused")}
    assert [(b - a).seconds // 10 for a, b in pairwise(times)] == [3, 6]


def test_an_aggregator_that_leaves_the_fabric_is_given_up():
    ddp = job().run(30)
    ddp.offer([])
    assert (endings(ddp.run(5)), ddp.mode) == ([("Withdrawn", "NotOffered")], "ring")


def policy(mode):
    return StragglerPolicySpec.model_validate({"remedies": {"inNetworkReduction": {"mode": mode}}})


def test_an_observed_job_is_sent_nothing_and_so_never_times_its_buckets():
    observed = {name: {"mode": "Observe"} for name in ("inNetworkReduction", "replanPipeline")}
    ddp = job(changes={"policy": StragglerPolicySpec.model_validate({"remedies": observed})})
    assert (endings(ddp.run(50)), ddp.published) == ([], "")


def test_a_job_that_is_observed_after_its_probe_keeps_to_the_ring():
    ddp = job(changes={"policy": policy("Approve")})
    ddp.run_until(lambda: ddp.remediations).policy = policy("Observe")

    assert endings(ddp.run(20)) == [("Proposed", "Observing")]
    assert was_only_probed(ddp)


def test_links_that_slow_down_under_a_reduction_are_an_unanswered_fault():
    ddp = job().run(50)
    assert (endings(ddp), ddp.status.health) == ([ACTIVE], "Healthy")

    ddp.link_mbps = 50
    status = ddp.run(60).status

    assert (status.health, [finding.kind for finding in status.findings]) == (
        "Degraded",
        ["Network"],
    )
    assert ddp.mode == "aggregator"
