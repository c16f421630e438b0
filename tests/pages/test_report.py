"""The page that `paceline report` writes for a ticket."""

import base64
import gzip
from datetime import timedelta

import pytest

from builders import NOW, training_job
from paceline.analysis.incident.page import draw_page
from paceline.api.base import Metadata
from paceline.client.ticket import ticket_of
from paceline.client.view import JobView
from paceline.engine.in_memory import InMemoryJob
from paceline.telemetry.sources.base import Host
from paceline.wire.records import Heartbeat, Wait
from paceline.wire.reports import PodReport
from simulation import PipelineJob

SECRET, HOSTILE = "hf_not-for-tickets", "<script>alert(1)</script>"


def with_secret(job):
    pod = {"containers": [{"name": "t", "image": "t", "env": [{"name": "T", "value": SECRET}]}]}
    applied = {"kubectl.kubernetes.io/last-applied-configuration": SECRET}
    metadata = Metadata(name="llama", namespace="team", uid="job-uid", annotations=applied)
    job.job = job.job.replace(metadata=metadata, spec=job.job.spec.replace(template={"spec": pod}))
    return job


def pipeline():
    job = with_secret(PipelineJob()).run(30)
    job.delay(2, 60)
    job.run(30).slow_down([0], 1.6)
    return job.run(20), job.recording(), 0


def large_job():
    job, now, slow = (
        with_secret(InMemoryJob(training_job({"phase": "Running"}, nodes=64))),
        NOW,
        299,
    )
    job.job = job.job.replace(spec=job.job.spec.replace(processes_per_node=8))
    for step in range(28):
        step_ms = 2000 + 1200 * (step >= 16)
        now += timedelta(milliseconds=step_ms)
        for node in range(64):
            facts = {"run": "0", "world_size": 512, "steps_done": step + 1, "step_ms": step_ms}
            waits = {
                r: 50 + r % 7 + (step_ms - 2000) * (r != slow)
                for r in range(8 * node, 8 * node + 8)
            }
            pulses = tuple(
                Heartbeat(
                    rank=r, pid=r, waits=(Wait("world", "all_reduce", r, 512, ms, ms),), **facts
                )
                for r, ms in waits.items()
            )
            host = Host(f"pod-{node}", f"gpu-{node:03}" if node else HOSTILE)
            job.engine.ingest(PodReport(pod_uid="", pulses=pulses), (), host, now)
        job.reconcile(now)
    job.now = now
    return job, b"".join(chunk.encode() for chunk in job.engine.recorder.drain()), slow


def ticket(job, recording, durable=False):
    view = JobView(job.job, None, job.now, tuple(job.remediations), job.policy)
    return ticket_of(view, gzip.compress(recording), durable)


@pytest.mark.parametrize("incident", [pipeline, large_job])
def test_the_page_stands_alone_marks_the_culprit_and_holds_no_secret(incident, page, tmp_path):
    (job, recording, rank), file, requests = incident(), tmp_path / "report.html", []
    file.write_text(draw_page(ticket(job, recording)))
    assert SECRET not in file.read_text()
    assert SECRET.encode() not in recording
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file.as_uri())

    assert (requests, page.locator("script").count()) == ([file.as_uri()], 0)
    assert page.evaluate("document.body.scrollWidth <= innerWidth")
    assert f"rank {rank}" in page.locator("text.at-fault").first.text_content()
    node = job.job.status.findings[0].nodes[0]
    assert f"paceline evacuate llama -n team --node {node}" in page.text_content("#story")
    attached = page.locator("a[download]").first.get_attribute("href").partition(",")[2]
    assert gzip.decompress(base64.b64decode(attached)) == recording


def test_missing_history_is_said():
    job = PipelineJob().run(60)
    job.job = job.job.replace(status=job.status.replace(start_time=NOW))
    job.restart_operator()
    whole = job.recording()
    since_the_restart = job.run(10).recording().removeprefix(whole)

    assert ticket(job, job.recording()).notices == []
    (notice,) = ticket(job, since_the_restart).notices
    assert "The operator has restarted since" in notice
    assert "recordings.volume" in notice
    assert "holds no recording" in ticket(job, b"").notices[0]
