"""A bad spine under an unmodified job, with the linux driver. gloo ends a job on any reset."""

import json
import time

import pytest

from fabrics import STEERING, LiveFabric, all_reduce_job, fabric_manifest
from harness import killed, paceline
from paceline_lab.cluster import faults, routes
from paceline_lab.cluster.topology import NODES, SPINES, Spine
from paceline_lab.host import LabError, wait_until
from paceline_lab.install import NAMESPACE, install_paceline
from typos import name_typos

pytestmark = pytest.mark.slow


@pytest.fixture
def site(spines):
    return spines


@pytest.fixture
def job(kubectl, site):
    return all_reduce_job(kubectl)


def watched_fabric(kubectl, **spec):
    fabric = LiveFabric.apply(kubectl, fabric_manifest(**spec))
    fabric.wait_for_reason("PathsHealthy", "Healthy")
    return fabric


def avoided(site, spine):
    return not any(routes.shares(site, spine))


def test_a_slow_a_lossy_and_a_dead_spine_are_each_named_avoided_and_restored(
    job, site, fault, kubectl
):
    fabric, before = watched_fabric(kubectl), routes.next_hops(site)
    troubles = {"Narrow": ["--megabits=20"], "Lossy": ["--loss=10"], "Dead": ["--dead"]}

    for trouble, flags in troubles.items():
        bytes_before = routes.forwarded_bytes(site)
        job.wait_for_steps(3)
        spine = routes.busiest_spine(site, bytes_before)
        fault("spine", spine.number, *flags)

        job.wait_for_status(health="Mitigated", remedy="ReweightPaths")
        assert (spine.name, trouble) in [(f.path, f.trouble) for f in job.status.findings]
        assert avoided(site, spine)
        assert f"{spine.name} Bad 0%" in fabric.shown()
        job.wait_for_steps(5)

        fault("spine", spine.number, "--megabits=200")
        fabric.wait_until_restored()
        assert routes.next_hops(site) == before

    job.wait_for_status(remedy=None, findings=())
    assert {remediation.phase for remediation in job.remediations} == {"Withdrawn"}
    job.assert_never_interrupted()


def test_an_agent_whose_way_to_the_operator_is_the_dead_spine_finds_another(
    job, site, fault, kubectl
):
    fabric, node, peers = watched_fabric(kubectl), NODES[0], NODES[1:]
    # Wherever the operator runs, nearly every hash of one agent or another now takes spine-1.
    one_sided = "group 1,256/2/3/4 type resilient idle_timer 0"
    pairs = [(node, peer) for peer in peers] + [(peers[0], node)]
    for sender, receiver in pairs:
        site.ip(sender.name, f"nexthop replace id {receiver.path_group} {one_sided}")
    try:
        fault("spine", 1, "--dead")
        fabric.wait_for_cut("spine-1")

        assert fabric.status.rollbacks == 0
        job.wait_for_steps(3)
        job.assert_never_interrupted()
    finally:
        fault("spine", 1, "--loss=0")
        kubectl("delete", "fabric", fabric.name)
        for sender, receiver in pairs:
            routes.lay_out(site, sender, receiver, SPINES)


def test_marks_alone_move_traffic_under_spray_and_not_under_flow(job, site, fault, kubectl):
    fault("spine", 2, "--marks=40")
    fabric = watched_fabric(kubectl)
    job.wait_for_steps(15)
    assert fabric.status.paths[1].marked_percent > 30
    assert fabric.status.plan.generation == 0

    fabric.edit(strategy="Spray")
    assert fabric.wait_for_cut("spine-2").trouble == "Marked"
    fabric.wait_for("its few flows have left", lambda s: not s.applied.weight("spine-2"))
    assert not any(routes.shares(site, Spine(2)))

    fault("spine", 2, "--marks=0")
    fabric.wait_until_restored()
    job.assert_never_interrupted()


def test_neither_a_busy_fabric_nor_a_slow_node_moves_a_route(job, fault, kubectl):
    fabric = watched_fabric(kubectl)
    job.wait_for_steps(90)

    fault("throttle", "node-2", 20)
    assert "node-2" in fabric.wait_for_reason("PathsHealthy", "EveryPathBad").message
    job.wait_for_steps(4)
    fault("throttle", "node-2", 10_000)
    fabric.wait_for_reason("PathsHealthy", "Healthy")

    assert (fabric.status.plan.generation, job.remediations) == (0, [])
    job.assert_never_interrupted()


