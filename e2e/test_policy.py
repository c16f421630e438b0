"""Modes, brakes and verdicts, with real faults, and through the `paceline` command."""

import gzip
import json
import os
import signal
from pathlib import Path

import httpx
import pytest

from harness import Job, example_manifest, killed, manifest_running, paceline
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import CONTROL_IP, CONTROL_PLANE
from paceline_lab.host import wait_until
from paceline_lab.install import install_paceline

pytestmark = pytest.mark.slow
PROMETHEUS_PORT = 9091


def replan(mode):
    return {"replanPipeline": {"mode": mode}}


def healthy(kubectl, manifest, *more_code):
    job = Job.apply(kubectl, manifest, *more_code)
    job.wait_for_status(health="Healthy")
    return job


def test_observe_changes_nothing_and_approve_waits_and_it_all_replays(
    kubectl, set_policy, fault, tmp_path
):
    manifest = example_manifest(policy=set_policy(remedies=replan("Observe")))
    secret = {"name": "WANDB_API_KEY", "value": "hunter2"}
    manifest["spec"]["template"]["spec"]["containers"][0]["env"].append(secret)
    job = healthy(kubectl, manifest)
    ends = job.nodes()[2:]

    fault("delay", *ends, "60ms")
    job.wait_for_reasons("Observing")
    job.wait_for_steps(4)
    assert "only observed" in paceline(kubectl, "approve", job.name, fails=True)
    assert not any("paceline.dev/directive" in pod["metadata"]["annotations"] for pod in job.pods())

    set_policy(remedies=replan("Approve"))
    job.wait_for_reasons("AwaitingApproval")
    job.wait_for_steps(4)
    assert "switch" not in job.log(0)
    told = paceline(kubectl, "explain", job.name, "--verbose")
    for part in *ends, "The other 2 ranks", "ReweightPaths skipped", "paceline approve pipeline-r1":
        assert part in told

    paceline(kubectl, "pause", job.name)
    assert "Held, since the job is paused by" in paceline(kubectl, "approve", "pipeline-r1")
    paceline(kubectl, "resume", job.name)
    job.wait_for_status(health="Mitigated")
    shown = json.loads(paceline(kubectl, "status", job.name, "-o", "json"))
    assert shown["estimatedGpuHours"]["lost"] > 0
    assert max(shown["recentStepsMs"]) > 1.2 * min(shown["recentStepsMs"])

    assert "Reverted by hand" in paceline(kubectl, "revert", job.name)
    job.wait_for("the job runs its own plan", lambda: "the job's own plan" in job.log(0))
    job.wait_for_steps(5)
    assert job.reasons == ["ByHand"], "it is not tried again"
    job.assert_never_interrupted()

    live, file = job.status.decisions, tmp_path / "incident.jsonl.gz"
    paceline(kubectl, "record", job.name, "-o", file)
    replayed = json.loads(paceline(kubectl, "replay", file, "--json"))
    assert replayed["matches_live"]
    assert ["Network", ends] in [[f["kind"], f["hosts"]] for f in replayed["findings"]]
    made = [(d["action"], d["message"]) for d in replayed["decisions"]]
    assert "".join(f"{d.action}{d.message}" for d in live) in "".join(map("".join, made))
    assert b"hunter2" not in gzip.decompress(file.read_bytes())


@pytest.fixture
def set_maintenance(lab, cluster):
    """Starts or ends an alert in a real Prometheus, which the operator is told of."""
    site = Site(lab.folder)
    config, rules = site.folder / "guards.yaml", site.folder / "guard-rules.yaml"
    every = {"evaluation_interval": "1s"}
    config.write_text(json.dumps({"global": every, "rule_files": [str(rules)]}))
    rules.write_text("groups: []")
    site.start(
        "guards",
        CONTROL_PLANE,
        site.tools.programs / "prometheus",
        f"--config.file={config}",
        f"--storage.tsdb.path={site.folder / 'guards'}",
        f"--web.listen-address={CONTROL_IP}:{PROMETHEUS_PORT}",
        "--web.enable-lifecycle",
    )
    door, log = site.open_door(CONTROL_IP, PROMETHEUS_PORT), site.ledger.log("guards")
    site.wait_until("Prometheus is ready", lambda: "ready to receive" in log.read_text())
    install_paceline(cluster, f"--set=prometheus.url=http://{CONTROL_IP}:{PROMETHEUS_PORT}")

    def set_maintenance(node, firing):
        alert = {
            "alert": "Maintenance",
            "expr": f"vector({firing:d}) > 0",
            "labels": {"node": node},
        }
        rules.write_text(json.dumps({"groups": [{"name": "site", "rules": [alert]}]}))
        with httpx.Client(base_url=f"http://{door}", trust_env=False) as client:
            client.post("/-/reload").raise_for_status()

            def series():
                return client.get("/api/v1/query?query=ALERTS").json()["data"]["result"]

            wait_until("the alert has followed", lambda: bool(series()) == firing)

    yield set_maintenance
    install_paceline(cluster, "--reset-values")


