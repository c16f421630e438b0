"""When to post receives on a link where a pending transfer may hold up its stage, as on NCCL.

Both ends put the link's transfers in one sequence, and keep to it. Two neighbours that wait on
their link then wait for the same transfer. So a valid plan stays free of deadlock, even if every
send and receive blocks until it is matched. Paceline itself leaves this to torch's lowering,
and keeps `pairings` for programs that execute a plan themselves.
"""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

from paceline.pipeline.evaluator import run
from paceline.pipeline.graph import B, F
from paceline.pipeline.model import Order, Problem


class Pairing(NamedTuple):
    """For each send of one end of a link, how many receives that end must have posted before."""

    upstream: list[int]
    downstream: list[int]


def pairings(shape: Problem, order: Order) -> list[Pairing]:
    """Each link's, with transfers in the sequence in which the model sends them.

    Operations must take time, as in `Problem.even`, so that this sequence is a causal one.
    """
    timed = run(shape, order)

    def sent(stage: int, kind: int) -> list[float]:
        graph = timed.graph
        return [timed.start[task] + graph.duration[task] for task in graph.chain(stage, kind)]

    links = [(sent(link, F), sent(link + 1, B)) for link in range(shape.stages - 1)]
    return [
        Pairing(
            upstream=[bisect_left(gradients, time) for time in activations],
            downstream=[bisect_right(activations, time) for time in gradients],
        )
        for activations, gradients in links
    ]
