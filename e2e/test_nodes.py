"""A slow node costs little, and only once."""

import json

import pytest

from fabrics import LiveFabric, fabric_manifest
from harness import (
    IDLE,
    Job,
    example_job,
    killed,
    manifest_running,
    named,
    paceline,
    policy_manifest,
)
from paceline.api.nodes import NODE_CONDITION, NODE_TAINT
from paceline_lab.host import wait_until
from paceline_lab.paths import REBALANCE_EXAMPLE
from stand_ins import new_tenant, report_steps, running_job

pytestmark = pytest.mark.slow


def listed(kubectl):
    items = json.loads(paceline(kubectl, "nodes", "-o", "json"))["items"]
    return {each["node"]: each for each in items}


def condition(kubectl, node):
    conditions = kubectl.get("node", node)["status"].get("conditions", ())
    return next((c["status"] for c in conditions if c["type"] == NODE_CONDITION), None)


def next_job(kubectl, name, nodes):
    job = Job.apply(kubectl, named(name, manifest_running(*IDLE, nodes=nodes)))
    job.wait_for_status(phase="Running")
    return job


def test_a_slow_node_is_rebalanced_then_left_and_remembered_until_it_is_cleared(
    kubectl, cluster, spines, set_policy, fault, tmp_path
):
    policy = set_policy(remedies={"evacuate": {"restartCost": "3s"}})
    job = example_job(kubectl, REBALANCE_EXAMPLE, edit=lambda s: s.update(policy=policy, nodes=3))
    fabric = LiveFabric.apply(kubectl, fabric_manifest())
    fabric.wait_for_reason("PathsHealthy", "Healthy")
    job.wait_for_status(health="Healthy")
    slow = job.nodes()[1]

    fault("slow-stage", slow, 3)
    job.wait_for_status(health="Mitigated", remedy="RebalanceBatch")
    fault("spine", 2, "--dead")
    fabric.wait_for_cut("spine-2")
    job.wait_for("the path is a finding", lambda: any(f.path for f in job.status.findings))
    job.wait_for("it may leave", lambda: "AwaitingApproval" in job.reasons)
    job.assert_never_interrupted()
    overview = paceline(kubectl, "status", "-A")
    assert all(words in overview for words in (slow, "Evacuate"))

    paceline(kubectl, "approve", job.name)
    (evacuation,) = (r.metadata.name for r in job.remediations if r.spec.remedy == "Evacuate")
    job.wait_for(
        "it helps", lambda: kubectl.get("remediation", evacuation)["status"]["phase"] == "Active"
    )
    assert job.status.avoided_nodes == (slow,)
    assert fabric.status.faults
    paceline(kubectl, "record", job.name, "-o", tmp_path / "slow.jsonl.gz")
    assert "exactly the live ones" in paceline(kubectl, "replay", tmp_path / "slow.jsonl.gz")
    kubectl("delete", "trainingjob", job.name, "--cascade=foreground")

    with killed(cluster, "deployment", "operator"):
        (incident,) = listed(kubectl)[slow]["incidents"]
    assert (incident["kind"], incident["evacuated"]) == ("Compute", True)
    assert listed(kubectl)[slow]["gpuHoursLost"] > 0
    print(paceline(kubectl, "nodes"))
    assert slow not in next_job(kubectl, "small", 3).nodes()
    assert slow in (large := next_job(kubectl, "large", 4)).nodes()
    assert slow in large.wait_for("it is warned", lambda: large.condition("NodesTrusted")).message

    paceline(kubectl, "nodes", "clear", slow)
    assert slow not in listed(kubectl)
    affinity = next_job(kubectl, "later", 3).pods()[0]["spec"]["affinity"]
    assert "nodeAffinity" not in affinity


def test_a_tenants_own_telemetry_marks_no_node_and_an_administrator_can(
    control_plane, tenant, operator
):
    tenant.apply(policy_manifest("default", suspectNodes={"after": "0s"}))
    job = running_job(tenant)
    report_steps(operator, job, range(30))
    job.wait_for_status(health="Healthy")
    for first in range(30, 60, 6):
        report_steps(operator, job, range(first, first + 6), late_rank=1)
    accused = job.nodes()[1]

    record = job.wait_for("it has a record", lambda: listed(tenant).get(accused))
    assert (record.get("suspect", False), condition(tenant, accused)) == (False, None)
    assert "affinity" in (other := running_job(new_tenant(control_plane)).pods()[0]["spec"])
    assert accused not in json.dumps(other["affinity"])

    paceline(tenant, "nodes", "mark", accused, "--reason=a bent pin")
    wait_until("it is marked", lambda: condition(tenant, accused) == "True", period_s=0.5)
    assert NODE_TAINT not in json.dumps(tenant.get("node", accused))
    events = tenant("get", "events", "-A", f"--field-selector=involvedObject.name={accused}")
    assert "a bent pin" in events
    later = running_job(new_tenant(control_plane))
    assert accused in json.dumps(later.pods()[0]["spec"]["affinity"])

    paceline(tenant, "nodes", "clear", accused)
    wait_until("it is cleared", lambda: condition(tenant, accused) == "False", period_s=0.5)
