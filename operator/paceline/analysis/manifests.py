"""Reads Kubernetes manifests from a file as kubectl would, and as strictly as the API server."""

import contextlib
import difflib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from paceline.analysis.errors import AnalysisError
from paceline.analysis.yaml_files import LimitedLoader, load_documents
from paceline.api.base import API_VERSION, Manifest, without_nulls

Spec = TypeVar("Spec", bound=BaseModel)

_TOP_FIELDS = ["apiVersion", "kind", "metadata", "spec"]
_Fields = dict[str, list[str]]


class _Loader(LimitedLoader):
    most_bytes = 4 * 2**20

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """To kubectl, `2026-01-31`, `12:30` and `=` are text."""
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        textual = tag.endswith((":timestamp", ":value")) or (value and ":" in value)
        return self.DEFAULT_SCALAR_TAG if textual else tag


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # kubectl would read `y`, `1e-4` and `0o7` as no text, though PyYAML does.
        quoted = re.fullmatch(r"[yYnN]|[-+.]?[0-9][-+._0-9a-fA-FxXoO]*", text)
        style = "|" if "\n" in text else "'" if quoted else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def as_yaml(*documents: object) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


@contextlib.contextmanager
def manifests_in(path: Path) -> Iterator[list[Manifest]]:
    """`-` is standard input. An AnalysisError in the block gets the file's name too."""
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as f:
            data = f.read(_Loader.most_bytes + 1)
        yield list(_objects(data))
    except OSError as error:
        raise AnalysisError(f"{path}: {error.strerror}") from None
    except AnalysisError as error:
        raise AnalysisError(f"{path}: {error}") from None


def of_kind(objects: list[Manifest], kind: str) -> list[Manifest]:
    """Those that are meant as one, even if it is misspelt. There must be some."""
    if meant := [o for o in objects if not o.get("kind") or _closest(str(o["kind"]), [kind], 0.85)]:
        return meant
    kinds = sorted({str(each["kind"]) for each in objects})
    found = f"only {', '.join(kinds)}" if kinds else "no object"
    raise AnalysisError(f"it holds {found}. Give a manifest with `kind: {kind}`")


def checked_spec(manifest: Manifest, kind: str, model: type[Spec], title: str) -> Spec:
    complaints = [
        f"{field}: no such field. {_hint(str(field), _TOP_FIELDS, _fields(model))}"
        for field in manifest
        if field not in (*_TOP_FIELDS, "status")
    ]
    for field, wanted in ("apiVersion", API_VERSION), ("kind", kind):
        if (given := manifest.get(field)) != wanted:
            problem = f"must be {wanted}, not {given!r}" if given else f"missing. It is {wanted}"
            complaints.append(f"{field}: {problem}")
    try:
        fields = without_nulls(manifest).get("spec", {})
        spec = model.model_validate(fields, extra="forbid", by_name=False)
        complaints += _booleans(fields, spec.model_dump(by_alias=True), "spec")
    except ValidationError as error:
        complaints += (_complaint(each, _fields(model)) for each in error.errors())
    refuse(title, complaints)
    return spec


def refuse(title: str, complaints: list[str]) -> None:
    if complaints:
        raise AnalysisError("\n  ".join((f"{title} is invalid:", *complaints)))


def _objects(data: bytes) -> Iterator[Manifest]:
    documents = load_documents(data, _Loader, "a manifest")
    for document in (each for each in documents if isinstance(each, dict)):
        items = document.get("items") if str(document.get("kind")).endswith("List") else [document]
        yield from (i for i in (items if isinstance(items, list) else ()) if isinstance(i, dict))


def _booleans(given: object, taken: object, at: str) -> Iterator[str]:
    """pydantic takes YAML's `yes` and `on` for 1, and the API server does not."""
    if isinstance(given, bool) and type(taken) in (int, float):
        yield f"{at}: must be a number, and YAML reads what is there as {str(given).lower()}"
    elif isinstance(given, dict) and isinstance(taken, dict):
        for key, value in given.items():
            yield from _booleans(value, taken.get(key), f"{at}.{key}")
    elif isinstance(given, list) and isinstance(taken, list | tuple):
        for index, pair in enumerate(zip(given, taken, strict=False)):
            yield from _booleans(*pair, f"{at}[{index}]")


def _complaint(error: ErrorDetails, known: _Fields) -> str:
    path, given = error["loc"], error["input"]
    place = "spec" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    if error["type"] in ("extra_forbidden", "invalid_key"):
        siblings = known[".".join(("spec", *(p for p in path[:-1] if isinstance(p, str))))]
        return f"{place}: no such field. {_hint(str(path[-1]), siblings, known)}"
    if error["type"] == "missing":
        return f"{place}: missing. Add it"
    demand = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    demand = demand.partition(", unable")[0].replace("a valid tuple", "a list")
    if error["type"] == "model_type":
        fields = known[".".join(("spec", *(p for p in path if isinstance(p, str))))]
        demand = f"must be a mapping with {', '.join(fields)}"
    if isinstance(given, dict | list):
        return f"{place}: {demand}"
    choice = error["type"] == "enum" and _closest(str(given), re.findall(r"'(\w+)'", demand))
    return f"{place}: {demand}, not {given!r:.40}" + (f". Write {choice}" if choice else "")


def _hint(field: str, siblings: list[str], known: _Fields) -> str:
    homes = [parent for parent, fields in known.items() if field in fields]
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


def _fields(model: type[BaseModel], at: str = "spec") -> _Fields:
    """The fields of each mapping in a spec, by its path."""
    found = {at: [info.alias or name for name, info in model.model_fields.items()]}
    for name, info in zip(found[at], model.model_fields.values(), strict=True):
        inner = next(iter(get_args(info.annotation)), info.annotation)
        if isinstance(inner, type) and issubclass(inner, BaseModel):
            found |= _fields(inner, f"{at}.{name}")
    return found
