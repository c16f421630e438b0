"""Runs `paceline analyze` in this process."""

import json

from typer.testing import CliRunner

from captures import edited, write_logs
from paceline.cli import app

HOSTILE = "<script>x</script>'); DROP TABLE streams; [red]\x1b[2J"


def analyze(*arguments):
    return CliRunner().invoke(app, ["analyze", *map(str, arguments)], catch_exceptions=False)


def findings(*paths):
    result = analyze(*paths, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["findings"]


def verdict(*paths):
    return [(finding["kind"], finding["hosts"]) for finding in findings(*paths)]


def hostile_logs(folder):
    """Their late host is named `HOSTILE`."""

    def rename(record, _):
        if record["metadata"]["hostname"] == "node2":
            record["metadata"]["hostname"] = HOSTILE

    return write_logs(folder / "logs", edited("st-230-late-verbose", rename))
