import copy

import pytest
import yaml
from typer.testing import CliRunner

from builders import training_job
from manifests import job_around, public_templates
from paceline.api.job import MAX_NAME_LENGTH
from paceline.cli import app
from paceline.workload import render


def pod_of(job):
    return render.indexed_job(job)["spec"]["template"]["spec"]


def environment(container):
    return {variable["name"]: variable.get("value") for variable in container["env"]}


def test_torchrun_is_told_to_meet_at_the_first_pod_of_this_attempt():
    job = training_job(status={"restarts": 1}, processesPerNode=8)
    pod, service = pod_of(job), render.service(job)
    variables = environment(pod["containers"][0])

    assert variables["PET_MASTER_ADDR"] == "llama-2-0.llama-2"
    assert (variables["PET_NNODES"], variables["PET_NPROC_PER_NODE"]) == ("4", "8")
    assert pod["subdomain"] == service["metadata"]["name"] == "llama-2"
    assert service["spec"]["selector"] == render.indexed_job(job)["metadata"]["labels"]


def test_the_template_passes_through_whole_and_only_the_trainer_gains_anything():
    pod = {
        "fieldFromALaterKubernetes": {"kept": True},
        "containers": [{"name": "sidecar"}, {"name": "pytorch", "resources": {"claims": []}}],
    }
    job = training_job(pod=copy.deepcopy(pod), trainerContainer="pytorch")
    rendered = pod_of(job)

    assert rendered["fieldFromALaterKubernetes"] == {"kept": True}
    assert rendered["containers"][0] == {"name": "sidecar"}
    assert rendered["containers"][1].keys() == {"name", "resources", "env", "volumeMounts"}
    assert job.spec.template["spec"] == pod


def test_the_users_variables_and_shared_memory_win():
    trainer = {
        "name": "trainer",
        "env": [{"name": "PET_NPROC_PER_NODE", "value": "gpu"}],
        "volumeMounts": [{"name": "mine", "mountPath": "/dev/shm/"}],
    }
    (container,) = pod_of(training_job(pod={"containers": [trainer]}))["containers"]

    assert [v for v in container["env"] if v["name"] == "PET_NPROC_PER_NODE"] == trainer["env"]
    assert [m["name"] for m in container["volumeMounts"] if "shm" in m["mountPath"]] == ["mine"]


def test_pods_on_the_hosts_network_can_still_look_each_other_up():
    job = training_job(pod={"hostNetwork": True, "containers": [{"name": "trainer"}]})

    assert pod_of(job)["dnsPolicy"] == "ClusterFirstWithHostNet"


def test_inspector_is_set_up_only_on_request():
    def variables(**spec):
        return environment(pod_of(training_job(**spec))["containers"][0])

    asked = variables(inspector={"plugin": "/opt/inspector.so"})

    assert asked["NCCL_PROFILER_PLUGIN"] == "/opt/inspector.so"
    assert asked["NCCL_INSPECTOR_DUMP_DIR"] == asked["PACELINE_TELEMETRY_DIR"]
    assert not any(name.startswith("NCCL") for name in variables())


def test_a_profiler_of_the_users_own_is_never_replaced():
    own = {"name": "NCCL_PROFILER_PLUGIN", "value": "/opt/mine.so"}
    pod = {"containers": [{"name": "trainer", "env": [own]}]}
    job = training_job(pod=pod, inspector={"plugin": "/opt/inspector.so"})

    assert [v for v in pod_of(job)["containers"][0]["env"] if "NCCL" in v["name"]] == [own]
    assert render.has_own_profiler(job)


def test_the_longest_name_fits_at_the_highest_index_and_shares_no_prefix():
    def names(last_letter):
        job = training_job(status={"restarts": 1000, "interruptions": 99_000}, nodes=10_000)
        name = "n" * (MAX_NAME_LENGTH - 1) + last_letter
        metadata = render.indexed_job(job.replace(metadata=job.metadata.replace(name=name)))
        hostname = f"{metadata['metadata']['name']}-9999"
        return hostname, *metadata["metadata"]["labels"].values()

    assert max(map(len, names("a"))) <= 63
    assert names("a")[0] != names("b")[0]


def test_rank_and_world_size_count_pods_as_a_pytorchjobs_scripts_expect():
    (container,) = pod_of(training_job(processesPerNode=8))["containers"]
    rank = next(variable for variable in container["env"] if variable["name"] == "RANK")

    assert environment(container)["WORLD_SIZE"] == "4"
    assert "job-completion-index" in rank["valueFrom"]["fieldRef"]["fieldPath"]


def test_on_the_hosts_network_an_old_pod_cannot_meet_the_next_attempt():
    def port(**status):
        job = training_job(status, pod={"hostNetwork": True, "containers": [{"name": "trainer"}]})
        return environment(pod_of(job)["containers"][0])["MASTER_PORT"]

    assert port() != port(interruptions=1)


