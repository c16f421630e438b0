"""Gives what real ranks have written to the engine, as their nodes' agents would."""

from collections import defaultdict
from dataclasses import replace
from datetime import timedelta

from builders import NOW, training_job
from paceline.engine.in_memory import InMemoryJob
from paceline.local.job import host_of
from paceline.policy.inputs import ClusterState
from paceline.wire.reports import PodReport


def _running_job(ranks):
    job = InMemoryJob(training_job(status={"phase": "Running"}, nodes=ranks))
    job.cluster_state = ClusterState(spare_nodes=1)
    return job


def after_each_step(gang, ranks):
    """The job after each pass of the engine, which is given the steps as they ended."""
    records = {(record.rank, record.step): record for own in gang.records() for record in own}
    beats = [beat for rank in range(ranks) for beat in gang.heartbeats(rank) if beat.ended_us]
    job, now, heard = _running_job(ranks), NOW, defaultdict(int)
    for beat in sorted(beats, key=lambda beat: beat.ended_us):
        record = records.get((beat.rank, beat.steps_done - 1))
        report = PodReport(pod_uid="", records=(record,) if record else (), pulses=(beat,))
        job.engine.ingest(report, (), host_of(beat.rank), now)
        heard[beat.run] += 1
        if heard[beat.run] % beat.world_size == 0:
            job.reconcile(now)
            now += timedelta(seconds=1)
            yield job


def judged(gang, ranks):
    *_, job = after_each_step(gang, ranks)
    return job


def findings_of(job):
    """Each finding that the job has had, as its kind followed by its ranks."""
    status = job.job.status
    return [(each.kind, *each.ranks) for each in (*status.past_findings, *status.findings)]


def stalled_heartbeats(gang, ranks):
    """Each rank's last heartbeat, if all say that they stand still. Otherwise None."""
    latest = [beat for rank in range(ranks) for beat in gang.heartbeats(rank)[-1:]]
    return latest if len(latest) == ranks and all(beat.progress for beat in latest) else None


def after_a_long_stall(heartbeats):
    """The job as the operator would have it, had these heartbeats gone on for ten minutes."""
    job = _running_job(len(heartbeats))
    for beat in heartbeats:
        report = PodReport(pod_uid="", pulses=(replace(beat, stalled_s=601),))
        job.engine.ingest(report, (), host_of(beat.rank), NOW)
    for second in 1, 2:
        job.reconcile(NOW + timedelta(seconds=second))
    return job
