"""NCCL's transport, as far as it can be run without NCCL: on gloo, with every transfer blocking."""

import pytest

from builders import problem
from paceline.pipeline import plan
from paceline_torch._transports.nccl import NcclTransport
from ranks import (
    MICROBATCHES,
    STEPS_TO_AGREE,
    CheckedTraining,
    all_forwards_first,
    directive,
    one_at_a_time,
    publish,
)


@pytest.fixture
def groups_used(monkeypatch):
    """A receive on gloo blocks the host as it is. This makes each send do so too."""
    used, send = set(), NcclTransport.send

    def blocking_send(self, *arguments):
        used.update([self._inbound.group_name, self._outbound.group_name])
        send(self, *arguments)
        while self._unsettled[-1]:
            self._unsettled[-1].pop().wait()

    monkeypatch.setattr("paceline_torch._pipeline._PAIRED_BACKENDS", {"gloo"})
    monkeypatch.setattr(NcclTransport, "send", blocking_send)
    return used


def test_every_plan_runs_with_a_group_for_each_neighbour_and_direction(gang, groups_used):
    slow = [plan(problem(4, MICROBATCHES, MICROBATCHES, d)) for d in ([60, 0, 0], [0, 30, 60])]
    courses = [(all_forwards_first(4), ()), (one_at_a_time(4), ()), (slow[0], ()), (slow[1], (1,))]

    def work(_):
        training = CheckedTraining(max_activations=MICROBATCHES)
        for generation, (order, delegated) in enumerate(courses, 1):
            publish(directive(generation, order, delegated_links=delegated))
            training.run(STEPS_TO_AGREE + 1)
        return len(groups_used)

    assert gang.run(work, ranks=4) == [2, 4, 4, 2]
    assert {step.pipeline.order for step in gang.steps()} >= {order for order, _ in courses}