@pytest.fixture
def neighbours(cluster, kubectl):
    other = cluster.within(f"{kubectl.namespace}-2")
    other.create_namespace("restricted")
    yield other
    other("delete", "trainingjobs", "--all")
    wait_until("the job's pods are gone", lambda: not other.items("pods"))
    other("delete", "namespace", other.namespace, "--wait=false")


def test_two_jobs_share_one_plan_that_the_stricter_decides_and_that_outlives_the_first(
    job, site, fault, kubectl, neighbours
):
    policy = {"remedies": {"reweightPaths": {"mode": "Approve"}}}
    head = {"apiVersion": "paceline.dev/v1alpha1", "kind": "StragglerPolicy"}
    kubectl.apply(head | {"metadata": {"name": neighbours.namespace}, "spec": policy})
    careful = all_reduce_job(neighbours, lambda spec: spec.update(policy=neighbours.namespace))
    fabric = watched_fabric(kubectl, strategy="Spray")

    fault("spine", 3, "--dead")
    careful.wait_for("it is asked", lambda: "RemedyProposed" in careful.story)
    assert fabric.status.plan.generation == 0
    assert f"the policy of {neighbours.namespace}/allreduce" in fabric.shown()

    name = careful.remediations[0].metadata.name
    neighbours("patch", "remediation", name, "--type=merge", '-p={"spec": {"approved": true}}')
    job.wait_for_status(health="Mitigated")
    careful.wait_for_status(health="Mitigated")
    plan = fabric.status.plan
    assert (plan.generation, len(plan.cuts)) == (1, 1)
    job.assert_never_interrupted()

    kubectl("delete", "trainingjob", job.name)
    assert fabric.wait_for("one job is left", lambda s: len(s.jobs) == 1).plan.cuts == plan.cuts
    careful.wait_for_steps(3)
    assert avoided(site, Spine(3))
    careful.assert_never_interrupted()

    neighbours("delete", "trainingjob", careful.name)
    fabric.wait_until_restored()


def test_large_flows_that_collide_are_parted(site, kubectl, neighbours):
    for spine in SPINES:
        faults.throttle_spine(site, spine, 60)
    jobs = all_reduce_job(kubectl), all_reduce_job(neighbours)
    node, peers = NODES[0], NODES[1:]
    one_sided = "group 1,256/2/3/4 type resilient idle_timer 0"
    site.ip(node.name, *(f"nexthop replace id {peer.path_group} {one_sided}" for peer in peers))
    fabric = watched_fabric(kubectl)
    try:
        parted = fabric.wait_for("it is judged", lambda s: s.collision and s.collision.parted_mbps)
        assert node.name in {pin.node for pin in parted.applied.pins}
        assert not parted.collision.futile
        jobs[0].wait_for("it is verified", lambda: "RemedyActive" in jobs[0].story + jobs[1].story)
        for job in jobs:
            job.assert_never_interrupted()
    finally:
        kubectl("delete", "fabric", fabric.name)
        for peer in peers:
            routes.lay_out(site, node, peer, SPINES)


def test_without_the_operator_a_bad_spine_stays_avoided_and_a_recovered_one_comes_back(
    job, site, fault, kubectl, cluster
):
    before, expiry_s = routes.next_hops(site), 10
    fabric = watched_fabric(kubectl, limits={"planExpirySeconds": expiry_s})
    fault("spine", 1, "--megabits=20")
    fault("spine", 4, "--loss=20")
    fabric.wait_for_cut("spine-1")
    fabric.wait_for_cut("spine-4")

    with killed(cluster, "deployment", "operator"):
        with killed(cluster, "daemonset", "agent"):
            assert avoided(site, Spine(1))
        expired_at = time.monotonic() + expiry_s
        fault("spine", 4, "--loss=0")
        wait_until("spine-4 is back", lambda: all(routes.shares(site, Spine(4))))
        job.wait_for("the plan has long expired", lambda: time.monotonic() > expired_at)
        job.wait_for_steps(15)
        assert avoided(site, Spine(1))

        fault("spine", 1, "--megabits=200")
        wait_until("the routes are as they were", lambda: routes.next_hops(site) == before)

    fabric.wait_until_restored()
    job.assert_never_interrupted()


