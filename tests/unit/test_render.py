import copy

from builders import training_job
from paceline.controller import render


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
