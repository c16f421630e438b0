import subprocess
import sys

import yaml

from paceline import __version__
from paceline.api.policy import StragglerPolicySpec
from paceline_lab.paths import CHART, EXAMPLE


def test_the_crds_and_the_reference_page_match_the_models(pytestconfig):
    script = pytestconfig.rootpath / "scripts/generate.py"
    check = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)

    assert check.returncode == 0, check.stderr


def test_the_chart_and_the_example_name_this_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())

    assert chart["version"] == chart["appVersion"] == __version__
    assert f"paceline-trainer:{__version__}" in (EXAMPLE / "job.yaml").read_text()


def test_the_charts_default_policy_is_the_models_default():
    preset = yaml.safe_load((CHART / "policies/default.yaml").read_text())

    assert StragglerPolicySpec.model_validate(preset["spec"]) == StragglerPolicySpec()


def test_every_alert_has_a_runbook(pytestconfig):
    (group,) = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
    lines = (pytestconfig.rootpath / "docs/runbooks.md").read_text().splitlines()

    headings = {line.removeprefix("## ") for line in lines if line.startswith("## ")}
    assert headings == {rule["alert"] for rule in group["rules"]}
