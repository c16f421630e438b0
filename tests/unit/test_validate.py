"""`paceline validate`, with no cluster. e2e/test_typos.py has the mistakes that need one."""

import pytest
import yaml
from typer.testing import CliRunner

from paceline.analysis.validation.files import check_files
from paceline.cli import app
from paceline_lab.paths import EXAMPLE, FABRIC_EXAMPLES
from typos import EXAMPLE_FILES, key_typos

POLICY = """
apiVersion: paceline.dev/v1alpha1
kind: StragglerPolicy
metadata: {name: careful}
spec:
  guards:
    - name: alerts
      query: 'ALERTS{node=~$nodes}'
"""
JOB, FABRIC = (EXAMPLE / "job.yaml").read_text(), (FABRIC_EXAMPLES / "linux.yaml").read_text()


def short_name(file):
    return f"{file.parent.name}/{file.name}"


def validate(*arguments, **how):
    arguments = ["validate", "--no-cluster", *map(str, arguments)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False, **how)


@pytest.mark.parametrize("example", EXAMPLE_FILES, ids=short_name)
def test_the_examples_are_sound(example):
    result = validate(example, "-", input=POLICY)

    assert (result.exit_code, result.stdout.count(": ok")) == (0, 2), result.stdout


@pytest.mark.parametrize(
    ("text", "right", "wrong", "said"),
    [
        (JOB, "volumeMounts:", "volumeMount:", "no such field. Is it volumeMounts?"),
        (JOB, 'value: "1"', "value: 1", "env[0].value: must be text, not 1. Put it in quotes"),
        (JOB, "{name: code, mount", "{name: cdoe, mount", "no volume cdoe. Is it code?"),
        (JOB, "kind: TrainingJob", "kind: TrainJob", "Is it TrainingJob?"),
        (JOB, JOB, f"{JOB}---\n{JOB}", "has one of this name too"),
        (POLICY, "ALERTS{node=~$nodes}", "ALERTS{alertname=", "guards[0].query: not PromQL"),
        (POLICY, "$nodes", "$node", "$node is no placeholder. Is it $nodes?"),
        (POLICY, "$nodes}", "$nodes}[5m]", "it must return an instant vector"),
        (FABRIC, "name: spine-3", "name: spine-2", "Two paths have the name spine-2"),
        (FABRIC, "kind: Fabric", "kind: [Fabric", "line"),
        (FABRIC, FABRIC, "kind: ConfigMap", "it holds no TrainingJob"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_named_and_fails_the_command(text, right, wrong, said):
    assert right in text
    result = validate("-", input=text.replace(right, wrong))

    assert (result.exit_code, said in result.stdout) == (1, True), result.stdout


@pytest.mark.parametrize("example", EXAMPLE_FILES, ids=short_name)
def test_every_misspelt_key_of_an_example_is_named(example, tmp_path):
    file = tmp_path / "typo.yaml"
    for typo, manifest in key_typos(yaml.safe_load(example.read_text())):
        file.write_text(yaml.safe_dump(manifest))
        said = [mistake for checked in check_files([file]) for mistake in checked.mistakes]
        assert typo in "\n".join(said), said
