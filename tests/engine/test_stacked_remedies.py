"""Two remedies in force at once: each is applied, judged and withdrawn by itself."""

import io
import json
from dataclasses import replace

import pytest

from paceline.api.job import REVERT_ANNOTATION
from paceline.api.policy import StragglerPolicySpec
from paceline.engine.replay import play
from paceline.recording import entries
from paceline.wire.directive import INSTRUCTIONS
from paceline.wire.records import CollectivesRecord
from simulation import DataParallelJob, PipelineJob

SLOW_GPU = {"slowness": {3: 2}}
SLOW_LINK = {"slow_links": {frozenset((1, 2)): 20}}
SLOW_PATH = {"slow_path_mbps": 20}
CURES = {
    "RebalanceBatch": (SLOW_GPU, {"slowness": {}}),
    "ReorderRing": (SLOW_LINK, {"slow_links": {}}),
    "Multipath": (SLOW_PATH, {"slow_path_mbps": None}),
}
"""Each remedy's fault, and the end of it."""
ORDERS = [
    ("RebalanceBatch", "ReorderRing"),
    ("ReorderRing", "RebalanceBatch"),
    ("RebalanceBatch", "Multipath"),
    ("Multipath", "RebalanceBatch"),
]


def under(*remedies, kind=DataParallelJob):
    """A job whose faults have come one after another, each once the last was answered."""
    job = kind(compute_ms=640, balanced=True)
    job.policy = StragglerPolicySpec(remedies={"evacuate": {"mode": "Off"}})
    job.run(20)
    for count, remedy in enumerate(remedies, 1):
        job.set(**CURES[remedy][0]).run_until(lambda n=count: job.phases == ["Active"] * n)
        job.run(12)
    return job


def in_force(job):
    return {each.instruction: each.remediation for each in job.directive.instructions}


@pytest.mark.parametrize("remedies", ORDERS, ids=" then ".join)
def test_both_stay_verified_and_the_ranks_list_each_with_its_own_first_step(remedies):
    job = under(*remedies).run(30)

    assert job.endings == [(remedy, "Active", "Verified") for remedy in remedies]
    assert job.status.health == "Mitigated"
    assert {(each.remediation, each.since_step) for each in job.directive.instructions} == {
        (r.metadata.name, r.status.applied_at_step) for r in job.remediations
    }
    (replay,) = play(entries.read(io.BytesIO(job.recording())), [None])
    assert replay.differs_at is None


@pytest.mark.parametrize("ending", [0, 1], ids=["the first ends", "the second ends"])
@pytest.mark.parametrize("remedies", ORDERS[:2], ids=" then ".join)
def test_one_is_withdrawn_with_its_cause_and_the_other_is_never_interrupted(remedies, ending):
    job = under(*remedies)
    lasting = job.remediations[1 - ending]

    job.set(**CURES[remedies[ending]][1])
    job.run_until(lambda: job.phases[ending] == "Withdrawn", limit=100).run(15)

    assert job.remediations[ending].reason == "CauseGone"
    assert job.remediations[1 - ending] == lasting
    (listed,) = job.directive.instructions
    assert listed[1:] == (lasting.metadata.name, lasting.status.applied_at_step)


def test_a_remedy_is_still_measured_beneath_another():
    job = under("RebalanceBatch", "ReorderRing")

    job.set(moving_ms=1000).run_until(lambda: job.phases[0] != "Active", limit=15)

    assert job.endings[0] == ("RebalanceBatch", "Reverted", "Regressed")
    assert in_force(job.run(1))["avoided_links"] == "llama-r2"


@pytest.mark.parametrize(
    ("remedy", "other_fault"),
    [("RebalanceBatch", {"link_mbps": 20}), ("ReorderRing", {"loading_ms": {0: 4000}})],
)
def test_a_remedy_is_not_blamed_for_a_later_fault_that_nothing_answers(remedy, other_fault):
    job = under(remedy).set(**other_fault).run(30)

    assert (job.phases, job.status.health) == (["Active"], "Degraded")


def test_a_refusal_fails_only_the_remedy_that_is_new():
    job = under("RebalanceBatch")

    job.set(**SLOW_LINK).run_until(lambda: job.phases == ["Active", "Applying"])
    job.refusal = "unfit"
    job.run(1).refusal = ""

    assert job.endings[:2] == [
        ("RebalanceBatch", "Active", "Verified"),
        ("ReorderRing", "Failed", "Refused"),
    ]
    assert in_force(job.run(1))["slow_ranks"] == "llama-r1"


def test_reverting_one_by_hand_leaves_the_other():
    job = under("RebalanceBatch", "ReorderRing")

    job.annotate(REVERT_ANNOTATION, "llama-r1")

    assert in_force(job.run(2)) == {"avoided_links": "llama-r2"}


def test_a_restarted_operator_leaves_both_in_force():
    job = under("RebalanceBatch", "ReorderRing")
    before = job.directive.instructions

    job.restart_operator()
    job.run(15)

    assert (job.phases, job.directive.instructions) == (["Active", "Active"], before)


class ReleasedRanks(DataParallelJob):
    """They refuse a directive that has `remediations`, and list no instructions."""

    def _hear_directive(self):
        self.capabilities = INSTRUCTIONS
        assert not json.loads(self.published or "{}").get("remediations")
        super()._hear_directive()
        self.directive = replace(self.directive, instructions=None)


@pytest.mark.parametrize("remedies", ORDERS[:2], ids=" then ".join)
def test_ranks_that_list_nothing_are_sent_only_what_they_know_and_can_take_both(remedies):
    job = under(*remedies, kind=ReleasedRanks)
    switches = len(job.followed)

    assert job.run(15).endings == [(remedy, "Active", "Verified") for remedy in remedies]
    assert all(directive.probe for directive in job.followed[switches:])


def test_a_pipelines_slow_link_gets_a_new_plan_whatever_its_data_parallel_groups_say():
    def course(collectives):
        job = PipelineJob(replicas=2)
        job.collectives = collectives
        job.run(14).delay(2, 60)
        places = [finding.place for finding in job.run(16).status.findings]
        return places, [(r.spec.remedy, r.phase) for r in job.remediations], job.order

    _, remedies, _ = with_groups = course(CollectivesRecord())

    assert with_groups == course(None)
    assert remedies == [("ReplanPipeline", "Active")]
