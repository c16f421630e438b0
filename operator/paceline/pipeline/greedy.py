"""Makes a plan by simulating a step in which every rank follows a simple rule."""

import heapq
import math
from dataclasses import dataclass

from paceline.pipeline.graph import B, F, W, graph_of
from paceline.pipeline.model import Operation, Order, Problem


@dataclass(frozen=True, kw_only=True)
class Rule:
    lead: tuple[int, ...]
    """How far each stage's forwards may run ahead of its backwards."""
    warm_up: tuple[int, ...] = ()
    """How many forwards each rank's first stage runs before anything else."""
    first: Operation | None = Operation.BACKWARD
    """Which of F and B runs when both could; None takes turns. W only fills gaps."""
    patience: float = 0.0
    """Idle for up to this share of a W, where starting one would hold up an F or a B."""
    eager_ranks: int = 0
    """This many first ranks run a W at once when only their cap holds back an F."""
    later_stage_first: tuple[bool, bool] = (True, False)
    """For forwards and for backwards, when several of a rank's stages could run."""


def follow(problem: Problem, rule: Rule) -> Order:
    graph, total, never = graph_of(problem), problem.microbatches, math.inf
    ranks, placement, frees = range(problem.ranks), problem.placement, graph.kinds[-1]
    warm_up = rule.warm_up or [0 for _ in ranks]
    stages_on = [problem.stages_on(rank) for rank in ranks]
    preferred = [
        [own[:: -1 if later else 1] for later in rule.later_stage_first] for own in stages_on
    ]
    firsts = [[graph.chain(s, kind).start for kind in graph.kinds] for s in range(problem.stages)]
    counts = [[0, 0, 0] for _ in firsts]
    forward_first = [rule.first is not Operation.BACKWARD for _ in ranks]
    free_at, held = [0.0 for _ in ranks], [0 for _ in ranks]
    link_free_at: dict[tuple[int, bool], float] = {}
    sequences: list[list[int]] = [[] for _ in ranks]
    # When each task's input arrives. The last stage's B needs only its own F.
    ready = [0.0 if source == graph.none else never for source in graph.source]

    def leaves_room(stage: int, rank: int) -> bool:
        """The oldest microbatch must find room on all the rank's stages, or none would finish."""
        own = stages_on[rank]
        oldest = counts[own[-1]][F]
        if counts[stage][F] == oldest:
            return True
        younger = sum(max(0, counts[each][F] - oldest - 1) for each in own)
        return younger < problem.max_activations[rank] - len(own)

    def soonest(rank: int, kind: int, now: float) -> tuple[float, int]:
        """When the rank could next run an F or a B, and on which stage."""
        best = never, rank
        for stage in preferred[rank][kind]:
            forwards, backwards, _ = done = counts[stage]
            if (
                backwards < forwards
                if kind == B
                else forwards < min(total, backwards + rule.lead[stage])
                and leaves_room(stage, rank)
            ):
                if (at := ready[firsts[stage][kind] + done[kind]]) <= now:
                    return at, stage
                best = min(best, (at, stage))
        return best

    def choose(rank: int, now: float) -> tuple[int, int] | None:
        forward_at, forward = soonest(rank, F, now)
        if counts[rank][F] < warm_up[rank]:
            return (forward, F) if forward_at <= now else None
        owing = (s for s in stages_on[rank] if counts[s][frees] < counts[s][B])
        weight = next(owing, None)
        if held[rank] >= problem.max_activations[rank]:
            if rank < rule.eager_ranks and forward_at < never and weight is not None:
                return weight, W
            forward_at = never

        backward_at, backward = soonest(rank, B, now)
        if forward_at <= now and (forward_first[rank] or backward_at > now):
            return forward, F
        if backward_at <= now:
            return backward, B
        if weight is None:
            return None
        worth_idling = (
            min(forward_at, backward_at) < now + rule.patience * problem.weight_ms[weight]
        )
        return None if worth_idling else (weight, W)

    def deliver(task: int, started: float) -> float:
        receiver = graph.sink[task]
        arrival = started + graph.lag[receiver]
        if queue := graph.queue.get(receiver):
            arrival = max(arrival, link_free_at.get(queue, 0.0))
            link_free_at[queue], receiver = arrival + graph.duration[receiver], graph.sink[receiver]
        ready[receiver] = arrival
        return arrival

    # A rank looks for work when it falls free, and when a tensor arrives.
    wakeups = [(0.0, 0)]
    while wakeups:
        now, rank = heapq.heappop(wakeups)
        if now < free_at[rank] or (chosen := choose(rank, now)) is None:
            continue
        stage, kind = chosen
        task = firsts[stage][kind] + counts[stage][kind]
        counts[stage][kind] += 1
        held[rank] += (kind == F) - (kind == frees)
        sequences[rank].append(task)
        free_at[rank] = now + graph.duration[task]
        heapq.heappush(wakeups, (free_at[rank], rank))
        if kind != W and rule.first is None:
            forward_first[rank] = kind == B
        if graph.sink[task] != graph.none:
            receiver = placement[stage + 1 if kind == F else stage - 1]
            heapq.heappush(wakeups, (deliver(task, now), receiver))
    return tuple(map(graph.letters, sequences, ranks))
