"""What agents report of an instrumented pipeline-by-FSDP job that also runs Inspector."""

import random
from dataclasses import dataclass
from functools import cache

from paceline.pipeline import Problem, one_f_one_b
from paceline.telemetry.sums import REPORTED
from paceline.wire.directive import INSTRUCTIONS
from paceline.wire.records import TRANSFERS, Heartbeat, LinkEnd, StageRecord, StepRecord, Wait
from paceline.wire.reports import PodReport, ProcessReport
from paceline.wire.sampling import LARGE_JOB_RANKS, LARGE_JOB_STRIDE, StepSampler

RANKS_A_NODE, STEP_MS, LATE_MS = 8, 1000, 300
_STAGES, _MICROBATCHES, _LAYERS = 4, 16, 8
_FORWARD_MS, _BACKWARD_MS, _LINK_MS = 16, 32, 0.5
_EPOCH_US = 18 * 10**14


@dataclass(frozen=True)
class _Step:
    ended: float
    late_rank: int | None
    reported: bool

    @property
    def ms(self) -> int:
        return STEP_MS + LATE_MS * (self.late_rank is not None)


class SimulatedRanks:
    """A step a second, until one rank's loader is late. The agents' sampler picks the steps."""

    def __init__(self, nodes: int) -> None:
        self.ranks = nodes * RANKS_A_NODE
        self.late_rank: int | None = None
        self.steps: list[_Step] = []
        self.sampler, self._replicas = StepSampler(LARGE_JOB_STRIDE), self.ranks // _STAGES

    def advance(self, now: float) -> None:
        self.steps = self.steps or [_Step(now, None, reported=True)]
        while (ms := _Step(0, self.late_rank, True).ms) <= 1000 * (now - self.steps[-1].ended):
            self.sampler.note(ms)
            wanted = self.ranks < LARGE_JOB_RANKS or self.sampler.wants(len(self.steps))
            self.steps.append(_Step(self.steps[-1].ended + ms / 1000, self.late_rank, wanted))

    def report(self, node: int, news: range, pod_uid: str) -> PodReport:
        ranks = range(node * RANKS_A_NODE, (node + 1) * RANKS_A_NODE)
        due = [(rank, step) for step in news if self.steps[step].reported for rank in ranks]
        alive = Heartbeat(
            run="0.0",
            rank=ranks[-1],
            world_size=self.ranks,
            pid=100 + ranks[-1],
            steps_done=news.stop,
        )
        return PodReport(
            pod_uid=pod_uid,
            records=tuple(self._record(*each) for each in due),
            pulses=tuple(self._heartbeat(*each) for each in due) or (alive,),
            sums=tuple(self._sums(*each) for each in due),
        )

    def _waited_ms(self, rank: int, step: int) -> tuple[float, float]:
        """In its stage's all-gathers, and for its neighbours."""
        late = self.steps[step].late_rank
        lost_ms = 0 if late in (None, rank) else LATE_MS
        same_stage = late is not None and late // self._replicas == rank // self._replicas
        gathers_ms, transfers_ms = 30 + lost_ms * same_stage, 150 + lost_ms * (not same_stage)
        return _noisy(gathers_ms), _noisy(transfers_ms)

    def _heartbeat(self, rank: int, step: int) -> Heartbeat:
        stage, replica = divmod(rank, self._replicas)
        gathers_ms, transfers_ms = self._waited_ms(rank, step)
        shards = f"mesh_fsdp #{stage} with rank {rank - replica}"
        pipeline = f"mesh_pp #{_STAGES + replica} with rank {replica}"
        waits = (
            Wait(shards, "all_gather", replica, self._replicas, gathers_ms, gathers_ms - 25),
            Wait(shards, "reduce_scatter", replica, self._replicas, _noisy(20), _noisy(3)),
            Wait(shards, "functional collective", replica, self._replicas, _noisy(1), _noisy(1)),
            Wait(pipeline, TRANSFERS, stage, _STAGES, transfers_ms, transfers_ms - 60),
        )
        return Heartbeat(
            run="0.0",
            rank=rank,
            world_size=self.ranks,
            pid=100 + rank,
            steps_done=step + 1,
            step_ms=_noisy(self.steps[step].ms, 0.01),
            ended_us=self._ended_us(step),
            waits=waits,
            cpu_wait_ms=_noisy(0.2),
        )

    def _record(self, rank: int, step: int) -> StepRecord:
        stage, replica = divmod(rank, self._replicas)
        order = _orders()[stage]
        return StepRecord(
            run="0.0",
            rank=rank,
            world_size=self.ranks,
            step=step,
            step_ms=_noisy(self.steps[step].ms, 0.01),
            capabilities=INSTRUCTIONS,
            stage=StageRecord(
                replica=replica,
                index=stage,
                stages=_STAGES,
                microbatches=_MICROBATCHES,
                max_activations=8,
                peak_activations=_STAGES - stage,
                order=order,
                own_order=order,
                forward_ms=_noisy(_FORWARD_MS, 0.01),
                backward_ms=_noisy(_BACKWARD_MS, 0.01),
                weight_ms=0,
                wait_ms=self._waited_ms(rank, step)[1],
                upstream=_link_end(stage, upstream=True) if stage else None,
                downstream=_link_end(stage, upstream=False) if stage < _STAGES - 1 else None,
            ),
        )

    def _sums(self, rank: int, step: int) -> ProcessReport:
        stage, replica = divmod(rank, self._replicas)
        ended_us, (gathers_ms, transfers_ms) = self._ended_us(step), self._waited_ms(rank, step)

        def row(size: int, count: int, total_ms: float, least_us: int) -> tuple[int, ...]:
            us, most_us = int(1000 * total_ms), int(1000 * total_ms) - (count - 1) * least_us
            return step, size, count, us, least_us, least_us, ended_us - 500_000, most_us

        shards = f"0x{stage:014x}", "fsdp", replica, self._replicas, self._replicas // RANKS_A_NODE
        pipeline = f"0x{_STAGES + replica:014x}", "pp", stage, _STAGES, _STAGES
        streams = [
            ((*shards, "AllGather", -1), row(2**22, _LAYERS, gathers_ms, 3000)),
            ((*shards, "ReduceScatter", -1), row(2**23, _LAYERS, _noisy(20), 2000)),
        ]
        peers = [peer for peer in (stage - 1, stage + 1) if 0 <= peer < _STAGES]
        for peer in peers:
            sending = row(2**24, _MICROBATCHES, _noisy(8), 490)
            receiving = row(2**24, _MICROBATCHES, transfers_ms / len(peers), 500)
            streams += ((*pipeline, "Send", peer), sending), ((*pipeline, "Recv", peer), receiving)
        busy_us = int(1000 * (gathers_ms + transfers_ms + 28))
        steps = step, 1000 * self.steps[step].ms, ended_us, 0, 0, 0, busy_us, 0, 0
        return ProcessReport(
            host="trainer", pid=100 + rank, cadence=REPORTED, steps=steps, streams=tuple(streams)
        )

    def _ended_us(self, step: int) -> int:
        return _EPOCH_US + int(10**6 * self.steps[step].ended)


def _noisy(ms: float, share: float = 0.03) -> float:
    return round(ms * (1 + share * random.random()), 3)


@cache
def _orders() -> tuple[str, ...]:
    problem = Problem.even(_MICROBATCHES, (8,) * _STAGES, tuple(range(_STAGES)))
    return one_f_one_b(problem)


@cache
def _link_end(stage: int, upstream: bool) -> LinkEnd:
    period_ms = _FORWARD_MS + _BACKWARD_MS
    near = stage - upstream

    def times(offset_ms: float) -> tuple[float, ...]:
        return tuple(round(20.123 * (near + 1) + offset_ms + n * period_ms, 3) for n in range(16))

    if upstream:
        return LinkEnd(sent_ms=times(100), arrived_ms=times(_LINK_MS), posted_ms=times(-5))
    return LinkEnd(sent_ms=times(0), arrived_ms=times(100 + _LINK_MS), posted_ms=times(95))