@pytest.mark.parametrize("labelled", ["job", "template"])
def test_a_queued_jobs_batch_job_names_its_queue(labelled):
    queued = {"kueue.x-k8s.io/queue-name": "gpus", "kueue.x-k8s.io/max-exec-time-seconds": "60"}
    job = training_job()
    assert "kueue" not in str(render.indexed_job(job))
    if labelled == "job":
        job = job.replace(metadata=job.metadata.replace(labels=queued))
    else:
        job.spec.template["metadata"] = {"labels": queued}

    assert queued.items() <= render.indexed_job(job)["metadata"]["labels"].items()


def test_each_attempt_gets_a_pod_group_that_its_pods_name():
    def objects(scheduler, **status):
        job = training_job(status, podGroup=scheduler)
        asked = {"scheduling.volcano.sh/queue-name": "gpus"}
        job = job.replace(metadata=job.metadata.replace(annotations=asked))
        batch_job = render.indexed_job(job)
        return render.pod_group(job, batch_job), batch_job["spec"]["template"]

    group, pod = objects("Volcano", restarts=1)
    assert (group["apiVersion"], group["spec"]) == (
        "scheduling.volcano.sh/v1beta1",
        {"minMember": 4, "queue": "gpus"},
    )
    assert pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] == "llama-2"
    assert (group["metadata"]["name"], pod["spec"]["schedulerName"]) == ("llama-2", "volcano")
    group, pod = objects("Coscheduling")
    assert (group["apiVersion"], group["spec"]) == (
        "scheduling.x-k8s.io/v1alpha1",
        {"minMember": 4},
    )
    assert pod["metadata"]["labels"]["scheduling.x-k8s.io/pod-group"] == group["metadata"]["name"]
    assert objects(None)[0] is None


def rendered(manifest):
    text = manifest if isinstance(manifest, str) else yaml.safe_dump(manifest, sort_keys=False)
    return CliRunner().invoke(app, ["render", "-"], input=text)


def test_the_command_prints_the_objects_and_warns_of_a_variable_that_is_the_users():
    own = [{"name": "MASTER_PORT", "value": "23456"}, {"name": "LR", "value": "1e-4"}]
    result = rendered(job_around({"spec": {"containers": [{"name": "t", "env": own}]}}))
    service, batch_job = yaml.safe_load_all(result.stdout)
    (container,) = batch_job["spec"]["template"]["spec"]["containers"]

    assert (service["kind"], batch_job["kind"]) == ("Service", "Job")
    assert [v for v in container["env"] if v["name"] in ("MASTER_PORT", "LR")] == own
    assert "value: '1e-4'" in result.stdout, "kubectl would take it for a number"
    assert "MASTER_PORT" in result.stderr


@pytest.mark.parametrize(
    ("manifest", "complaint"),
    [
        ("", "no object"),
        ("kind: [", "not YAML or JSON on line"),
        ({"kind": "PyTorchJob"}, "only PyTorchJob"),
        (job_around({"spec": {"containers": [{"name": "t"}]}}, node=2), "Is it nodes?"),
        (job_around({"spec": {"containers": []}}), "spec.template.spec.containers"),
        (job_around({"spec": {"containers": [{"name": "t", "env": {"A": 1}}]}}), "must be lists"),
        (job_around({"spec": {"containers": [{"name": "t"}]}}, "7b-run"), "start with a letter"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_command_names_what_is_wrong_with_a_file(manifest, complaint):
    result = rendered(manifest)

    assert (result.exit_code, result.stdout) == (1, "")
    assert complaint in " ".join(result.stderr.split())


def test_public_pod_templates_come_through_whole():
    for name, template in public_templates():
        result = rendered(job_around(template))
        _, batch_job = yaml.safe_load_all(result.stdout)
        ours = batch_job["spec"]["template"]
        for field in "restartPolicy", "subdomain", "dnsPolicy":
            template["spec"].pop(field, None)
        variables = [variable["name"] for variable in ours["spec"]["containers"][0]["env"]]
        theirs = [v["name"] for v in template["spec"]["containers"][0].get("env") or []]

        assert holds(ours, template), name
        assert all(variables.count(each) == max(1, theirs.count(each)) for each in variables), name
        assert bool(result.stderr) == bool({"MASTER_ADDR", "MASTER_PORT", "RANK"} & set(theirs))


def holds(whole, part):
    """With lists in their order. A field with no value is one that is left out."""
    if isinstance(part, dict):
        given = {key: value for key, value in part.items() if value is not None}
        return all(key in whole and holds(whole[key], value) for key, value in given.items())
    if isinstance(part, list):
        rest = iter(whole)
        return all(any(holds(each, wanted) for each in rest) for wanted in part)
    return whole == part
