"""What worked with the first release, or was stored by it, works with this one."""

import gzip
import inspect
import json
from importlib import import_module
from pathlib import Path

import pytest
import typer.main
import yaml
from typer.testing import CliRunner

from paceline.api.orders import Reply
from paceline.cli import app
from paceline.recording import entries
from paceline.telemetry.codec import decode_report, encode_report
from paceline.wire.directive import Directive

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests/released"
INTERFACES = yaml.safe_load((RELEASED / "interfaces.yaml").read_text())
RECORDINGS = sorted((RELEASED / "recordings").glob("*.jsonl.gz"))


def within(now, then):
    """`now`, without the keys that have been added since `then`."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: within(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(within, now, then))
    return now


@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda file: file.name)
def test_a_recording_replays_to_the_same_findings_and_decisions(recording):
    then = json.loads(recording.with_suffix("").with_suffix(".json").read_text())

    now = json.loads(CliRunner().invoke(app, ["replay", str(recording), "--json"]).stdout)

    assert now["matches_live"]
    for made in *now["decisions"], *then["decisions"]:
        assert made.pop("message"), "its wording may change"
    assert within(now, then) == then


@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda file: file.name)
def test_a_recording_opens_whole(recording):
    with gzip.open(recording) as file:
        written_again = [json.loads(entries.encode(entry)) for entry in entries.read(file)]

    then = list(map(json.loads, gzip.decompress(recording.read_bytes()).splitlines()))
    assert within(written_again, then) == then


@pytest.mark.parametrize(
    ("file", "read_and_write"),
    [
        ("report.json", lambda line: encode_report(decode_report(line))),
        ("reply.json", lambda line: Reply.model_validate_json(line).model_dump_json(by_alias=True)),
        ("directives.jsonl", lambda line: Directive.decode(line).encode()),
    ],
)
def test_a_message_is_read_whole(file, read_and_write):
    for line in (RELEASED / file).read_bytes().splitlines():
        assert within(json.loads(read_and_write(line)), json.loads(line)) == json.loads(line)


@pytest.mark.parametrize("file", sorted((RELEASED / "crds").iterdir()), ids=lambda file: file.name)
def test_a_resource_keeps_its_fields_and_requires_no_new_one(file):
    def check(now, then):
        assert now.get("type") == then.get("type")
        assert set(now.get("required", ())) <= set(then.get("required", ()))
        assert {v for each in now.get("anyOf", [now]) for v in each.get("enum", ())} >= set(
            then.get("enum", ())
        )
        assert now.get("default") == then.get("default")
        for name, field in then.get("properties", {}).items():
            check(now["properties"][name], field)
        if "items" in then:
            check(now["items"], then["items"])

    def schema(text):
        (version,) = yaml.load(text, yaml.CSafeLoader)["spec"]["versions"]
        assert version["name"] == "v1alpha1"
        return version["schema"]["openAPIV3Schema"]

    today = (ROOT / "crds" / file.stem).read_text()
    check(schema(today), schema(gzip.decompress(file.read_bytes())))


@pytest.mark.parametrize("module", INTERFACES["commands"])
def test_a_command_keeps_its_flags(module):
    commands = typer.main.get_command(import_module(module).app).commands

    for name, flags in INTERFACES["commands"][module].items():
        assert {flag for option in commands[name].params for flag in option.opts} >= set(flags)


@pytest.mark.parametrize("module", INTERFACES["exports"])
def test_an_export_keeps_its_parameters_in_their_order(module):
    for name, parameters in INTERFACES["exports"][module].items():
        export = getattr(import_module(module), name)
        if hasattr(export, "model_rebuild"):
            export.model_rebuild()  # until its first use, a model has no signature of its own
        if parameters:
            assert [
                p for p in inspect.signature(export).parameters if p in parameters
            ] == parameters
