"""Runs `paceline analyze` in this process."""

import json

from typer.testing import CliRunner

from paceline.cli import app


def analyze(*arguments):
    return CliRunner().invoke(app, ["analyze", *map(str, arguments)], catch_exceptions=False)


def findings(*paths):
    result = analyze(*paths, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["findings"]


def verdict(*paths):
    return [(finding["kind"], finding["hosts"]) for finding in findings(*paths)]
