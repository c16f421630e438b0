"""A file as people save it gives the clean one's result, or a message that names the cause."""

import gzip
import io
import json
import tarfile
import zipfile
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from analyzing import analyze, verdict
from paceline.cli import app

LOGS = Path(__file__).parents[1] / "inspector/st-230-late-verbose"
LATE = [("Compute", ["node2"])]
TEXT = gzip.decompress(next(LOGS.glob("*.gz")).read_bytes())[:20_000].rpartition(b"\n")[0]
JOB = """\
apiVersion: paceline.dev/v1alpha1
kind: TrainingJob
metadata: {name: a}
spec:
  nodes: 2
  template:
    spec:
      containers:
        - name: a
          image: b
          resources:
            limits: &big {<<: {cpu: 1, memory: 1Gi}, cpu: 2}
      overhead: {<<: *big}
"""


def render(data):
    return CliRunner().invoke(app, ["render", "-"], input=data, catch_exceptions=False)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    analyze(LOGS, "--parquet", folder := tmp_path_factory.mktemp("store"))
    return (folder / "operations.parquet").read_bytes()


@pytest.mark.parametrize("name", ["host=x", "rank=7", "source=x", "b\\[1]", "a*", "it's"])
def test_a_stores_folder_may_have_any_name(tmp_path, store, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "operations.parquet").write_bytes(store)
    assert verdict(tmp_path / name) == LATE


def test_a_tilde_after_an_equals_sign_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    analyze(LOGS, "--parquet=~/st", "--html=~/report.html")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", "st"]


def test_a_linked_folder_is_read_and_a_circle_ends(tmp_path):
    (tmp_path / "logs").symlink_to(LOGS)
    (tmp_path / "again").symlink_to(tmp_path)
    assert verdict(tmp_path) == LATE


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("a.log", TEXT)
    return buffer.getvalue()


def tarred():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        archive.add(LOGS, "logs")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: TEXT.decode().encode("utf-16"), "UTF-16 text"),
        (lambda: b"[" + TEXT.replace(b"\n", b",") + b"]", "a JSON array"),
        (lambda: json.dumps(json.loads(TEXT.split(b"\n")[0]), indent=2).encode(), "indented JSON"),
        (zipped, "a zip archive"),
        (tarred, "a tar archive"),
        (lambda: TEXT.replace(b'"pid":', b'"pid":5.0,"was":'), "metadata.pid is a float"),
        (lambda: TEXT.replace(b'"pid":', b'"pid":"5","was":'), "metadata.pid is a str"),
    ],
)
def test_logs_in_another_form_are_refused_with_its_name(tmp_path, make, words):
    (tmp_path / "a.log").write_bytes(make())
    assert words in analyze(tmp_path).stderr


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(yaml.safe_load(text), indent="\t"),
    ],
)
def test_a_manifest_with_nested_merges_is_the_same_however_it_is_saved(save):
    clean = render(JOB).stdout
    pod = list(yaml.safe_load_all(clean))[-1]["spec"]["template"]["spec"]
    assert pod["overhead"] == {"cpu": 2, "memory": "1Gi"}
    assert render(save(JOB)).stdout == clean


@pytest.mark.parametrize(
    ("old", "new", "words", "code"),
    [
        ("nodes: 2", "nodes: yes", "spec.nodes: must be a number", 1),
        ("image: b", "imgae: b", "imgae: no such field", 0),
        ("image: b", "image: b\n          env: [{name: A, value: 1}]", "Put it in quotes", 0),
        ("overhead:", 'securityContext: {runAsUser: "5"}\n      overhead:', "a whole number", 0),
        ("nodes: 2", '"\\e]0;X\\a": 2', "spec.?]0;X?: no such field", 1),
    ],
)
def test_render_names_a_slip(old, new, words, code):
    result = render(JOB.replace(old, new))
    assert (result.exit_code, words in result.stderr) == (code, True), result.stderr


def test_a_files_name_cannot_steer_the_terminal(tmp_path):
    (tmp_path / "a\x1b[31mb.txt").write_text("no log")
    assert "a?[31mb.txt" in analyze(tmp_path).stderr


def test_a_no_break_space_is_named_as_the_cause():
    assert "no-break spaces" in render(JOB.replace("kind: ", "kind:\xa0").encode()).stderr


def test_a_terminal_that_has_only_ascii_still_gets_the_finding():
    result = CliRunner(charset="ascii").invoke(app, ["analyze", str(LOGS)], catch_exceptions=False)

    assert "Compute" in result.stdout
