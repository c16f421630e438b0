"""How a TrainingJob finds pods that something else runs."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, WithJsonSchema

from paceline.api.base import Model, rule, validated_by

# No comma, bracket or operator fits, so a key or a value cannot add to the selector.
_KEY, _VALUE = "^[-./_a-zA-Z0-9]+$", "^[-._a-zA-Z0-9]*$"
_MAX_TERMS = 32

_Value = Annotated[str, Field(pattern=_VALUE, max_length=63)]
_Labels = Annotated[
    dict[Annotated[str, Field(pattern=_KEY)], _Value],
    WithJsonSchema(
        {
            "type": "object",
            "maxProperties": _MAX_TERMS,
            "additionalProperties": {"type": "string", "pattern": _VALUE, "maxLength": 63},
            **validated_by(rule(f"self.all(k, k.matches('{_KEY}'))", "keys must be label names")),
        }
    ),
]


class Requirement(Model):
    key: str = Field(pattern=_KEY, max_length=317)
    """A label's name."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """How it is tested."""
    values: tuple[_Value, ...] = Field(default=(), max_length=_MAX_TERMS)
    """For `In` and `NotIn`."""

    def __str__(self) -> str:
        if self.operator in ("In", "NotIn"):
            return f"{self.key} {self.operator.lower()} ({','.join(self.values)})"
        return self.key if self.operator == "Exists" else f"!{self.key}"


class Selector(Model):
    model_config = ConfigDict(
        json_schema_extra=validated_by(
            rule(
                "(has(self.matchLabels) && size(self.matchLabels) > 0) || "
                "size(self.matchExpressions) > 0",
                "must not be empty, which would take every pod in the namespace",
            )
        )
    )

    match_labels: _Labels = Field(default_factory=dict)
    """Labels that a pod must have."""
    match_expressions: tuple[Requirement, ...] = Field(default=(), max_length=_MAX_TERMS)
    """Tests that it must pass."""

    def __str__(self) -> str:
        """As the API server and `kubectl --selector` take it."""
        equal = (f"{key}={value}" for key, value in self.match_labels.items())
        return ",".join((*equal, *map(str, self.match_expressions)))


class Attach(Model):
    selector: Selector
    """The job's training pods, and no others, in this namespace."""


class Attachment(Model):
    pods: int
    """How many the attempt began with."""
    finished: int = 0
    """The other matching pods, which had succeeded by then."""
    fingerprint: str
    """Of their UIDs and restart counts. A change is a new attempt."""
