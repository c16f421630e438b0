"""A Fabric's plan as a job with no telemetry sees it."""

from dataclasses import replace

import pytest

from builders import training_job
from paceline.api.policy import StragglerPolicySpec
from paceline.engine.in_memory import InMemoryJob
from paceline.remedies.base import Placement
from simulated_fabric import SimulatedFabric
from simulation import PipelineJob


class JobOnFabric(InMemoryJob):
    def __init__(self, mode="Auto", rdma=False):
        super().__init__(training_job(status={"phase": "Running"}))
        self.lab, self.rdma = SimulatedFabric(limits={"holdSeconds": 2}), rdma
        self.follow(mode)

    def follow(self, mode):
        modes = {"remedies": {"reweightPaths": {"mode": mode}}}
        self.policy = StragglerPolicySpec.model_validate(modes)

    @property
    def story(self):
        return [event.reason for event in self.events]

    @property
    def ends(self):
        return [(r.phase, r.status.reason) for r in self.remediations]

    def run(self, seconds):
        for _ in range(seconds):
            agreed = (r for r in self.remediations if r.phase.in_force)
            tenant = replace(
                self.lab.tenants[0],
                mode=self.policy.remedies.reweight_paths.mode,
                movable=not self.rdma,
                consents=[r.spec.proposal.findings[0].identity for r in agreed],
            )
            self.lab.tenants = [tenant]
            self.placement = Placement(self.lab.run(1).fabric, tenant.name, tenant.nodes, self.rdma)
            while self.reconcile(self.lab.now):
                pass
        return self


def on_a_bad_path(**how):
    job = JobOnFabric(**how).run(1)
    job.lab.spoil("b", mbps=20)
    return job


def test_it_is_verified_by_probes_and_withdrawn_when_the_path_is_back():
    job = on_a_bad_path().run(10)
    assert (job.job.status.health, job.job.status.remedy) == ("Mitigated", "ReweightPaths")

    job.lab.recover()
    assert job.run(8).story == [
        "BadPath",
        "RemedyProposed",
        "RemedyApplying",
        "RemedyVerifying",
        "RemedyActive",
        "Recovered",
        "RemedyWithdrawn",
    ]
    assert job.job.status.health == "Unknown"


def test_a_path_that_recovers_during_verification_flatters_nothing():
    job = on_a_bad_path().run(4)
    job.lab.recover()

    assert job.run(10).ends == [("Inconclusive", "CauseChanged")]


def test_a_plan_that_is_ignored_fails():
    job = on_a_bad_path()
    job.lab.obeys = False

    assert job.run(30).ends == [("Failed", "NeverObserved")]
    assert (
        job.job.status.availability("ReweightPaths").reason == "the last plan could not be applied"
    )


@pytest.mark.parametrize(("mode", "proposals"), [("Off", 0), ("Observe", 1), ("Approve", 1)])
def test_only_auto_moves_a_path_unasked(mode, proposals):
    job = on_a_bad_path(mode=mode).run(10)

    assert (len(job.remediations), job.lab.plans) == (proposals, [])
    assert job.job.status.health == "Degraded"


def test_approval_moves_it_and_a_stricter_mode_moves_it_back():
    job = on_a_bad_path(mode="Approve").run(5)
    job.remediations = [r.replace(spec=r.spec.replace(approved=True)) for r in job.remediations]
    assert job.run(8).ends == [("Active", "Verified")]

    job.follow("Observe")
    assert job.run(3).lab.status.restored


@pytest.mark.parametrize(("helps", "end"), [(True, "Active"), (False, "Reverted")])
def test_parted_flows_are_judged_by_what_they_send(helps, end):
    job = JobOnFabric()
    job.lab.flows, job.lab.pins_help = [("n0", "n1", 0.2, "a"), ("n0", "n2", 0.7, "a")], helps

    assert [phase for phase, _ in job.run(35).ends] == [end]


def test_host_routes_are_not_offered_to_an_rdma_job():
    job = on_a_bad_path(rdma=True).run(6)

    assert "RoCE" in job.job.status.availability("ReweightPaths").reason
    assert (job.remediations, job.lab.plans) == ([], [])


def test_a_tenants_own_telemetry_moves_no_shared_path():
    tenant, on_fabric = PipelineJob().run(12), JobOnFabric().run(3)
    tenant.placement = on_fabric.placement
    tenant.delay(2, 200, (400, 0))

    assert tenant.run(20).status.findings[0].loss == "Bandwidth"
    assert tenant.status.availability("ReweightPaths").available
    assert tenant.remediations == []


@pytest.mark.parametrize(
    ("factor", "reason", "health"), [(1, "Verified", "Mitigated"), (3, "Slower", "Degraded")]
)
def test_a_cut_is_checked_against_step_times_but_only_agents_can_undo_it(factor, reason, health):
    job, lab = PipelineJob().run(14), SimulatedFabric().run(1).spoil("b", mbps=20)
    healthy_ms = job.step_ms
    for _ in range(25):
        job.placement = Placement(lab.run(1).fabric, "team/job", lab.tenants[0].nodes)
        job.unexplained_ms = (factor - 1) * healthy_ms * bool(lab.cuts)
        job.run(1)

    (cut,) = job.remediations
    assert (cut.phase, cut.reason, job.status.health) == ("Active", reason, health)
    assert ("2343 ms, against 781 ms before it" in cut.status.message) == (factor == 3)
