"""`paceline render`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.cli.failure import fail, warn
from paceline.cli.instrumenting import InstrumentByDefault, LibraryImage, instrumentation

if TYPE_CHECKING:
    from paceline.api.base import Manifest
    from paceline.api.job import TrainingJob
    from paceline.workload.instrumentation import Instrumentation

_NO_UID = "unassigned"


def render(
    file: Annotated[Path, typer.Argument(help="With TrainingJobs; - is standard input.")],
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="For jobs that name none.")
    ] = None,
    instrument: InstrumentByDefault = False,
    library_image: LibraryImage = None,
) -> None:
    """Print the objects that the operator would create for a job's first attempt."""
    from paceline.analysis.errors import AnalysisError
    from paceline.analysis.job_file import read_jobs
    from paceline.analysis.manifests import as_yaml

    library = instrumentation(library_image, instrument)
    try:
        objects = [each for job in read_jobs(file) for each in _objects(job, namespace, library)]
    except AnalysisError as error:
        fail(str(error))
    typer.echo(as_yaml(*objects), nl=False)


def _objects(
    job: "TrainingJob", namespace: str | None, library: "Instrumentation"
) -> "Iterator[Manifest]":
    from paceline.analysis.validation.pod_template import template_mistakes
    from paceline.workload import render as objects

    given, name = job.metadata, job.metadata.name
    if job.spec.attach:
        return warn(f"{name} is attached to pods that something else runs, and makes no objects.")
    place = {"namespace": given.namespace or namespace or "", "uid": given.uid or _NO_UID}
    job = job.replace(metadata=given.replace(**place))
    try:
        batch_job = objects.indexed_job(job, library)
    except objects.TemplateError as error:
        fail(f"the spec.template of {name} does not make a valid pod: {error}")
    for warning in (
        *template_mistakes(job.spec.template),
        objects.overrides(job),
        objects.has_own_profiler(job) and objects.OWN_PROFILER,
        job.spec.suspend and "It is suspended, so these are made only once it is resumed.",
    ):
        if warning:
            warn(f"{name}: {warning}")

    for each in filter(None, (objects.service(job), objects.pod_group(job, batch_job), batch_job)):
        if not given.uid:  # an owner that does not exist would have them deleted at once
            del each["metadata"]["ownerReferences"]
        if not job.metadata.namespace:
            del each["metadata"]["namespace"]
        yield each
