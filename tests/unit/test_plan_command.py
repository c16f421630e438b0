import json
from xml.etree import ElementTree

import pytest
import yaml
from typer.testing import CliRunner

from paceline.analysis.plans.case import to_problem
from paceline.cli import app
from paceline.pipeline import makespan, validate
from paceline_lab.paths import EXAMPLE

CASE = yaml.safe_load((EXAMPLE.parent / "plan.yaml").read_text())


@pytest.fixture
def plan(tmp_path):
    def invoke(*flags, content=None, **changes):
        fields = {name: value for name, value in (CASE | changes).items() if value is not None}
        (tmp_path / "case").write_bytes(yaml.dump(fields).encode() if content is None else content)
        return CliRunner(env={"COLUMNS": "120"}).invoke(app, ["plan", f"{tmp_path}/case", *flags])

    return invoke


def words(result):
    return " ".join(result.output.split())


def test_json_holds_a_plan_that_takes_the_time_stated(plan):
    answer, problem = json.loads(plan("--json").stdout), to_problem(CASE)

    validate(problem, answer["order"])
    assert answer["makespan_ms"] == makespan(problem, answer["order"]) == 870
    assert answer["lower_bound_ms"] == 870


def test_the_report_has_the_chart_the_baselines_the_reason_and_the_worth_of_memory(plan):
    result = plan()

    rows = [line.split()[2] for line in result.stdout.splitlines() if line.startswith("stage")]
    assert [[row.count(kind) for kind in "FBW"] for row in rows] == [[24] * 3] * 4
    for fact in (
        "1F1B 2,250 ms",
        "Zero-bubble 1,940 ms",
        "it is optimal",
        "Stage 2 to 3: hiding 60 ms takes a slack of 7",
        "2 more a stage 810 ms",
    ):
        assert fact in words(result)


def test_lost_bandwidth_is_called_by_its_name(plan):
    assert "No order can hide that" in words(plan(link_model="serial", max_activations=24))


def test_a_long_step_is_drawn_as_load(plan):
    assert "█" * 50 in plan(microbatches=300, max_activations=16).stdout


def test_the_drawing_has_a_bar_for_every_operation(plan, tmp_path):
    plan("--svg", f"{tmp_path}/plan.svg", name="a <b> & \x1b")

    titles = [
        title.text for title in ElementTree.parse(tmp_path / "plan.svg").iterfind(".//{*}title")
    ]
    assert titles[0] == "a <b> & ?: 870 ms a step"
    assert len(set(titles[1:])) > 24 * 3
    assert len(titles[1:]) == 4 * 24 * 3


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(json.dumps(CASE, indent="\t").encode(), id="JSON with tabs"),
        pytest.param(json.dumps(CASE).encode("utf-16"), id="UTF-16"),
        pytest.param(yaml.dump(CASE).replace("ms: 10", "ms: 1e1").encode(), id="an exponent"),
        pytest.param(yaml.dump(CASE).replace("ms: 10", "ms: 010").encode(), id="a leading zero"),
        pytest.param(yaml.dump(CASE | {"weight_ms": [10] * 4}).encode(), id="a list"),
    ],
)
def test_a_case_may_be_written_as(plan, content):
    assert json.loads(plan("--json", content=content).stdout)["makespan_ms"] == 870


@pytest.mark.parametrize(
    "changes",
    [
        {"stages": 1, "link_delay_ms": []},
        {"microbatches": 1},
        {"weight_ms": 0},
        {"forward_ms": 0, "backward_ms": 0, "weight_ms": 0, "link_delay_ms": None},
        {"max_activations": 10**30},
    ],
    ids=str,
)
def test_odd_but_possible_cases_are_planned(plan, changes, tmp_path):
    assert "Lower bound" in plan("--svg", f"{tmp_path}/plan.svg", **changes).stdout


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"stages": None}, "stages: missing"),
        ({"stages": 10**9}, "stages: must be less than or equal to 64"),
        ({"microbatches": 2.5}, "microbatches: must be a valid integer, not '2.5'"),
        (
            {"max_activations": [8, 0, 8, 8]},
            "max_activations[1]: must be greater than or equal to 1",
        ),
        ({"link_delay_ms": [60]}, "link_delay_ms: give one number, or a list of 3"),
        ({"forward_ms": -1}, "forward_ms: must be greater than or equal to 0"),
        ({"forward_ms": "nan"}, "forward_ms: must be a finite number"),
        ({"weight_ms": True}, "weight_ms: must be a valid number, not 'true'"),
        ({"link_model": "fast"}, "link_model: must be 'latency' or 'serial'"),
        ({"max_activation": 4}, "max_activation: no such field. Is it max_activations?"),
        ({"content": b"stages: 4\nstages: 5"}, "stages: given twice"),
        ({"content": b"stages: 4\n microbatches: ["}, "not YAML or JSON on line 2"),
        ({"content": b"\x89PNG"}, "not UTF-8 text"),
        ({"content": b"[" * 9000}, "nested more than 100 levels"),
        ({"content": json.dumps([CASE]).encode()}, "it holds a list"),
        ({"content": b""}, "it holds no fields"),
        ({"content": b" " * 10**6}, "too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_an_error_that_names_the_cause(plan, changes, complaint):
    result = plan(**changes)

    assert (result.exit_code, result.stdout) == (1, "")
    assert complaint in result.stderr


def test_the_drawing_never_replaces_the_case(plan, tmp_path):
    assert "would overwrite" in plan("--svg", f"{tmp_path}/case").stderr
    assert yaml.safe_load((tmp_path / "case").read_text()) == CASE


def test_it_takes_and_draws_several_stages_a_rank_with_whole_backward_passes(plan, tmp_path):
    case = {"ranks": 2, "microbatches": 4, "weight_ms": None, "link_delay_ms": 30}

    text = words(plan(f"--svg={tmp_path}/plan.svg", **case))

    for expected in "4 stages on 2 ranks", "rank 0 stage 2", "B backward", "takes 6 crossings":
        assert expected in text
    titles = [
        each.text for each in ElementTree.parse(tmp_path / "plan.svg").iterfind(".//{*}title")
    ]
    assert sum(title.startswith("backward of") for title in titles) == 4 * 4
    answer = json.loads(plan("--json", **case).stdout)
    assert answer["makespan_ms"] <= answer["1f1b_ms"]
    assert answer["zero_bubble_ms"] is None


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"ranks": 3}, "4 stages cannot be shared evenly among 3"),
        ({"ranks": 2, "max_activations": 1}, "a rank with 2 stages needs at least 2"),
        ({"stages": 8, "ranks": 4, "link_delay_ms": [0, 0, 60]}, "a list of 4, one for each link"),
    ],
)
def test_stages_that_do_not_fit_their_ranks_are_refused(plan, changes, complaint):
    result = plan(**{"link_delay_ms": 0} | changes)

    assert result.exit_code == 1
    assert complaint in words(result)
