"""The checks that need no cluster."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import promql_parser

from paceline.analysis.errors import AnalysisError
from paceline.analysis.job_file import job_of
from paceline.analysis.manifests import checked_spec, manifests_in
from paceline.analysis.validation.pod_template import template_mistakes
from paceline.api import Fabric, StragglerPolicy, TrainingJob
from paceline.api.base import GROUP, Manifest, Metadata, Resource
from paceline.api.fabric import FabricSpec
from paceline.api.policy import StragglerPolicySpec
from paceline.api.queries import PLACEHOLDERS, expand, unknown_placeholder
from paceline.api.spelling import nearest
from paceline.fabric.validation import mistakes, rule_mistakes

_OBJECT_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?")
_KINDS = "TrainingJob", "StragglerPolicy", "Fabric"


@dataclass
class Checked:
    """One object, or a file that could not be read."""

    file: Path
    title: str = ""
    resource: Resource | None = None
    mistakes: list[str] = field(default_factory=list)


def check_files(paths: Sequence[Path]) -> list[Checked]:
    """Objects of other kinds are passed over, so that a whole rendered overlay can be given."""
    checked = []
    for path in paths:
        try:
            with manifests_in(path) as objects:
                ours = [_check(path, each) for each in objects if _is_meant_for_us(each)]
            none = f"it holds no {', '.join(_KINDS[:-1])} or {_KINDS[-1]}"
            checked += ours or [Checked(path, mistakes=[none])]
        except AnalysisError as error:
            checked.append(Checked(path, mistakes=[str(error).removeprefix(f"{path}: ")]))
    first: dict[object, Checked] = {}
    for each in checked:
        if each.resource:
            key = each.title, each.resource.metadata.namespace
            if (earlier := first.setdefault(key, each)) is not each:
                each.mistakes.append(f"metadata.name: {earlier.file} has one of this name too")
    return checked


def _is_meant_for_us(manifest: Manifest) -> bool:
    kind, group = manifest.get("kind"), str(manifest.get("apiVersion")).partition("/")[0]
    is_ours = bool(nearest(group, [GROUP])) and "k8s" not in group
    return kind in _KINDS or (is_ours and kind not in ("Remediation", "NodeRecord"))


def _check(path: Path, manifest: Manifest) -> Checked:
    metadata, kind = manifest.get("metadata"), str(manifest.get("kind", ""))
    names = metadata if isinstance(metadata, dict) else {}
    name = str(names.get("name") or names.get("generateName") or "")
    checked = Checked(path, f"{kind} {name}".strip())
    checked.mistakes += _metadata_mistakes(names, name)
    try:
        if kind == "TrainingJob":
            if isinstance(spec := manifest.get("spec"), dict):
                checked.mistakes += template_mistakes(spec.get("template"))
            checked.resource = job = job_of(manifest)
            checked.mistakes += _job_mistakes(job)
        elif kind == "StragglerPolicy":
            policy = checked_spec(manifest, kind, StragglerPolicySpec, "it")
            checked.resource = StragglerPolicy(metadata=Metadata(name=name), spec=policy)
            checked.mistakes += _policy_mistakes(policy)
        elif kind == "Fabric":
            fabric = checked_spec(manifest, kind, FabricSpec, "it")
            checked.resource = Fabric(metadata=Metadata(name=name), spec=fabric)
            checked.mistakes += (*rule_mistakes(fabric), *mistakes(fabric))
        elif "kind" in manifest:
            hint = nearest(kind, _KINDS)
            checked.mistakes.append(f"kind: {kind} is not one of Paceline's.{hint}")
        else:
            checked.mistakes.append(f"kind: missing. It has only {', '.join(map(str, manifest))}")
    except AnalysisError as error:
        heading, *complaints = str(error).split("\n  ")
        checked.mistakes += complaints or [heading]
    return checked


def _metadata_mistakes(metadata: Manifest, name: str) -> Iterator[str]:
    for mistake in template_mistakes({"metadata": metadata}, ""):
        yield mistake.removeprefix(".")
    if not name:
        yield "metadata.name: missing. Add it"
    elif not _OBJECT_NAME.fullmatch(name):
        yield "metadata.name: must have at most 253 lower-case letters, digits, dashes and dots"


def _job_mistakes(job: TrainingJob) -> Iterator[str]:
    spec = job.spec
    for name in "suspend", "deadline", "inspector", "instrument", "max_activations", "pod_group":
        if spec.attach and getattr(spec, name):
            field = type(spec).model_fields[name].alias
            yield f"spec.{field}: an attached job leaves that to its pods' owner. Remove it"


def _policy_mistakes(policy: StragglerPolicySpec) -> Iterator[str]:
    for name, queries in ("guards", policy.guards), ("evidence", policy.evidence):
        counts = Counter(query.name for query in queries)
        yield from (f"spec.{name}: two have the name {n}" for n in counts if counts[n] > 1)
        for index, query in enumerate(queries):
            if mistake := unknown_placeholder(query.query) or _query_mistake(query.query):
                yield f"spec.{name}[{index}].query: {mistake}"


def _query_mistake(query: str) -> str | None:
    try:
        parsed = promql_parser.parse(expand(query, dict.fromkeys(PLACEHOLDERS, "name")))
    except ValueError as error:
        return f"not PromQL: {error}"
    kinds = promql_parser.MatrixSelector, promql_parser.SubqueryExpr, promql_parser.NumberLiteral
    return (
        "it must return an instant vector, as `up == 0` does" if isinstance(parsed, kinds) else None
    )
