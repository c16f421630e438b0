"""What all resources share: naming, metadata, conditions and schema extensions."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, WithJsonSchema
from pydantic.alias_generators import to_camel

GROUP = "paceline.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

JOB_NAME_LABEL = f"{GROUP}/job-name"
JOB_UID_LABEL = f"{GROUP}/job-uid"
ATTEMPT_LABEL = f"{GROUP}/attempt"

Manifest = dict[str, Any]
Address = Annotated[str, WithJsonSchema({"type": "string", "format": "ipv4", "maxLength": 15})]


class Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        frozen=True,
        defer_build=True,  # each command pays only for the models that it uses
        use_attribute_docstrings=True,
    )

    def to_manifest(self) -> Manifest:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


def switched_on(value: str | None) -> bool:
    """Of a brake that is set by hand. A typo leaves it on."""
    return value is not None and value.strip().lower() not in ("", "false", "no", "off", "0")


def without_nulls(value: Any) -> Any:
    """A copy. Kubernetes takes a field with no value as one that is left out."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def rule(expression: str, message: str, field: str | None = None) -> dict[str, JsonValue]:
    """A CEL rule, which the API server checks at `kubectl apply`."""
    return {"rule": expression, "message": message, **({"fieldPath": field} if field else {})}


def validated_by(*rules: dict[str, JsonValue]) -> dict[str, JsonValue]:
    return {"x-kubernetes-validations": list(rules)}


def immutable(field: str, advice: str) -> dict[str, JsonValue]:
    """A rule, for the enclosing object, that the field is never set, cleared or changed later."""
    new, old = f"self.{field}", f"oldSelf.{field}"
    # The API server puts no bound on the cost of comparing optional values, and refuses that.
    same = f"has({new}) ? has({old}) && {new} == {old} : !has({old})"
    return rule(same, f"cannot change: {advice}", f".{field}")


@dataclass(frozen=True)
class Column:
    """A column of `kubectl get`."""

    name: str
    path: str
    type: str = "string"
    wide: bool = False


class Metadata(Model):
    name: str
    namespace: str = ""
    uid: str = ""
    generation: int = 0
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)
    finalizers: tuple[str, ...] = ()
    deletion_timestamp: datetime | None = None


class Resource(Model):
    plural: ClassVar[str]
    short_name: ClassVar[str]
    namespaced: ClassVar[bool] = True
    columns: ClassVar[tuple[Column, ...]]

    metadata: Metadata


class Condition(Model):
    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str
    last_transition_time: datetime


def with_condition(
    conditions: tuple[Condition, ...],
    kind: str,
    holds: bool | None,
    *,
    reason: str,
    message: str,
    now: datetime,
) -> tuple[Condition, ...]:
    """Set one condition in place. Its time moves only when its status does."""
    by_type = {condition.type: condition for condition in conditions}
    status: Literal["True", "False", "Unknown"] = (
        "Unknown" if holds is None else "True" if holds else "False"
    )
    old = by_type.get(kind)
    since = old.last_transition_time if old and old.status == status else now
    by_type[kind] = Condition(
        type=kind, status=status, reason=reason, message=message, last_transition_time=since
    )
    return tuple(by_type.values())


@dataclass(frozen=True)
class Event:
    """Something to tell the user. The operator posts it as a Kubernetes Event."""

    reason: str
    message: str
    warning: bool = False


Notice = Event  # its name in the first release
