"""Cuts a node's telemetry down: to the steps that tell something, and to a report's byte budget."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from paceline.telemetry.codec import encode_report
from paceline.telemetry.sums import REPORTED, Steps, Sums
from paceline.wire.directive import TIMED_STEPS
from paceline.wire.paths import PathReport
from paceline.wire.records import DirectiveState, Heartbeat, StepRecord
from paceline.wire.reports import MAX_REPORT_BYTES, NicAnomaly, PodReport, ProcessReport, Report
from paceline.wire.sampling import LARGE_JOB_RANKS, LARGE_JOB_STRIDE, StepSampler

STEPS_PER_REPORT = 16
_HALVINGS, _REMEMBERED_STEPS = 40, 256


@dataclass
class PodTelemetry:
    records: list[StepRecord] = field(default_factory=list)
    heartbeats: list[Heartbeat] = field(default_factory=list)
    sums: list[ProcessReport] = field(default_factory=list)
    gil_holders: tuple[int, ...] = ()
    gone_ranks: tuple[int, ...] = ()


class Thinner:
    """While a large job keeps its pace, the operator needs only every few steps of each rank."""

    def __init__(self) -> None:
        self._sampler, self._run = StepSampler(LARGE_JOB_STRIDE), ""
        self._wanted: dict[int, bool] = {}
        """For the latest steps of which a heartbeat has come, oldest first."""
        self._last_step = -1
        self._directive = DirectiveState()

    def thin(self, telemetry: PodTelemetry, least_stride: int = 1) -> PodTelemetry:
        self._sampler.least_stride = least_stride
        for record in telemetry.records:
            self._note_directive(record)
        for heartbeat in telemetry.heartbeats:
            self._note(heartbeat)
        unwanted = {step for step, is_wanted in self._wanted.items() if not is_wanted}
        if not unwanted:
            return telemetry
        heartbeats = [
            h for h in telemetry.heartbeats if h.step_ms is None or h.steps_done - 1 not in unwanted
        ]
        if telemetry.heartbeats and not heartbeats:  # a sign of life
            heartbeats = [replace(telemetry.heartbeats[-1], step_ms=None, waits=None)]
        sums = (
            _kept(part, lambda step: step not in unwanted) if part.cadence == REPORTED else part
            for part in telemetry.sums
        )
        return replace(
            telemetry,
            records=[record for record in telemetry.records if self._wants(record.step)],
            heartbeats=heartbeats,
            sums=[part for part in sums if part.steps or part.lost or part.cadence != REPORTED],
        )

    def _wants(self, step: int) -> bool:
        """A record may come before its step's heartbeat."""
        return self._wanted.get(step, self._sampler.wants(step))

    def _note_directive(self, record: StepRecord) -> None:
        """A remedy is judged by every step, and a probe or a refusal by the steps that follow."""
        state = record.directive
        is_new, self._directive = state != self._directive, state
        # Older ranks list no instructions, but name a Remediation while any is in force.
        if is_new or state.instructions or state.remediation:
            self._sampler.stay_alert()

    def _note(self, heartbeat: Heartbeat) -> None:
        step = heartbeat.steps_done - 1
        if heartbeat.run != self._run:
            self._sampler = StepSampler(LARGE_JOB_STRIDE)
            self._run, self._last_step = heartbeat.run, -1
            self._wanted.clear()
        if heartbeat.step_ms and step > self._last_step:
            self._last_step = step
            self._sampler.note(heartbeat.step_ms)
            self._wanted[step] = heartbeat.world_size < LARGE_JOB_RANKS or self._sampler.wants(step)
            if len(self._wanted) > _REMEMBERED_STEPS:
                del self._wanted[next(iter(self._wanted))]


def is_uneventful(report: Report) -> bool:
    return not (
        report.symptoms or report.paths or report.interfaces or any(map(has_news, report.pods))
    )


def has_news(pod: PodReport) -> bool:
    """Whether it says more than that a large job's ranks are alive, and have not stalled."""
    news = pod.records, pod.sums, pod.gil_holders, pod.gone_ranks
    return any(news) or not all(map(_is_sign_of_life, pod.pulses))


def _is_sign_of_life(heartbeat: Heartbeat) -> bool:
    news = heartbeat.step_ms, heartbeat.progress, heartbeat.exited, heartbeat.failure
    return heartbeat.world_size >= LARGE_JOB_RANKS and not any(news)


def summarize(
    pods: Mapping[str, PodTelemetry],
    anomalies: Sequence[NicAnomaly] = (),
    budget: int = MAX_REPORT_BYTES,
    paths: PathReport | None = None,
) -> Report:
    """A report in which each pod keeps to an equal share, so that none can crowd out another."""
    of_the_node = Report(pods=(), symptoms=tuple(anomalies), paths=paths)
    share = (budget - len(encode_report(of_the_node))) // max(1, len(pods))
    fitted = tuple(_fit(uid, telemetry, share) for uid, telemetry in pods.items())
    return replace(of_the_node, pods=fitted)


def _fit(pod_uid: str, telemetry: PodTelemetry, budget: int) -> PodReport:
    """Keep one step in 2^k, for the least k that fits.

    The cut goes by number, never by time. Nodes that thin by different amounts then still have
    numbers in common, and their ranks can be compared.
    """
    records = _fewer_steps(telemetry.records)
    for stride in (2**k for k in range(_HALVINGS)):
        pod = PodReport(
            pod_uid=pod_uid,
            records=tuple(record for record in records if record.step % stride == 0),
            pulses=tuple(
                p
                for p in telemetry.heartbeats
                if p.step_ms is None or (p.steps_done - 1) % stride == 0
            ),
            gil_holders=telemetry.gil_holders,
            gone_ranks=telemetry.gone_ranks,
            sums=tuple(
                _kept(part, partial(_is_multiple, stride)) if stride > 1 else part
                for part in telemetry.sums
            ),
        )
        if len(encode_report(Report(pods=(pod,)))) <= budget:
            return pod
    return PodReport(pod_uid=pod_uid)


def _fewer_steps(records: Sequence[StepRecord]) -> list[StepRecord]:
    """The few steps that were timed on the ring all stay, since a reduction is judged by them."""
    steps = {record.step for record in records}
    timed = {r.step for r in records if (how := r.reduction) and (how.mode == "ring" or how.trial)}
    spared = timed if len(timed) <= TIMED_STEPS else set()
    while len(steps) > STEPS_PER_REPORT:
        finest = min(step & -step for step in steps - spared if step)
        steps = spared | {step for step in steps if step % (2 * finest) == 0}
    return [record for record in records if record.step in steps]


def _is_multiple(stride: int, step: int) -> bool:
    return step % stride == 0


def _kept(part: ProcessReport, wanted: Callable[[int], bool]) -> ProcessReport:
    def kept(table: tuple[int, ...], columns: int) -> tuple[int, ...]:
        starts = (at for at in range(0, len(table), columns) if wanted(table[at]))
        return tuple(number for at in starts for number in table[at : at + columns])

    streams = ((stream, kept(rows, Sums.COLUMNS)) for stream, rows in part.streams)
    return replace(
        part,
        steps=kept(part.steps, Steps.COLUMNS),
        streams=tuple((stream, rows) for stream, rows in streams if rows),
    )