def test_uninstalling_restores_the_routes(job, site, fault, kubectl, cluster):
    before, fabric = routes.next_hops(site), watched_fabric(kubectl)
    fault("spine", 2, "--loss=5")
    fabric.wait_for_cut("spine-2")
    try:
        cluster.within(NAMESPACE).helm("uninstall", "paceline", "--wait")
        assert routes.next_hops(site) == before
        assert not kubectl.get("fabric", fabric.name)["metadata"].get("finalizers")
        job.wait_for_steps(3)
        job.assert_never_interrupted()
    finally:
        install_paceline(cluster, STEERING)


def test_a_wrong_fabric_names_its_problem_and_changes_nothing(job, site, fault, kubectl):
    nodes, before = fabric_manifest()["spec"]["nodes"], routes.next_hops(site)
    stranger = {"name": "node-9", "addresses": ["10.80.9.2"], "group": 109}
    fabric = LiveFabric.apply(kubectl, fabric_manifest(nodes=[*nodes, stranger]))
    assert "node-9" in fabric.wait_for_reason("Ready", "UnknownNode").message
    fault("spine", 2, "--loss=10")
    fabric.wait_for("the fault is found", lambda status: status.faults)

    fabric.edit(nodes=[*nodes[:3], nodes[3] | {"group": 444}])
    fabric.wait_for("the group is named", lambda s: "group 444" in s.condition("Ready").message)
    assert "not ready" in job.status.availability("ReweightPaths").reason
    twin = LiveFabric.apply(kubectl, fabric_manifest() | {"metadata": {"name": "twin"}})
    assert "Fabric lab already has" in twin.wait_for_reason("Ready", "Overlap").message

    fabric.edit(nodes=nodes, dryRun=True)
    fabric.wait_for("it says what it would do", lambda status: status.dry_run)
    assert "remove spine-2" in fabric.shown()
    assert routes.next_hops(site) == before
    assert fabric.status.plan.generation == 0

    with pytest.raises(LabError, match="delete the Fabric"):
        fabric.edit(driver="webhook", webhook={"url": "https://controller.example/plan"})


def test_no_misspelt_name_in_a_fabric_moves_a_route(job, site, kubectl, tmp_path):
    before, sound = routes.next_hops(site), fabric_manifest()
    watched_fabric(kubectl)
    for typo, manifest in name_typos(sound, {"paths.uplink", "nodes.name"}):
        (file := tmp_path / "fabric.json").write_text(json.dumps(manifest))
        said = paceline(kubectl, "validate", file, fails=True)
        assert f"{typo}. Is it {typo[1:]}?" in said
    kubectl("delete", "fabrics", "--all")

    sound["spec"]["paths"][2]["uplink"] = "spine3"
    fabric = LiveFabric.apply(kubectl, sound)
    message = fabric.wait_for_reason("Ready", "UnknownInterface").message
    assert "spec.paths[2].uplink: there is no interface spine3. Is it spine-3?" in message
    job.wait_for_steps(20)
    assert (fabric.status.faults, job.remediations, routes.next_hops(site)) == ((), [], before)
    assert "spine3" in paceline(kubectl, "doctor", fails=True)


def test_an_rdma_job_is_told_that_host_routes_cannot_move_it(site, fault, kubectl):
    def mount_rdma_devices(spec):
        (trainer,) = spec["template"]["spec"]["containers"]
        trainer["volumeMounts"].append({"name": "scratch", "mountPath": "/dev/infiniband"})

    job, fabric = all_reduce_job(kubectl, mount_rdma_devices), watched_fabric(kubectl)
    fault("spine", 2, "--loss=10")

    remedy = job.wait_for_status(health="Degraded").availability("ReweightPaths")
    assert not remedy.available
    assert "RoCE" in remedy.reason
    assert fabric.status.plan.generation == 0
