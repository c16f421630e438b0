"""Reads TrainingJobs from a file, with the checks that the API server makes at apply."""

import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from paceline.analysis.errors import AnalysisError
from paceline.analysis.manifests import checked_spec, manifests_in, of_kind, refuse
from paceline.api.base import Manifest, Metadata, without_nulls
from paceline.api.job import (
    MAX_NAME_LENGTH,
    NAME_ADVICE,
    NAME_PATTERN,
    TrainingJob,
    TrainingJobSpec,
)

_KIND = "TrainingJob"
_FOR_THE_SERVERS_SUFFIX = "xxxxx"


def read_jobs(path: Path) -> list[TrainingJob]:
    """As they are before their first attempt. Objects of other kinds are passed over."""
    with manifests_in(path) as objects:
        try:
            meant = of_kind(objects, _KIND)
        except AnalysisError as error:
            advice = ", which takes another job's pod template as its spec.template"
            raise AnalysisError(f"{error}{advice * bool(objects)}") from None
        return list(map(job_of, meant))


def job_of(manifest: Manifest) -> TrainingJob:
    metadata = _metadata(manifest)
    title = f"the job {metadata.name}".rstrip()
    spec = checked_spec(manifest, _KIND, TrainingJobSpec, title)
    refuse(title, list(_complaints(metadata, spec)))
    return TrainingJob(metadata=metadata, spec=spec)


def _metadata(manifest: Manifest) -> Metadata:
    try:
        fields = dict(without_nulls(manifest).get("metadata", {}))
        prefix = fields.get("generateName")
        fields.setdefault("name", f"{prefix}{_FOR_THE_SERVERS_SUFFIX}" if prefix else "")
        return Metadata.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, ("metadata", *first["loc"])))
        raise AnalysisError(f"{place}: {first['msg'].replace('Input should', 'must')}") from None
    except (TypeError, ValueError):
        raise AnalysisError("metadata: must be a mapping with the job's name") from None


def _complaints(metadata: Metadata, spec: TrainingJobSpec) -> Iterator[str]:
    if len(metadata.name) > MAX_NAME_LENGTH or not re.fullmatch(NAME_PATTERN, metadata.name):
        yield NAME_ADVICE
    if (spec.template is None) == (spec.attach is None):
        yield "spec: needs one of template and attach"
    if spec.template is None:
        return
    if spec.nodes is None:
        yield "spec.nodes: missing. Add it"
    match spec.template:
        case {"spec": {"containers": [_, *_] as containers}} if all(
            isinstance(each, dict) and isinstance(each.get("name"), str) for each in containers
        ):
            if spec.trainer_container not in (None, *(each["name"] for each in containers)):
                yield "spec.trainerContainer: must be the name of a container in spec.template"
        case _:
            yield "spec.template.spec.containers: must be a list of containers, each with a name"
