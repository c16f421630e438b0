"""When in-network reduction is proposed, and what becomes of it."""

from itertools import pairwise

import pytest

from paceline.api.policy import StragglerPolicySpec
from paceline.wire.directive import Directive
from simulated_ddp import MIB, SWITCH, SimulatedDdp, pods

ACTIVE = "Active", "Verified"
ON_EACH_NODE = [f"node-{n}" for n in range(4)]


def job(offer=None, changes=None, **how):
    ddp = SimulatedDdp(**how)
    if offer:
        ddp.offer(**offer)
    vars(ddp).update(changes or {})
    return ddp


def test_a_fabric_that_was_always_slow_is_answered_and_the_forecast_holds():
    ddp = job().run(100)

    assert (ddp.endings, ddp.mode) == ([ACTIVE], "aggregator")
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
        ({"aggregators": []}, "has no aggregators"),
        ({"changes": {"placement": None}}, "no Fabric names"),
        ({"changes": {"link_mbps": 10_000, "compute_ms": 5}}, "the fabric is fast"),
        ({"changes": {"compute_ms": 5000}}, "bound by compute"),
        ({"changes": {"compute_ms": 2000}}, "bound by compute"),
        ({"changes": {"late_ms": 5000}}, "bound by compute"),
        (
            {"changes": {"compute_ms": 400, "bucket_bytes": (4 * MIB, 999), "ready_at": (0.3, 1)}},
            "bound by compute",
        ),
        ({"changes": {"latency_ms": 300}}, "bound by latency"),
        ({"aggregators": pods(1)}, "more aggregators, or faster links"),
        ({"aggregators": pods(2)}, "more aggregators, or faster links"),
        ({"offer": {"aggregators": pods(4), "on": ON_EACH_NODE}}, "more aggregators"),
        ({"offer": {"aggregators": pods(1, 1000), "used_by": ["other/job"]}}, "more aggregators"),
        ({"values": 2 * MIB}, "takes bits=16"),
        ({"aggregators": [], "collnet": True}, "not been seen to run CollNet"),
    ],
)
def test_it_is_declined_with_the_reason(how, reason):
    ddp = job(**how).run(30)
    assert reason in ddp.reason
    assert (ddp.remediations, ddp.published) == ([], "")


@pytest.mark.parametrize(
    ("how", "mode", "shares"),
    [
        ({"aggregators": pods(4)}, "aggregator", [100] * 4),
        ({"aggregators": pods(1, 1000)}, "aggregator", [100]),
        ({"aggregators": [SWITCH, *pods(1, 500)]}, "aggregator", [100, 10]),
        ({"offer": {"aggregators": pods(2, 900), "on": ["node-0", "node-7"]}}, "aggregator", [100]),
        ({"ranks": 16, "ranks_a_node": 8}, "aggregator", [100]),
        ({"collnet": True, "has_collnet": True}, "collnet", []),
    ],
)
def test_it_takes_the_best_that_is_offered(how, mode, shares):
    ddp = job(**how).run(30)
    reduction = Directive.decode(ddp.published).reduction
    assert (reduction.mode, [each.share for each in reduction.aggregators]) == (mode, shares)
    assert ddp.endings == [ACTIVE]


def test_it_is_withdrawn_when_a_trial_of_the_ring_is_as_fast_and_returns_with_the_fault():
    ddp = job(changes={"aggregator_mbps": 1250}).run(40)
    ddp.link_mbps = 10_000
    assert (ddp.run(35).endings, ddp.mode) == ([("Withdrawn", "CauseGone")], "ring")
    ddp.link_mbps = 200
    assert ddp.run(25).endings[1:] == [ACTIVE]


def test_an_aggregator_that_is_slower_than_declared_is_reverted_and_not_tried_again():
    ddp = job(changes={"aggregator_mbps": 100}).run(300)
    assert (ddp.endings, ddp.mode) == ([("Reverted", "NoGain")], "ring")
    assert ddp.reason == "llama-r1 gained nothing on links of this rate"
    ddp.link_mbps = 50
    assert ddp.run(25).endings[1:] == [ACTIVE]


def test_a_recovery_during_verification_is_inconclusive():
    ddp = job()
    while ddp.mode == "ring":
        ddp.run(1)
    ddp.link_mbps = 10_000
    assert ddp.run(30).endings == [("Inconclusive", "CauseChanged")]


def test_a_lost_aggregator_is_tried_again_after_a_pause():
    ddp = job().run(30)
    ddp.lost = True
    assert (ddp.run(20).endings, ddp.mode) == ([("Failed", "AggregatorLost")], "ring")
    assert ddp.reason == "llama-r1 failed, so the next try waits 30 s"
    assert ddp.run(110).endings[1:] == [ACTIVE]


def test_the_pause_doubles_with_each_refusal():
    ddp = job(changes={"refusal": "unreachable", "compute_ms": 750}).run(200)
    times = [r.status.last_transition_time for r in ddp.remediations]
    assert set(ddp.endings) == {("Failed", "Refused")}
    assert [(b - a).seconds // 10 for a, b in pairwise(times)] == [3, 6]


def test_an_aggregator_that_leaves_the_fabric_is_given_up():
    ddp = job().run(30)
    ddp.offer([])
    assert (ddp.run(5).endings, ddp.mode) == ([("Withdrawn", "NotOffered")], "ring")


def test_an_observed_job_keeps_to_the_ring():
    policy = {"remedies": {"inNetworkReduction": {"mode": "Observe"}}}
    ddp = job(changes={"policy": StragglerPolicySpec.model_validate(policy)}).run(50)
    assert (ddp.endings, ddp.published) == ([("Proposed", "Observing")], "")


def test_links_that_slow_down_under_a_reduction_are_an_unanswered_fault():
    ddp = job(changes={"observed": True}).run(50)
    assert (ddp.endings, ddp.job.status.health) == ([ACTIVE], "Healthy")

    ddp.link_mbps = 50
    status = ddp.run(60).job.status

    assert (status.health, [finding.kind for finding in status.findings]) == (
        "Degraded",
        ["Network"],
    )
    assert ddp.mode == "aggregator"
