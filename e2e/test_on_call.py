"""The commands that the runbooks give, on a job in trouble."""

import json

import pytest
import yaml

from fabrics import fabric_manifest
from harness import example_manifest, killed, paceline, policy_manifest
from paceline_lab.host import LabError
from paceline_lab.install import NAMESPACE, install_paceline
from paceline_lab.paths import CHECKPOINT_EXAMPLE


def test_a_misspelt_policy_and_a_duplicate_are_caught_before_they_are_applied(kubectl, tmp_path):
    (file := tmp_path / "job.json").write_text(json.dumps(example_manifest(policy="defualt")))
    assert "no StragglerPolicy defualt. Is it default?" in paceline(
        kubectl, "validate", file, fails=True
    )

    guard = {"name": "alerts", "query": "ALERTS{node=~$node}"}
    with pytest.raises(LabError, match=r"guards\[0\].*\$nodes"):
        kubectl.apply(policy_manifest("mistyped", guards=[guard]))
    twice = fabric_manifest()
    twice["spec"]["paths"][2]["name"] = "spine-2"
    with pytest.raises(LabError, match=r"spec.paths\[2\]: Duplicate value"):
        kubectl.apply(twice)


@pytest.mark.slow
def test_an_incident_is_followed_from_the_overview_to_a_ticket(
    job, kubectl, cluster, fault, tmp_path
):
    def said(*arguments):
        return " ".join(paceline(kubectl, *arguments).split())

    slow = job.nodes()[2:]
    said("pause", job.name, "--reason=switch upgrade", "--for=1h")
    fault("delay", *slow, "60ms")
    job.wait_for_reasons("Paused")
    overview = said("status", "-A")
    assert all(words in overview for words in (*slow, "Degraded", "switch upgrade"))
    assert "switch upgrade" in kubectl("get", "tjob")
    assert f"paceline resume {job.name} -n {kubectl.namespace}" in said("status", job.name)

    said("resume", job.name)
    job.wait_for_status(health="Mitigated", paused=None)
    assert "InNetworkReduction" not in said("explain", job.name)
    assert "InNetworkReduction" in said("explain", job.name, "--verbose")
    said("report", job.name, "-o", page := tmp_path / "ticket.html")
    assert all(words in page.read_text() for words in (*slow, "It helps", 'id="heat-map"'))
    assert "OMP_NUM_THREADS" not in page.read_text()

    with killed(cluster, "deployment", "operator"):
        pass
    job.wait_for_steps(10)
    assert "The operator has restarted since" in said("record", job.name, "-o", tmp_path / "r.gz")
    assert "recordings.volume" in said("doctor")
    assert "TelemetryLost" not in job.story


@pytest.mark.slow
def test_a_recording_on_a_volume_outlasts_the_operator(lab, cluster, kubectl, request, tmp_path):
    (folder := tmp_path / "recordings").mkdir()
    folder.chmod(0o777)
    volume = yaml.safe_load((CHECKPOINT_EXAMPLE / "lab-volume.yaml").read_text())
    volume["metadata"]["name"], volume["spec"]["hostPath"]["path"] = "recordings", str(folder)
    volume["spec"] |= {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "10Gi"}}
    cluster.apply(volume)
    install_paceline(cluster, "--set=recordings.volume.enabled=true")
    try:
        job = request.getfixturevalue("job")
        job.wait_for_steps(30)
        with killed(cluster, "deployment", "operator"):
            killed_at = job.steps()[-1]
        job.wait_for_steps(15)

        steps = [step.number for step in job.recorded_steps(tmp_path)]
        assert steps[0] < 10 < killed_at < steps[-1]
        assert "lost with the operator" not in paceline(kubectl, "doctor")
    finally:
        install_paceline(cluster, "--reset-values")
        cluster.within(NAMESPACE)("delete", "persistentvolumeclaims", "--all", "--wait=false")
        cluster("delete", "persistentvolume", "recordings", "--wait=false")
