"""Makes a plan by simulating a step in which every stage follows a simple rule."""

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
    """How many forwards each stage runs before anything else."""
    first: Operation | None = Operation.BACKWARD
    """Which of F and B runs when both could; None takes turns. W only fills gaps."""
    patience: float = 0.0
    """Idle for up to this share of a W, where starting one would hold up an F or a B."""
    eager_stages: int = 0
    """This many first stages run a W at once when only their cap holds back an F."""


def follow(problem: Problem, rule: Rule) -> Order:
    graph, total = graph_of(problem), problem.microbatches
    stages, never = range(problem.stages), math.inf
    warm_up = rule.warm_up or [0 for _ in stages]
    firsts = [[graph.chain(stage, kind).start for kind in (F, B, W)] for stage in stages]
    counts = [[0, 0, 0] for _ in stages]
    forward_first = [rule.first is not Operation.BACKWARD for _ in stages]
    free_at = [0.0 for _ in stages]
    sequences: list[list[int]] = [[] for _ in stages]
    # When each task's input arrives. The last stage's B needs only its own F.
    ready = [0.0 if source == graph.none else never for source in graph.source]

    def choose(stage: int, now: float) -> int | None:
        (forwards, backwards, weights), first = counts[stage], firsts[stage]
        within_lead = forwards < total and forwards - backwards < rule.lead[stage]
        forward_at = ready[first[F] + forwards] if within_lead else never
        if forwards < warm_up[stage]:
            return F if forward_at <= now else None
        if forwards - weights >= problem.max_activations[stage]:
            if stage < rule.eager_stages and forward_at < never and weights < backwards:
                return W
            forward_at = never

        backward_at = ready[first[B] + backwards] if backwards < forwards else never
        if forward_at <= now and (forward_first[stage] or backward_at > now):
            return F
        if backward_at <= now:
            return B
        worth_idling = min(forward_at, backward_at) < now + rule.patience * problem.weight_ms[stage]
        return W if weights < backwards and not worth_idling else None

    def deliver(task: int, started: float) -> float:
        receiver = graph.sink[task]
        arrival = started + graph.lag[receiver]
        if receiver >= problem.operations:
            if receiver % total:
                arrival = max(arrival, ready[receiver - 1] + graph.duration[receiver - 1])
            ready[receiver], receiver = arrival, graph.sink[receiver]
        ready[receiver] = arrival
        return arrival

    # A stage looks for work when it falls free, and when a tensor arrives.
    wakeups = [(0.0, 0)]
    while wakeups:
        now, stage = heapq.heappop(wakeups)
        if now < free_at[stage] or (kind := choose(stage, now)) is None:
            continue
        task = firsts[stage][kind] + counts[stage][kind]
        counts[stage][kind] += 1
        sequences[stage].append(task)
        free_at[stage] = now + graph.duration[task]
        heapq.heappush(wakeups, (free_at[stage], stage))
        if kind != W and rule.first is None:
            forward_first[stage] = kind == B
        if graph.sink[task] != graph.none:
            heapq.heappush(wakeups, (deliver(task, now), stage + 1 if kind == F else stage - 1))
    return tuple(map(graph.letters, sequences))
