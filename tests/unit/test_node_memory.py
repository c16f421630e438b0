"""What a node's incidents add up to, and who may condemn it."""

from datetime import timedelta

import pytest

from builders import NOW, training_job
from paceline.api.base import Metadata
from paceline.api.diagnosis import Finding, Gpu
from paceline.api.nodes import NodeRecord
from paceline.api.policy import SuspectNodes
from paceline.controller.dcgm import slowest_gpu
from paceline.policy import node_memory

RULES, HOUR = SuspectNodes(), timedelta(hours=1)
HOT = Gpu(index="3", clock_mhz=900, peers_mhz=1980, celsius=91, throttled_by=("Thermal",))


class Node:
    def __init__(self):
        self.record, self.now = NodeRecord(metadata=Metadata(name="node-1")), NOW

    @property
    def suspect(self):
        return node_memory.why_suspect(self.record, RULES, self.now)

    def avoided_by(self, namespace):
        return bool(node_memory.disfavoured([self.record], namespace, RULES, self.now))

    def slows(self, namespace, lasting=HOUR, **facts):
        """A job of four ranks, which loses half its time."""
        facts = {"kind": "Compute", "nodes": ("node-1",), "pods": ("pod-1",)} | facts
        finding = Finding(since=self.now, first_step=1, evidence="", cost_ms=100, **facts)
        job = training_job({"findings": [finding], "timeAccount": {"asOf": NOW, "losing": 0.5}})
        job = job.replace(metadata=job.metadata.replace(namespace=namespace))
        found = node_memory.incidents_of(job, (), self.now)
        self._follow([incident for node, incident in found if node == "node-1"])
        return self.rests(lasting)

    def rests(self, time):
        self.now += time
        self._follow([])
        return self

    def _follow(self, seen):
        status = self.record.status
        status = node_memory.followed(status, seen, (), bool, not seen, RULES, self.now)
        self.record = self.record.replace(status=status)


def test_one_namespace_steers_only_its_own_jobs_however_often_it_complains():
    node = Node()
    for _ in range(50):
        node.slows("forger")

    assert (node.suspect, node.avoided_by("forger"), node.avoided_by("other")) == (
        None,
        True,
        False,
    )


def test_a_second_namespace_makes_it_suspect_and_the_first_cannot_undo_that():
    node = Node().slows("team")
    for _ in range(50):
        node.slows("forger")

    assert node.suspect == "It has slowed jobs in 2 namespaces"
    assert node.avoided_by("other")


@pytest.mark.parametrize(
    ("facts", "part"),
    [({"gpu": HOT}, "GPU 3"), ({"kind": "Network", "port": "node-1/mlx5_0"}, "port mlx5_0")],
)
def test_the_nodes_own_measurements_are_enough(facts, part):
    assert Node().slows("team", **facts).suspect.endswith(f"trouble on {part}")


@pytest.mark.parametrize(
    "facts",
    [
        pytest.param({"lasting": timedelta(seconds=5)}, id="a blip"),
        pytest.param({"likely": True}, id="an unsure place"),
        pytest.param({"kind": "Network", "nodes": ("node-1", "node-2")}, id="a link"),
    ],
)
def test_what_does_not_count(facts):
    node = Node().slows("a", **facts).slows("b", **facts)

    assert (node.suspect, node.avoided_by("a")) == (None, False)


def test_the_cost_is_kept_and_fades():
    node = Node().slows("a").slows("b")
    assert node.record.gpu_hours(RULES, node.now) == pytest.approx(4, rel=0.01)
    assert node.record.status.last_clean_time == node.now

    node.rests(84 * HOUR)
    assert node.record.gpu_hours(RULES, node.now) == pytest.approx(2, rel=0.02)
    node.rests(84 * HOUR)
    assert (node.suspect, node.record.status.incidents) == (None, ())


def test_clearing_forgives_the_past_and_not_the_future():
    node = Node().slows("a").slows("b")
    node.record = node.record.replace(spec=node.record.spec.replace(cleared_at=node.now))
    assert (node.suspect, node.avoided_by("a")) == (None, False)

    assert node.rests(HOUR).slows("a").avoided_by("a")


def dcgm(clocks, reasons=0):
    fields = "DCGM_FI_DEV_SM_CLOCK", "DCGM_FI_DEV_GPU_TEMP", "DCGM_FI_DEV_CLOCKS_EVENT_REASONS"
    return [
        ({"gpu": str(gpu), "field": field}, value)
        for gpu, mhz in enumerate(clocks)
        for field, value in zip(fields, (mhz, 91, reasons), strict=True)
    ]


def test_dcgm_names_a_gpu_only_if_one_stands_out():
    assert slowest_gpu(dcgm([1980, 1980, 1965, 900], reasons=0x41)) == HOT
    assert slowest_gpu(dcgm([1980, 1980, 1965, 1950])) is None
    assert slowest_gpu([]) is None
