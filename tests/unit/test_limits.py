"""Input past a limit of docs/limits.md is refused plainly, and odd input never crashes a parser."""

import gzip
import json
import resource
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from paceline.analysis.errors import AnalysisError
from paceline.analysis.flight_recorder import decode_dump
from paceline.analysis.manifests import manifests_in
from paceline.api import Fabric
from paceline.api.fabric import MAX_PATHS
from paceline.cli import app
from paceline.telemetry.nccl.json_lines import LogDecoder
from paceline.telemetry.nccl.prometheus_text import decode_snapshot
from paceline.wire.directive import Directive, DirectiveError, ProbeRequest
from paceline_agent.nics.ethtool import saved_port

CAPTURES = Path(__file__).parents[1] / "inspector"
LINE = gzip.decompress(next(CAPTURES.glob("st-230-late-verbose/*.gz")).read_bytes()).split(b"\n")[0]
START = b'{"entry":"Start","version":1}\n'


def doubling(first, form, levels=40):
    lines = (f"a{n + 1}: &a{n + 1} {form.replace('*', f'*a{n}')}" for n in range(levels))
    return "\n".join((f"a0: &a0 {first}", *lines, "")).encode()


def packed(start, piece, mib):
    """gzip reads its members as one stream."""
    return gzip.compress(start) + gzip.compress(piece * (2**22 // len(piece))) * (mib // 4)


OVERSIZED = {
    "aliased lists": ("render", lambda: doubling("[x]", "[*, *]"), "aliases written out"),
    "aliased text": ("validate", lambda: doubling("x" * 9000, "[*, *]", 12), "aliases written out"),
    "merges": ("render", lambda: doubling("{a: 1}", "{<<: [*, *]}"), "aliases written out"),
    "aliased keys": ("plan", lambda: doubling("[x]", "[*, *]", 8) + b"? *a8\n: 1", "not a name"),
    "nesting by aliases": ("render", lambda: doubling("[x]", "[*]", 200), "100 levels"),
    "a list in itself": ("render", lambda: b"a: &a [*a]", "100 levels"),
    "nesting": ("plan", lambda: b"[" * 5000, "100 levels"),
    "a long manifest": ("render", lambda: b"#" * 2**23, "over 4 MiB"),
    "bad lines": ("analyze", lambda: packed(b"", b"x" * 15 + b"\n", 64), "are no records"),
    "blank lines": ("analyze", lambda: packed(b"", b"\n", 2048), "400 times its size"),
    "a long entry": ("replay", lambda: packed(START, b"x", 2048), "400 times its size"),
    "a deep entry": ("replay", lambda: START + b'{"x":' + b"[" * 2000, "line 2 is"),
}


@pytest.mark.parametrize("case", OVERSIZED)
def test_oversized_input_is_refused_with_the_limit(tmp_path, case):
    command, make, words = OVERSIZED[case]
    (file := tmp_path / "input.log").write_bytes(make())

    result = CliRunner().invoke(app, [command, str(file)], catch_exceptions=False)

    assert result.exit_code
    assert words in " ".join(result.output.split())


def test_two_gibibytes_in_a_gzip_are_refused_within_less_memory_than_that(tmp_path):
    (file := tmp_path / "bomb.jsonl.gz").write_bytes(packed(START, b"x", 2048))

    done = subprocess.run(
        [Path(sys.executable).with_name("paceline"), "replay", file],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)),
        capture_output=True,
        text=True,
    )

    assert (done.returncode, done.stderr[:6], done.stderr.count("\n")) == (1, "error:", 1)


def test_the_largest_fabric_and_its_plan_fit_in_one_object():
    def name(number):
        return f"gke-training-cluster-a3-megagpu-8g-pool-{number:08x}-{number:04x}"

    paths = [f"spine-{n}" for n in range(MAX_PATHS)]
    pins = [
        {"node": name(n), "peer": name(n + 1), "paths": paths, "weights": [16] * MAX_PATHS}
        for n in range(512)
    ]
    nodes = [
        {"name": name(n), "addresses": ["100.100.100.100"], "group": n + 1} for n in range(2048)
    ]
    status = {"reroutes": pins, "plan": {"pins": pins}, "applied": {"pins": pins}}
    fabric = Fabric.model_validate(
        {"metadata": {"name": "f"}, "spec": {"nodes": nodes}, "status": status}
    )
    managed_fields = sum(len(node["name"]) + 80 for node in nodes)

    assert (
        len(json.dumps(fabric.to_manifest(), separators=(",", ":"))) + managed_fields < 1.5 * 2**20
    )


def damaged(sample):
    def edit(changes):
        data = bytearray(sample)
        for at, length, new in changes:
            data[at : at + length] = new
        return bytes(data)

    tokens = st.sampled_from([b"-1", b"1e999", b"9" * 30, b"null", b"[", b"{}", b'"', b"\n", b"*a"])
    change = st.tuples(
        st.integers(0, len(sample)), st.integers(0, 12), tokens | st.binary(max_size=4)
    )
    return st.lists(change, min_size=1, max_size=3).map(edit)


DIRECTIVE = Directive(
    job_uid="j", attempt=1, generation=1, avoided_links=((1, 2),), probe=ProbeRequest(time=1)
)
DUMP = {"version": "2.10", "pg_config": {"0": {"ranks": "[0, 1]"}}, "entries": [{"record_id": 1}]}
PROMETHEUS = b"\n".join(next(CAPTURES.glob("*prom*/*.prom")).read_bytes().split(b"\n")[:6])


@settings(max_examples=60)
@given(st.data())
def test_damaged_input_gets_each_parsers_own_error_or_none(tmp_path_factory, data):
    (decoder := LogDecoder()).decode(data.draw(damaged(LINE)))
    decode_snapshot(data.draw(damaged(PROMETHEUS)).decode(errors="replace"), decoder.skipped)
    saved_port("p", data.draw(damaged(b"  tx_bytes_phy: 12\n")).decode(errors="replace"))
    with suppress(DirectiveError):
        Directive.decode(data.draw(damaged(DIRECTIVE.encode().encode())))
    with suppress(ValueError):
        decode_dump("trace_0", data.draw(damaged(json.dumps(DUMP).encode())))
    file = tmp_path_factory.getbasetemp() / "damaged.yaml"
    file.write_bytes(
        data.draw(damaged(b"a: &a {b: [1, 0x1f, 2026-01-01]}\nc: {<<: *a, d: !!int 4}"))
    )
    with suppress(AnalysisError), manifests_in(file) as objects:
        assert all(isinstance(each, dict) for each in objects)
