"""Gathers what `paceline report` shows, and says when a recording lacks some of a job's history."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from paceline.analysis.incident.history import History, read_history
from paceline.analysis.incident.page import Ticket
from paceline.api import Remediation, TrainingJob
from paceline.api.base import API_VERSION, Manifest, Metadata
from paceline.client.story import clock, story
from paceline.client.view import JobView

_SLACK = timedelta(seconds=30)
_ADVICE = "To keep recordings through a restart, set the chart's recordings.volume."


def ticket_of(view: JobView, recording: bytes, durable: bool) -> Ticket:
    job, history = view.job, read_history(recording)
    policy = {"kind": "StragglerPolicy", "metadata": {"name": job.policy}}
    objects = [_public(job.replace(spec=job.spec.replace(template=None)))]
    objects += map(_public, view.remediations)
    if view.policy:
        objects.append({"apiVersion": API_VERSION, **policy, "spec": view.policy.to_manifest()})
    return Ticket(
        title=f"{job.metadata.namespace}/{job.metadata.name}",
        story=list(story(view)),
        notices=list(missing_history(job, history, durable, view.now)),
        healthy_ms=view.healthy_ms,
        objects=objects,
        recording=recording,
        history=history,
        now=view.now,
    )


def missing_history(
    job: TrainingJob, history: History, durable: bool, now: datetime
) -> Iterator[str]:
    started = job.status.start_time
    if not history.first:
        yield f"The operator holds no recording of this job. {_ADVICE * (not durable)}".strip()
    elif started and history.first - started > _SLACK:
        why = "Older parts have made room, or were never recorded."
        if not durable:
            why = f"The operator has restarted since, or older parts have made room. {_ADVICE}"
        times = clock(history.first, now), clock(started, now)
        yield f"The recording begins at {times[0]} UTC, and the job at {times[1]}. {why}"
    for began, until in history.gaps[-3:]:
        yield f"Nothing was recorded from {clock(began, now)} to {clock(until, now)} UTC."


def _public(resource: TrainingJob | Remediation) -> Manifest:
    """kubectl repeats the whole manifest in an annotation."""
    metadata = Metadata(name=resource.metadata.name, namespace=resource.metadata.namespace)
    manifest = resource.to_manifest() | {"metadata": metadata.model_dump(exclude_defaults=True)}
    return {"apiVersion": API_VERSION, "kind": type(resource).__name__, **manifest}
