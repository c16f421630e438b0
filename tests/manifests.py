"""Other operators' jobs: small ones of each kind, and the public samples."""

import yaml

from captures import public_data
from paceline.api.base import API_VERSION

JOBSET = "jobset.sigs.k8s.io"


def job_around(template, name="llama", **spec):
    kind = {"apiVersion": API_VERSION, "kind": "TrainingJob", "metadata": {"name": name}}
    return kind | {"spec": {"nodes": 2, "template": template, **spec}}


def public_templates():
    """Each with a name, and every file has some."""
    files = sorted(public_data("manifests").glob("*.yaml"))
    assert files
    for file in files:
        templates = list(_templates(list(yaml.safe_load_all(file.read_text()))))
        assert templates, file
        yield from ((f"sample-{file.name[:2]}-{n}", each) for n, each in enumerate(templates))


def _templates(value):
    if isinstance(value, dict) and "containers" in (value.get("spec") or {}):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _templates(part)


def foreign_job(kind, template, name="ddp", pods=2):
    """The job, and the labels that its owner gives to each of its pods."""
    by_index = [{"batch.kubernetes.io/job-completion-index": str(n)} for n in range(pods)]
    in_jobset = {f"{JOBSET}/jobset-name": name, f"{JOBSET}/replicatedjob-name": "node"}
    labels = [in_jobset | index for index in by_index]
    if kind == "pytorchjob":
        roles = {"Master": {"template": template}}
        roles["Worker"] = {"replicas": pods - 1, "template": template}
        head, spec = ("kubeflow.org/v1", "PyTorchJob"), {"pytorchReplicaSpecs": roles}
        labels = [
            {
                "training.kubeflow.org/job-name": name,
                "training.kubeflow.org/replica-type": "worker" if n else "master",
                "training.kubeflow.org/replica-index": str(max(0, n - 1)),
            }
            for n in range(pods)
        ]
    elif kind == "trainjob":
        head = "trainer.kubeflow.org/v1alpha1", "TrainJob"
        spec = {"runtimeRef": {"name": "torch-distributed"}, "trainer": {"numNodes": pods}}
    elif kind == "jobset":
        part = {"name": "node", "template": {"spec": {"parallelism": pods, "template": template}}}
        head, spec = ("jobset.x-k8s.io/v1alpha2", "JobSet"), {"replicatedJobs": [part]}
    else:
        task = {"name": "worker", "replicas": pods, "template": template}
        head, spec = ("batch.volcano.sh/v1alpha1", "Job"), {"tasks": [task]}
        own = {"volcano.sh/job-name": name, "volcano.sh/task-spec": "worker"}
        labels = [own | {"volcano.sh/task-index": str(n)} for n in range(pods)]
    job = {"apiVersion": head[0], "kind": head[1], "metadata": {"name": name}, "spec": spec}
    return job, labels


FOREIGN_KINDS = "pytorchjob", "trainjob", "jobset", "vcjob"
