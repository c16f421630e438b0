"""Reads StragglerPolicies from a file, as strictly as the API server would."""

import difflib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from paceline.analysis.errors import AnalysisError
from paceline.api.base import API_VERSION
from paceline.api.policy import StragglerPolicySpec

_KIND = "StragglerPolicy"
_MAX_BYTES = 4 * 2**20
_TOP_FIELDS = ["apiVersion", "kind", "metadata", "spec"]
_DEEPEST = 8


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                line = key.start_mark.line + 1
                raise AnalysisError(f"{key.value}: given twice. Remove the one on line {line}")
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_policies(path: Path) -> dict[str, StragglerPolicySpec]:
    """By name, in the file's order. Objects of other kinds are passed over."""
    try:
        with path.open("rb") as file:
            objects = list(_objects(file.read(_MAX_BYTES + 1)))
        policies = dict(_policy(each, path.stem) for each in objects if _meant_as_policy(each))
        if not policies:
            kinds = sorted({str(each["kind"]) for each in objects if each.get("kind")})
            found = f"only {', '.join(kinds)}" if kinds else "no object"
            raise AnalysisError(f"it holds {found}. Give a manifest with `kind: {_KIND}`")
    except OSError as error:
        raise AnalysisError(f"{path}: {error.strerror}") from None
    except AnalysisError as error:
        raise AnalysisError(f"{path}: {error}") from None
    return policies


def _objects(data: bytes) -> Iterator[dict[str, Any]]:
    if len(data) > _MAX_BYTES:
        raise AnalysisError(f"over {_MAX_BYTES // 2**20} MiB, which is too long for a policy")
    try:
        text = data.decode(json.detect_encoding(data))
        # JSON is YAML, but for the tabs that it allows.
        text = text.expandtabs() if text.lstrip().startswith("{") else text
        documents = list(yaml.load_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise AnalysisError(f"not YAML{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise AnalysisError(f"not YAML: {str(error).splitlines()[0]}") from None
    for document in (each for each in documents if isinstance(each, dict)):
        items = document.get("items") if str(document.get("kind")).endswith("List") else [document]
        yield from (i for i in (items if isinstance(items, list) else ()) if isinstance(i, dict))


def _meant_as_policy(manifest: dict[str, Any]) -> bool:
    kind = manifest.get("kind")
    return not kind or _closest(str(kind), [_KIND], 0.85) is not None


def _policy(manifest: dict[str, Any], default_name: str) -> tuple[str, StragglerPolicySpec]:
    metadata = manifest.get("metadata")
    name = str((metadata.get("name") if isinstance(metadata, dict) else None) or default_name)
    complaints = [
        f"{field}: no such field. {_hint(str(field), _TOP_FIELDS)}"
        for field in manifest
        if field not in _TOP_FIELDS
    ]
    for field, wanted in ("apiVersion", API_VERSION), ("kind", _KIND):
        if (given := manifest.get(field)) != wanted:
            problem = f"must be {wanted}, not {given!r}" if given else f"missing. It is {wanted}"
            complaints.append(f"{field}: {problem}")
    try:
        fields = _without_nulls(manifest).get("spec", {})
        spec = StragglerPolicySpec.model_validate(fields, extra="forbid", by_name=False)
    except ValidationError as error:
        complaints += map(_complaint, error.errors())
    if complaints:
        raise AnalysisError("\n  ".join((f"the policy {name} is invalid:", *complaints)))
    return name, spec


def _without_nulls(value: Any, depth: int = 0) -> Any:
    """The API server takes a field with no value as one that is left out."""
    if not isinstance(value, dict) or depth > _DEEPEST:
        return value
    return {k: _without_nulls(v, depth + 1) for k, v in value.items() if v is not None}


def _complaint(error: ErrorDetails) -> str:
    path, given = error["loc"], error["input"]
    place = "spec" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    if error["type"] in ("extra_forbidden", "invalid_key"):
        siblings = _fields()[".".join(("spec", *(p for p in path[:-1] if isinstance(p, str))))]
        return f"{place}: no such field. {_hint(str(path[-1]), siblings)}"
    if error["type"] == "missing":
        return f"{place}: missing. Add it"
    demand = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    demand = demand.partition(", unable")[0].replace("a valid tuple", "a list")
    if error["type"] == "model_type":
        fields = _fields()[".".join(("spec", *(p for p in path if isinstance(p, str))))]
        demand = f"must be a mapping with {', '.join(fields)}"
    if isinstance(given, dict | list):
        return f"{place}: {demand}"
    choice = error["type"] == "enum" and _closest(str(given), re.findall(r"'(\w+)'", demand))
    return f"{place}: {demand}, not {given!r:.40}" + (f". Write {choice}" if choice else "")


def _hint(field: str, siblings: list[str]) -> str:
    homes = [parent for parent, fields in _fields().items() if field in fields]
    if homes and not _closest(field, siblings, 1.0):
        return f"It belongs under {homes[0]}{', say' * (len(homes) > 1)}."
    if close := _closest(field, siblings):
        return f"Is it {close}?"
    return f"The fields here are {', '.join(siblings)}."


def _closest(word: str, known: list[str], likeness: float = 0.6) -> str | None:
    by_folded = {each.lower(): each for each in known}
    folded = re.sub(r"[-_ ]", "", word.lower())
    close = difflib.get_close_matches(folded, by_folded, n=1, cutoff=likeness)
    return by_folded[close[0]] if close else None


def _fields(model: type[BaseModel] = StragglerPolicySpec, at: str = "spec") -> dict[str, list[str]]:
    """The fields of each mapping in a policy, by its path."""
    found = {at: [info.alias or name for name, info in model.model_fields.items()]}
    for name, info in zip(found[at], model.model_fields.values(), strict=True):
        inner = next(iter(get_args(info.annotation)), info.annotation)
        if isinstance(inner, type) and issubclass(inner, BaseModel):
            found |= _fields(inner, f"{at}.{name}")
    return found
