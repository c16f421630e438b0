import re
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


def test_each_crd_is_far_below_the_limit_of_a_client_side_apply(pytestconfig):
    sizes = [file.stat().st_size for file in pytestconfig.rootpath.glob("crds/*.yaml")]

    assert len(sizes) == 5
    assert max(sizes) < 128 * 1024


def test_every_test_and_page_that_the_manual_names_exists(pytestconfig):
    root = pytestconfig.rootpath
    files = (*root.glob("tests/*/test_*.py"), *root.glob("e2e/test_*.py"))
    tests = {name for file in files for name in re.findall(r"def (test_\w+)", file.read_text())}
    for page in (root / "README.md", root / "examples/README.md", *root.glob("docs/*.md")):
        text = page.read_text()
        assert set(re.findall(r"`(test_\w+)`", text)) <= tests, page
        for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", text):
            linked = page.parent / target if target else page
            assert linked.exists(), (page, target)
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M) if anchor else [""]
            anchors = (re.sub(r"[^-\w ]", "", each.lower()).replace(" ", "-") for each in headings)
            assert anchor in anchors, (page, target, anchor)