def test_a_guard_holds_an_action_while_it_is_broken_fires_or_gets_no_answer(
    set_maintenance, lab, kubectl, set_policy, fault
):
    def guard(query):
        evidence = [{"name": "alerts", "query": 'count by (node) (ALERTS{node=~"$culprits"})'}]
        return set_policy(guards=[{"name": "maintenance", "query": query}], evidence=evidence)

    job = healthy(kubectl, example_manifest(policy=guard("ALERTS{")))
    node = job.nodes()[3]
    set_maintenance(node, True)

    fault("delay", *job.nodes()[2:], "60ms")
    job.wait_for_reasons("GuardUnknown")
    assert "parse error" in job.remediations[0].status.message

    guard('ALERTS{alertname="Maintenance", alertstate="firing", node=~"$nodes"}')
    job.wait_for_reasons("GuardFiring")
    job.wait_for_steps(5)
    assert "switch" not in job.log(0)
    assert f'alerts: 1: {{node="{node}"}}' in paceline(kubectl, "explain", job.name)
    assert "Prometheus answers" in paceline(kubectl, "doctor")

    prometheus = Site(lab.folder).ledger.pid("guards")
    os.kill(prometheus, signal.SIGSTOP)
    job.wait_for_reasons("GuardUnknown")
    job.wait_for_steps(2)
    assert job.status.health == "Degraded"
    os.kill(prometheus, signal.SIGCONT)

    set_maintenance(node, False)
    job.wait_for_status(health="Mitigated")


def test_a_pause_on_all_jobs_outlasts_the_operator(job, cluster, kubectl, fault):
    paceline(kubectl, "pause", "--all")
    try:
        with killed(cluster, "deployment", "operator"):
            fault("delay", *job.nodes()[2:], "60ms")
            assert "it does not answer" in paceline(kubectl, "doctor", fails=True)
            assert "The operator does not answer" in paceline(kubectl, "status")
        job.wait_for_reasons("Paused")
        assert "All jobs are paused" in paceline(kubectl, "status", "-A")
        assert "switch" not in job.log(0)
    finally:
        paceline(kubectl, "resume", "--all")
    job.wait_for_status(health="Mitigated")


def test_a_useless_remedy_is_reverted_and_the_next_one_is_tried(kubectl, set_policy, fault):
    policy = set_policy(remedies={"evacuate": {"mode": "Auto", "restartCost": "1s"}})
    command = "torchrun", "/app/allergic_pipeline.py", "--steps=1000"
    manifest = manifest_running(*command, nodes=2, processesPerNode=2, policy=policy)
    script = Path(__file__).with_name("allergic_pipeline.py")
    job = healthy(kubectl, manifest, script)
    ends = job.nodes()

    fault("delay", *ends, "60ms")
    job.wait_for_status(evacuations=1)
    job.wait_for_reasons("NoGain", "Verified")

    first, second = job.remediations
    assert (first.spec.remedy, first.phase) == ("ReplanPipeline", "Reverted")
    assert (second.spec.remedy, second.phase) == ("Evacuate", "Active")
    assert second.status.started_at >= first.status.last_transition_time
    assert "all work since its own last is lost" in second.spec.proposal.summary
    assert not {pod["spec"]["nodeName"] for pod in job.pods(attempt=2)} & set(ends)


def test_a_fault_that_ends_during_verification_is_inconclusive(kubectl, fault):
    # Steps are long, so that the fault can be cleared within the five that are compared.
    command = "torchrun", "/app/train.py", "--steps=1000", "--operation-ms=50"
    job = healthy(kubectl, manifest_running(*command, nodes=4))

    fault("delay", *job.nodes()[2:], "150ms")
    job.wait_for("the ranks have switched", lambda: "switch" in job.log(0))
    fault("clear")

    job.wait_for("it has ended", lambda: job.remediations[0].phase.ended)
    assert [r.phase for r in job.remediations] == ["Inconclusive"]
    job.wait_for("the job runs its own plan", lambda: "the job's own plan" in job.log(0))
    job.assert_never_interrupted()
