"""Reads the description of a pipeline."""

import difflib
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from pydantic_core import ErrorDetails

from paceline.analysis.errors import AnalysisError
from paceline.analysis.yaml_files import LimitedLoader, load_documents
from paceline.pipeline import Gaps, Problem, count_links
from paceline.wire.records import MAX_MICROBATCHES, MAX_STAGES

_MAX_MS = 3_600_000
_IGNORED = {"reference_ms"}  # so that a benchmark's case can be pasted whole

T = TypeVar("T")
_OneOrMany = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
_Times = Annotated[list[Annotated[float, Field(allow_inf_nan=False, ge=0, le=_MAX_MS)]], _OneOrMany]
_Counts = Annotated[list[Annotated[int, Field(ge=1)]], _OneOrMany]


class Case(BaseModel):
    name: str = ""
    stages: int = Field(ge=1, le=MAX_STAGES)
    ranks: int | None = Field(default=None, ge=1)
    placement: Literal["loop", "v"] = "loop"
    microbatches: int = Field(ge=1, le=MAX_MICROBATCHES)
    forward_ms: _Times
    backward_ms: _Times
    weight_ms: _Times = [0.0]
    link_delay_ms: _Times = [0.0]
    max_activations: _Counts = [MAX_STAGES * MAX_MICROBATCHES]
    link_model: Literal["latency", "serial"] = "latency"


class _TextLoader(LimitedLoader):
    """Leaves every scalar as text, or YAML would read 010 as 8 and 1e3 as a word."""

    most_bytes = 64 * 1024

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return super().resolve(kind, value, (False, False))  # type: ignore[no-untyped-call]


def read_case(path: Path) -> tuple[str, Problem]:
    """The case's name, and its problem."""
    with path.open("rb") as file:
        data = file.read(_TextLoader.most_bytes + 1)
    try:
        fields = _parse(data)
        problem = to_problem(fields)
    except AnalysisError as error:
        raise AnalysisError(f"{path}: {error}") from None
    return fields.get("name") or path.stem, problem


def to_problem(fields: dict[str, Any]) -> Problem:
    known = list(Case.model_fields)
    if unknown := sorted(fields.keys() - known - _IGNORED):
        close = difflib.get_close_matches(unknown[0], known, n=1)
        hint = f"Is it {close[0]}?" if close else f"The fields are {', '.join(known)}."
        raise AnalysisError(f"{unknown[0]}: no such field. {hint}")
    try:
        case = Case.model_validate(fields)
    except ValidationError as error:
        raise AnalysisError(_complaint(error.errors()[0], fields)) from None

    def each(field: str, values: list[T], count: int = case.stages, of: str = "stage") -> list[T]:
        if not isinstance(fields.get(field), list):
            return values * count
        if len(values) != count:
            raise AnalysisError(
                f"{field}: give one number, or a list of {count}, one for each {of}; "
                f"this list has {len(values)}"
            )
        return values

    placement = _placement(case)
    ranks = max(placement) + 1
    chunks = case.stages // ranks
    delays = tuple(each("link_delay_ms", case.link_delay_ms, count_links(placement), "link"))
    caps = each("max_activations", case.max_activations, ranks, "rank" if chunks > 1 else "stage")
    if min(caps) < chunks:
        raise AnalysisError(f"max_activations: a rank with {chunks} stages needs at least {chunks}")
    return Problem(
        microbatches=case.microbatches,
        forward_ms=tuple(each("forward_ms", case.forward_ms)),
        backward_ms=tuple(each("backward_ms", case.backward_ms)),
        weight_ms=tuple(each("weight_ms", case.weight_ms)),
        link_delay_ms=delays,
        link_gap_ms=tuple(map(Gaps, delays, delays)) if case.link_model == "serial" else (),
        max_activations=tuple(min(cap, chunks * case.microbatches) for cap in caps),
        stage_ranks=placement,
    )


def _placement(case: Case) -> tuple[int, ...]:
    ranks = case.ranks or case.stages
    if case.stages % ranks:
        raise AnalysisError(f"ranks: {case.stages} stages cannot be shared evenly among {ranks}")
    turns = (divmod(stage, ranks) for stage in range(case.stages))
    return tuple(ranks - 1 - r if case.placement == "v" and turn % 2 else r for turn, r in turns)


def _parse(data: bytes) -> dict[str, Any]:
    documents = list(filter(None, load_documents(data, _TextLoader, "one case")))
    if len(documents) > 1:
        raise AnalysisError(f"it holds {len(documents)} documents. Give one case")
    fields = next(iter(documents), None)
    if not isinstance(fields, dict):
        found = "a list" if isinstance(fields, list) else "no fields"
        raise AnalysisError(f"it holds {found}. Give one case, with stages, microbatches and times")
    return fields


def _complaint(error: ErrorDetails, fields: dict[str, Any]) -> str:
    field, *index = error["loc"]
    if error["type"] == "missing":
        return f"{field}: missing"
    place = f"{field}{index}" if index and isinstance(fields[str(field)], list) else field
    given = f", not {error['input'][:40]!r}" if isinstance(error["input"], str) else ""
    demand = error["msg"].replace("Input should", "must").partition(", unable")[0]
    return f"{place}: {demand}{given}"
