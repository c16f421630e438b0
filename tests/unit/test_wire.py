import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from builders import stage_record, step_record
from paceline.telemetry.codec import decode_record
from paceline.wire.directive import MAX_DIRECTIVE_BYTES, Directive, DirectiveError, ProbeRequest
from paceline.wire.records import MAX_MICROBATCHES, MAX_RECORD_BYTES, DirectiveState, LinkEnd

DIRECTIVE = Directive(job_uid="uid", attempt=1, generation=2, pipeline_order=("FBW", "FBW"))
RECORD = step_record(stage=stage_record())

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)


def edited(message, **changes):
    return json.dumps(json.loads(message.encode()) | changes)


def test_messages_survive_the_wire_and_keys_from_a_later_release():
    assert Directive.decode(edited(DIRECTIVE, later=None)) == DIRECTIVE
    assert decode_record(edited(RECORD, later=1)) == RECORD


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        pytest.param("{", "not JSON", id="cut short"),
        pytest.param(b"\xff\xfe\xfd", "not JSON", id="not text"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
        pytest.param(" " * (MAX_DIRECTIVE_BYTES + 1), "longer than", id="long"),
        pytest.param("[]", "not a JSON object", id="list"),
        pytest.param(edited(DIRECTIVE, version=2), "version 2", id="later version"),
        pytest.param(edited(DIRECTIVE, generation=True), "generation must be", id="boolean"),
        pytest.param(edited(DIRECTIVE, generation=2**64), "out of range", id="huge"),
        pytest.param(edited(DIRECTIVE, pipeline_order=[1]), "one string a stage", id="order"),
        pytest.param(edited(DIRECTIVE, remediations=[["later", "a"]]), "must hold", id="unknown"),
        pytest.param(edited(DIRECTIVE, remediations=[["multipath", "é"]]), "ASCII", id="name"),
    ],
)
def test_a_malformed_directive_is_refused_with_the_reason(text, complaint):
    with pytest.raises(DirectiveError, match=complaint):
        Directive.decode(text)


@given(st.sampled_from(sorted(json.loads(DIRECTIVE.encode()))), json_values)
def test_a_directive_decodes_whole_or_raises_its_own_error(field, value):
    try:
        directive = Directive.decode(edited(DIRECTIVE, **{field: value}))
    except DirectiveError:
        return
    assert Directive.decode(directive.encode()) == directive


@pytest.mark.parametrize(
    "changes", [{"step_ms": 0}, {"rank": 2}, {"step": -1}, {"version": 2}], ids=str
)
def test_an_impossible_record_is_refused(changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        decode_record(edited(RECORD, **changes))


def test_a_record_with_a_time_that_is_no_number_is_refused():
    with pytest.raises(ValueError, match="malformed"):  # JSON has no NaN
        decode_record(edited(RECORD, step_ms=float("nan")))


def test_the_largest_record_fits_in_a_line():
    order, samples = "FBW" * MAX_MICROBATCHES, (123456.789,) * 16
    end = LinkEnd(sent_ms=samples, arrived_ms=samples, posted_ms=samples)
    stage = stage_record(
        microbatches=MAX_MICROBATCHES,
        order=order,
        own_order=order,
        upstream=end,
        downstream=end,
    )

    assert len(step_record(stage=stage).encode()) < MAX_RECORD_BYTES


def test_an_instruction_keeps_its_first_step_while_others_come_and_go():
    address = {"job_uid": "uid", "attempt": 1}
    rebalance = Directive(**address, generation=1, slow_ranks=((2, 1.5),), remediation="job-1")
    both = replace(
        rebalance,
        generation=2,
        multipath=True,
        probe=ProbeRequest(time=5, links=True),
        remediation="job-2",
        remediations=(("slow_ranks", "job-1"), ("multipath", "job-2")),
    )
    replaced = replace(rebalance, generation=3, remediation="job-3")

    first = rebalance.in_force_from(10, DirectiveState())
    second = Directive.decode(both.encode()).in_force_from(20, first)
    third = replaced.in_force_from(30, second)

    assert first.instructions == (("slow_ranks", "job-1", 10),)
    assert second.instructions == (("multipath", "job-2", 20), ("slow_ranks", "job-1", 10))
    assert third.instructions == (("slow_ranks", "job-3", 30),)
    assert Directive(**address, generation=4).in_force_from(40, third).instructions == ()
    assert decode_record(replace(RECORD, directive=second).encode()).directive == second
