"""Policy files as the API server takes them, the chart's roles, and `paceline doctor`."""

import json

import pytest
import yaml

from harness import paceline, policy_manifest
from paceline.analysis.replay.policy_file import read_policies
from paceline.api.policy import StragglerPolicySpec
from paceline_lab.host import LabError, succeeds, wait_until
from paceline_lab.paths import CHART


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ({"slowdownTreshold": "5%"}, 'unknown field "spec.slowdownTreshold"'),
        ({"hangTimeout": 600}, "spec.hangTimeout.*a unit of s, m, h or d"),
        ({"remedies": {"evacuate": {"cooldown": "5min"}}}, "evacuate.cooldown.*as 90s"),
        ({"leastGain": "0.05"}, "spec.leastGain.*as 15%"),
        (
            {"remedies": {"evacuate": {"mode": "auto"}}},
            'evacuate.mode.*"Approve", "Auto"(?!, "false")',
        ),
    ],
)
def test_kubectl_refuses_a_mistyped_policy(cluster, spec, advice):
    with pytest.raises(LabError, match=advice):
        cluster.apply(policy_manifest("mistyped", **spec))


def test_what_kubectl_prints_of_the_presets_loads_as_their_files_do(cluster, tmp_path):
    (tmp_path / "all.yaml").write_text(cluster("get", "stragglerpolicies", "--output=yaml"))
    stored = read_policies(tmp_path / "all.yaml")

    for preset in "observe", "default", "aggressive":
        assert stored[preset] == read_policies(CHART / f"policies/{preset}.yaml")[preset]
    assert stored["default"] == StragglerPolicySpec()


def test_only_the_approver_may_approve(kubectl):
    def may(role, *action):
        user = f"--as={role}@{kubectl.namespace}"
        return succeeds(lambda: kubectl("auth", "can-i", *action, user))

    roles = "viewer", "editor", "approver"
    for role in roles:
        grant = f"--clusterrole=paceline-{role}", f"--user={role}@{kubectl.namespace}"
        kubectl("create", "rolebinding", role, *grant)
    wait_until("the roles are bound", lambda: all(may(r, "list", "remediations") for r in roles))

    assert [may(role, "patch", "remediations") for role in roles] == [False, False, True]
    assert [may(role, "patch", "trainingjobs") for role in roles] == [False, True, False]
    assert not any(may(role, "create", "remediations") for role in roles)


def test_doctor_passes_a_fresh_install_and_names_a_right_that_is_taken_away(kubectl):
    def failures(fails):
        checks = json.loads(paceline(kubectl, "doctor", "-o", "json", fails=fails))["checks"]
        return [(c["message"], c["fix"]) for c in checks if c["outcome"] == "fail"]

    def set_rules(rules):
        patch = json.dumps({"rules": rules})
        kubectl("patch", "clusterrole/paceline-operator-jobs", "--patch", patch)

    wait_until("all is well", lambda: not failures(fails=None))
    rules = kubectl.get("clusterrole/paceline-operator-jobs")["rules"]
    set_rules([rule for rule in rules if rule["resources"] != ["services"]])
    try:
        wait_until("the right is gone", lambda: failures(fails=None))
        ((message, fix),) = failures(fails=True)
    finally:
        set_rules(rules)
    assert message == "the operator may not get services, create services, delete services"
    assert "helm upgrade" in fix


def test_status_says_when_it_cannot_find_the_brakes(kubectl):
    said = paceline(kubectl, "status", "--paceline-namespace=default")

    assert "there is no ConfigMap paceline-brakes in default" in said


def test_a_missing_job_and_an_empty_namespace_are_told_plainly(kubectl):
    assert "no TrainingJob llama" in paceline(kubectl, "explain", "llama", fails=True)
    assert f"No TrainingJob in the namespace {kubectl.namespace}" in paceline(kubectl, "status")
    assert yaml.safe_load(paceline(kubectl, "status", "-o", "yaml"))["items"] == []
