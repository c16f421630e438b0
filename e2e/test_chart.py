"""What the installed operator and agents may do, and what an upgrade keeps."""

import pytest
import yaml

from builders import step_record
from harness import Job, manifest_running, operator_metric
from paceline.telemetry.codec import encode_report
from paceline.wire.reports import PodReport, Report
from paceline_lab.host import succeeds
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
    job = Job.apply(kubectl, manifest_running("sh", "-c", "trap exit TERM; sleep 600 & wait"))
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
