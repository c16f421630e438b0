"""Operator to process: the complete desired state of one attempt of one job."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self, TypeVar

from paceline.wire.records import MAX_COUNT, MAX_TEXT_LENGTH

VERSION = 1
MAX_DIRECTIVE_BYTES = 128 * 1024

T = TypeVar("T")


class DirectiveError(ValueError):
    """A directive that must not be followed. The message says why."""


@dataclass(frozen=True, kw_only=True)
class Directive:
    job_uid: str
    attempt: int
    generation: int
    """Rises with every change. Only the latest directive is sure to arrive, so it may skip."""
    pipeline_order: tuple[str, ...] | None = None
    """Each stage's operations. None returns the job to its own plan."""
    delegated_links: tuple[int, ...] = ()
    """The global ranks whose links to the next stage go through host memory and CPU threads."""
    remediation: str = ""
    """Who asks. A refusal repeats it."""

    def encode(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str | bytes) -> Self:
        if len(text) > MAX_DIRECTIVE_BYTES:
            raise DirectiveError(f"malformed: longer than {MAX_DIRECTIVE_BYTES} bytes")
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise DirectiveError(f"malformed: not JSON ({error})") from None
        if not isinstance(fields, dict):
            raise DirectiveError("malformed: not a JSON object")
        if (version := _field(fields, "version", int)) != VERSION:
            raise DirectiveError(f"malformed: version {version}, and only {VERSION} is known")

        order = None
        if fields.get("pipeline_order") is not None:
            order = tuple(_field(fields, "pipeline_order", list))
            if not all(isinstance(stage, str) for stage in order):
                raise DirectiveError("malformed: pipeline_order must hold one string a stage")
        links = tuple(
            _field(fields, "delegated_links", list) if "delegated_links" in fields else ()
        )
        if not all(type(rank) is int and 0 <= rank < MAX_COUNT for rank in links):
            raise DirectiveError("malformed: delegated_links must hold ranks")
        return cls(
            job_uid=_field(fields, "job_uid", str),
            attempt=_field(fields, "attempt", int),
            generation=_field(fields, "generation", int),
            pipeline_order=order,
            delegated_links=links,
            remediation=_field(fields, "remediation", str) if "remediation" in fields else "",
        )


def _field(fields: dict[str, Any], name: str, kind: type[T]) -> T:
    value = fields.get(name)
    if type(value) is not kind:
        raise DirectiveError(f"malformed: {name} must be of type {kind.__name__}")
    # Records repeat these values, so they must fit in one.
    if isinstance(value, int) and not 0 <= value < MAX_COUNT:
        raise DirectiveError(f"malformed: {name} is out of range")
    if isinstance(value, str) and (len(value) > MAX_TEXT_LENGTH or not value.isascii()):
        raise DirectiveError(f"malformed: {name} must be ASCII, of at most {MAX_TEXT_LENGTH} bytes")
    return value
