"""A TrainingJob's life, from `kubectl apply` to deletion."""

import pytest

from fabrics import fabric_manifest
from harness import IDLE, Job, example_manifest, manifest_running
from paceline_lab.host import LabError


def owned_objects(kubectl):
    return kubectl.items("jobs,services,pods,endpointslices,remediations")


def test_plain_torchrun_trains_to_success_with_several_processes_a_pod(kubectl):
    command = "torchrun", "/app/train.py", "--steps=3"
    job = Job.apply(kubectl, manifest_running(*command, processesPerNode=2))

    status = job.wait_for_status(phase="Succeeded")

    assert job.steps() == [0, 1, 2]
    assert (status.restarts, job.condition("Succeeded").status) == (0, "True")


def test_a_failure_restarts_the_whole_gang_until_the_limit(kubectl):
    script = f'[ "$PET_NODE_RANK" = 1 ] && exit 7; {IDLE[-1]}'
    job = Job.apply(kubectl, manifest_running("sh", "-c", script, restartLimit=1))

    status = job.wait_for_status(phase="Failed")

    assert status.restarts == 1
    assert status.last_failure.startswith("Attempt 2 failed: pod pipeline-2-1-")
    assert "exited with code 7" in status.last_failure
    assert job.condition("Failed").reason == "RestartLimitReached"
    job.wait_for("the first attempt's Job is gone", lambda: len(kubectl.items("jobs")) < 2)
    assert [batch["metadata"]["name"] for batch in kubectl.items("jobs")] == ["pipeline-2"]


def test_a_lost_pod_restarts_the_gang_and_deletion_leaves_nothing(kubectl):
    job = Job.apply(kubectl, manifest_running(*IDLE))
    job.wait_for_status(phase="Running", health="Unknown")

    kubectl("delete", "pod", job.pods()[0]["metadata"]["name"])
    job.wait_for_status(phase="Running", interruptions=1, restarts=0, ready="2/2")
    job.wait_for("the first attempt's pods are gone", lambda: not job.pods(attempt=1))
    assert len(job.pods(attempt=2)) == 2

    kubectl("delete", "trainingjob", job.name)
    job.wait_for("nothing is left", lambda: not owned_objects(kubectl))


def test_the_template_reaches_the_pod_whole(kubectl):
    manifest = manifest_running(*IDLE, nodes=1)
    template = manifest["spec"]["template"]
    template["metadata"]["annotations"] = {"team": "vision"}
    template["spec"] |= {"hostAliases": [{"ip": "192.0.2.1", "hostnames": ["data"]}]}
    job = Job.apply(kubectl, manifest)
    job.wait_for_status(phase="Running")

    (pod,) = job.pods()
    assert pod["metadata"]["annotations"]["team"] == "vision"
    for field in "hostAliases", "affinity", "securityContext":
        assert pod["spec"][field] == template["spec"][field]


def test_a_typo_in_the_template_fails_the_job_and_is_named(kubectl):
    manifest = manifest_running(*IDLE)
    manifest["spec"]["template"]["spec"]["nodeSelecter"] = {}
    job = Job.apply(kubectl, manifest)

    job.wait_for_status(phase="Failed")
    assert "nodeSelecter" in job.condition("Failed").message


def test_someone_elses_service_of_the_same_name_is_left_alone(kubectl):
    kubectl("create", "service", "clusterip", "pipeline-1", "--tcp=80")
    job = Job.apply(kubectl, manifest_running(*IDLE))
    job.wait_for_event("CreateRefused")
    assert not kubectl.items("jobs,pods"), "no pod is made before its Service"
    assert "ownerReferences" not in kubectl.get("service", "pipeline-1")["metadata"]

    kubectl("delete", "service", "pipeline-1")
    job.wait_for_status(phase="Running")


def policy(**spec):
    return {**example_manifest(), "kind": "StragglerPolicy", "spec": spec}


@pytest.mark.parametrize(
    ("manifest", "field"),
    [
        (example_manifest(nodes=0), "spec.nodes"),
        (example_manifest(nodes="four"), "spec.nodes"),
        (example_manifest(node=4), "spec.node"),
        (example_manifest(restartLimit=-1), "spec.restartLimit"),
        (example_manifest(trainerContainer="absent"), "spec.trainerContainer"),
        (example_manifest(template={"spec": {"containers": []}}), "spec.template.spec.containers"),
        (example_manifest(startTimeout=60), "spec.startTimeout"),
        (example_manifest(attach={"selector": {"matchLabels": {"a": "b"}}}), "one of template"),
        (policy(slowdownThreshold="0.1"), "spec.slowdownThreshold"),
        (policy(persistence={"steps": 0}), "spec.persistence.steps"),
        (policy(remedies={"replanPipeline": {"mode": "auto"}}), "replanPipeline.mode"),
        (fabric_manifest(driver="frr"), "spec.paths"),
        (fabric_manifest(driver="webhook"), "spec.webhook"),
        (fabric_manifest(driver="webhook", webhook={"url": "http://plain"}), "spec.webhook.url"),
        (fabric_manifest(limits={"minPaths": 5}), "spec.limits.minPaths"),
        (fabric_manifest(nodes=[{"name": "a", "addresses": ["10.0.0"]}] * 2), "addresses"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_manifest_is_refused_at_apply_and_the_field_is_named(kubectl, manifest, field):
    with pytest.raises(LabError, match=field):
        kubectl.apply(manifest)


@pytest.mark.parametrize("name", ["7b-run", "llama3.1", "a" * 51])
def test_a_name_that_no_host_could_have_is_refused_with_the_rule(kubectl, name):
    with pytest.raises(LabError, match=r"must start with a letter, and have at most 50"):
        kubectl.apply(example_manifest() | {"metadata": {"name": name}})


def test_what_makes_the_pods_cannot_change_on_a_running_job(kubectl):
    job = Job.apply(kubectl, manifest_running(*IDLE))

    with pytest.raises(LabError, match=r"spec\.nodes.*cannot change"):
        kubectl.apply(manifest_running(*IDLE, nodes=3))
    with pytest.raises(LabError, match=r"spec\.template.*cannot change"):
        kubectl.apply(manifest_running("true"))
    kubectl.apply(manifest_running(*IDLE, restartLimit=9, policy="other"))
    assert job.body["spec"]["restartLimit"] == 9
