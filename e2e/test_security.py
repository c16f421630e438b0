"""Who the operator believes, with real tokens from a real API server."""

import base64
import json
import time

import pytest
import trustme
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from harness import bare_pod
from paceline.api.base import API_VERSION, JOB_UID_LABEL
from paceline_agent.uplink import Uplink
from paceline_lab.host import LabError, succeeds, wait_until
from paceline_lab.install import NAMESPACE
from stand_ins import agent_token, new_tenant, post, report_steps, running_job, start, steps_report


def reissued(control_plane, token, expires_in_s):
    """By the cluster's own key, since the API server issues none for under ten minutes."""

    def encoded(data):
        return base64.urlsafe_b64encode(data).decode().rstrip("=")

    header, payload, _ = token.split(".")
    claims, expiry = json.loads(base64.urlsafe_b64decode(f"{payload}==")), int(time.time())
    claims |= {"iat": expiry - 7200, "nbf": expiry - 7200, "exp": expiry + expires_in_s}
    signed = f"{header}.{encoded(json.dumps(claims).encode())}"
    pem = (control_plane.folder / "credentials/service-accounts.key").read_bytes()
    key = serialization.load_pem_private_key(pem, None)
    halves = utils.decode_dss_signature(key.sign(signed.encode(), ec.ECDSA(hashes.SHA256())))
    return f"{signed}.{encoded(b''.join(half.to_bytes(32) for half in halves))}"


def test_a_report_needs_a_live_token_of_the_agent_on_its_pods_node(control_plane, tenant, operator):
    near, far = running_job(tenant).pods()
    token, report = agent_token(tenant, near), steps_report(near, 0, range(3))
    tampered = f"{token.rpartition('.')[0]}.{agent_token(tenant, far).rpartition('.')[2]}"
    for_the_api = tenant.within(NAMESPACE)("create", "token", "paceline-agent").strip()

    def strangers(token):
        return post(operator, token, report).raise_for_status().json()["strangers"]

    for bad in None, "nonsense", tampered, for_the_api, reissued(control_plane, token, -3600):
        assert post(operator, bad, report).status_code == 401
    assert strangers(reissued(control_plane, token, 3600)) == []
    assert strangers(agent_token(tenant, far)) == [near["metadata"]["uid"]]
    assert operator.metric("paceline_dropped_records_total", reason="other_node") == 3


def test_a_pod_with_another_tenants_labels_cannot_speak_for_its_job(
    control_plane, tenant, operator
):
    victim, rival = running_job(tenant), new_tenant(control_plane)
    report_steps(operator, victim, range(30))
    victim.wait_for_status(health="Healthy")

    for rank, pod in enumerate(victim.pods()):
        spec = {"containers": [{"name": "trainer", "image": "trainer"}]}
        copy = bare_pod(f"impostor-{rank}", spec, pod["metadata"]["labels"])
        copy["metadata"]["annotations"] = pod["metadata"]["annotations"]
        rival.apply(copy)
        start(rival, impostor := rival.get("pod", f"impostor-{rank}"))
        lies = steps_report(impostor, rank, range(30, 40), late_rank=1)
        answer = post(operator, agent_token(rival, impostor), lies).json()
        assert answer["strangers"] == [impostor["metadata"]["uid"]]

    report_steps(operator, victim, range(30, 40), late_rank=0)
    victim.wait_for("both ranks' steps are in", lambda: victim.status.findings)
    status = victim.wait_for_status(health="Degraded")
    assert ([finding.ranks for finding in status.findings], status.ready) == ([(0,)], "2/2")


def test_not_even_an_administrator_can_forge_a_remediation(tenant):
    def patch(*flags, **changes):
        tenant("patch", "remediation/llama-r1", "--type=merge", *flags, "-p", json.dumps(changes))

    def create(*flags):
        proposal = {"summary": "re-plan", "findings": []}
        spec = {"job": "llama", "attempt": 1, "remedy": "ReplanPipeline", "proposal": proposal}
        metadata = {"name": "llama-r1", "labels": {JOB_UID_LABEL: "one"}}
        body = {"apiVersion": API_VERSION, "kind": "Remediation", "metadata": metadata}
        tenant("create", "--filename=-", *flags, stdin=json.dumps(body | {"spec": spec}))

    wait_until("the policy is in force", lambda: not succeeds(lambda: create("--dry-run=server")))
    with pytest.raises(LabError, match="only Paceline's operator"):
        create()
    create(f"--as=system:serviceaccount:{NAMESPACE}:paceline-operator")

    active = {"phase": "Active", "reason": "Verified", "message": "It helps."}
    with pytest.raises(LabError, match="only Paceline's operator"):
        patch(
            "--subresource=status", status=active | {"lastTransitionTime": "2030-01-01T00:00:00Z"}
        )
    with pytest.raises(LabError, match="only approved and rejected"):
        patch(spec={"proposal": {"summary": "another"}})
    with pytest.raises(LabError, match="cannot be given to another job"):
        patch(metadata={"labels": {JOB_UID_LABEL: "another"}})
    patch(spec={"approved": True})


def test_a_new_token_and_a_new_certificate_need_no_restart(
    control_plane, tenant, operator, tmp_path
):
    pod, _ = running_job(tenant).pods()
    token, report = agent_token(tenant, pod), steps_report(pod, 0, ())
    (token_file := tmp_path / "token").write_text(token)
    agent, pid = Uplink(operator.url, operator.ca, token_file), control_plane.ledger.pid("operator")
    assert agent.send(report)

    # The refusal ends its connection, so that the next one meets the new certificate.
    token_file.write_text(reissued(control_plane, token, -3600))
    assert not agent.send(report)
    token_file.write_text(agent_token(tenant, pod))
    authority = trustme.CA()
    authority.cert_pem.write_to_path(operator.ca)
    assert not agent.send(report)
    pair = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    pair.write_to_path(operator.certificate)

    wait_until("the agent is heard again", lambda: agent.send(report), timeout_s=30)
    assert control_plane.ledger.pid("operator") == pid
