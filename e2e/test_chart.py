"""What the installed operator and agents may do, and what an upgrade keeps."""

import json
import re
import shutil

import pytest
import yaml

from builders import step_record
from harness import IDLE, Job, manifest_running, operator_metric
from paceline.telemetry.codec import encode_report
from paceline.wire.reports import PodReport, Report
from paceline_lab.host import LabError, succeeds
from paceline_lab.install import NAMESPACE, install_paceline
from paceline_lab.paths import CHART

POST_FROM_AN_AGENT = f"""
import httpx, ssl, sys
token = sys.argv[1] or open("/etc/paceline/token").read()
print(httpx.post(
    "https://paceline-operator.{NAMESPACE}.svc/v1/reports",
    content=sys.stdin.read(),
    headers={{"Authorization": "Bearer " + token}},
    verify=ssl.create_default_context(cafile="/etc/paceline/ca.crt"),
).status_code)
"""


@pytest.mark.parametrize(
    ("account", "verb", "resource", "allowed"),
    [
        ("operator", "create", "jobs", True),
        ("operator", "get", "secrets", False),
        ("operator", "delete", "pods", False),
        ("operator", "patch", "remediations", False),
        ("operator", "patch", "stragglerpolicies", False),
        ("operator", "create", "fabrics", False),
        ("agent", "list", "pods", False),
    ],
)
def test_accounts_have_only_the_rights_that_they_use(cluster, account, verb, resource, allowed):
    user = f"--as=system:serviceaccount:{NAMESPACE}:paceline-{account}"

    assert succeeds(lambda: cluster("auth", "can-i", verb, resource, user)) == allowed


@pytest.mark.parametrize(("driver", "added"), [("frr", []), ("linux", ["NET_ADMIN"])])
def test_only_the_linux_driver_gives_the_agent_root_and_a_capability(cluster, driver, added):
    flags = f"--set=drivers.{driver}.enabled=true", "--show-only=templates/agent.yaml"
    *_, agents = yaml.safe_load_all(cluster.helm("template", CHART, *flags))
    pod = agents["spec"]["template"]["spec"]

    assert pod["containers"][0]["securityContext"]["capabilities"]["add"] == added
    assert (pod["securityContext"]["runAsUser"] == 0) == bool(added)


def test_only_agents_may_report_and_only_for_their_own_nodes_pods(kubectl):
    job = Job.apply(kubectl, manifest_running(*IDLE))
    job.wait_for_status(phase="Running")
    near, far = job.pods()
    system = kubectl.within(NAMESPACE)
    (agent,) = system.items(
        "pods",
        "--selector=app.kubernetes.io/component=agent",
        f"--field-selector=spec.nodeName={near['spec']['nodeName']}",
    )

    def report(pod, token=""):
        part = PodReport(pod_uid=pod["metadata"]["uid"], records=(step_record(),))
        command = "exec", "-i", agent["metadata"]["name"], "--", "python", "-c", POST_FROM_AN_AGENT
        return int(system(*command, token, stdin=encode_report(Report(pods=(part,))).decode()))

    def dropped():
        return operator_metric(kubectl, "paceline_dropped_records_total", reason="other_node")

    bound = "--bound-object-kind=Pod", f"--bound-object-name={near['metadata']['name']}"
    tenants = kubectl("create", "token", "default", "--audience=paceline.dev", *bound)
    nodeless = system("create", "token", "paceline-agent", "--audience=paceline.dev")
    assert [report(near, token.strip()) for token in (tenants, nodeless)] == [401, 401]

    before = dropped()
    assert (report(near), dropped()) == (200, before)
    assert (report(far), dropped()) == (200, before + 1)


def test_an_upgrade_keeps_the_certificate_and_sets_the_default_policy(cluster):
    def certificate():
        return cluster.within(NAMESPACE).get("secret", "paceline-tls")["data"]

    before = certificate()
    install_paceline(cluster, "--set=defaultPolicy.slowdownThreshold=25%")
    try:
        assert cluster.get("stragglerpolicy", "default")["spec"]["slowdownThreshold"] == "25%"
        assert certificate() == before
    finally:
        install_paceline(cluster, "--reset-values")


@pytest.mark.slow
def test_an_upgrade_and_an_uninstall_disturb_neither_a_job_nor_its_repair(
    job, fault, cluster, tmp_path
):
    def uids(pods):
        return {pod["metadata"]["uid"] for pod in pods}

    system, newer = cluster.within(NAMESPACE), shutil.copytree(CHART, tmp_path / "paceline")
    crd = newer / "templates/crds/trainingjobs.yaml"
    crd.write_text(re.sub(r"( +)suspend:\n", r"\1novelty: {type: string}\n\g<0>", crd.read_text()))
    new_pods = (f"--set={part}.resources.requests.cpu=51m" for part in ("operator", "agent"))
    fault("delay", *job.nodes()[2:], "60ms")
    job.wait_for_status(health="Mitigated")
    training, own = uids(job.pods()), uids(system.items("pods"))

    try:
        system.helm("upgrade", "paceline", newer, "--wait", *new_pods)
        job.wait_for("its own pods are all new", lambda: not own & uids(system.items("pods")))
        job.edit(novelty="kept")
        job.wait_for_steps(5)
        job.wait_for_status(health="Mitigated")
        assert job.body["spec"]["novelty"] == "kept"

        system.helm("uninstall", "paceline", "--wait")
        job.wait_for_steps(5)
    finally:
        install_paceline(cluster, "--reset-values")

    job.wait_for_steps(5)
    job.wait_for_status(health="Mitigated")
    assert (uids(job.pods()), job.reasons) == (training, ["Verified"])
    assert job.log(0).count("switching") == 1
    job.assert_never_interrupted()


def test_the_chart_renders_the_same_each_time_and_the_server_takes_every_option(cluster):
    values = {
        "image": {"digest": f"sha256:{'0' * 64}"},
        "imagePullSecrets": [{"name": "registry"}],
        "namespaces": ["default"],
        "agent": {"priorityClassName": "system-node-critical", "kubeletDir": "/data/kubelet/"},
        "networkPolicy": {"enabled": True, "reportsFrom": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]},
        "aggregator": {"replicas": 2},
        "recordings": {"volume": {"enabled": True}},
    }
    flags = [f"--set-json={key}={json.dumps(value)}" for key, value in values.items()]
    system = cluster.within(NAMESPACE)

    first, second = (system.helm("template", "other", CHART, *flags) for _ in range(2))

    assert first == second
    assert "/data/kubelet/pods" in first
    check = "apply", "--dry-run=server", "--server-side", "--force-conflicts", "--filename=-"
    everywhere = cluster.within("")
    assert "networkpolicy" in everywhere(*check, stdin=first)


@pytest.mark.parametrize("mistake", ["agent.kubeletdir=/data", "aggregator.replicas=-1"])
def test_a_mistaken_value_is_refused_and_named(cluster, mistake):
    name = mistake.partition("=")[0].rpartition(".")[2]

    with pytest.raises(LabError, match=f"(?s)schema.*{name}"):
        cluster.helm("template", CHART, f"--set={mistake}")
