"""Each form of operation gives each rank the right data under each route, and after it."""

import os
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from operations import ORDER, RANKS, Operations, results
from paceline_torch import _process, observe
from paceline_torch._measure.groups import group_for
from paceline_torch._plugins.routes import connector, reordered
from paceline_torch._plugins.routes.connections import Connections
from paceline_torch._plugins.routes.detour import Detour
from paceline_torch._plugins.routes.moved import Moved
from paceline_torch._plugins.routes.plugin import Routes
from ranks import STEPS_TO_AGREE, directive, publish

RING, MULTIPATH = {"avoided_links": ((1, 2),)}, {"multipath": True}
SUMS_AND_GATHERS = {
    "all_reduce",
    "all_reduce_coalesced",
    "all_reduce_of_other_types",
    "all_gather",
    "all_gather_flat",
    "all_gather_coalesced",
    "reduce_scatter_flat",
    "reduce_scatter_coalesced",
    "functional_all_gather",
}


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def ranks(request, monkeypatch):
    """A gang in which another ring is one that moves every rank."""

    def ring_order(nodes, avoided, trees):
        return [nodes[position] for position in ORDER] if avoided else nodes

    monkeypatch.setattr(connector, "ring_order", ring_order)
    gang = request.getfixturevalue("on_gpu" if request.param == "nccl" else "gang")
    gang.timeout_s = 80
    return gang


class Job:
    """A rank with no model. Each of its steps has one all-reduce in the group."""

    def __init__(self, group=None):
        os.environ["GROUP_RANK"] = str(dist.get_rank())
        self.group = group or dist.group.WORLD
        self.device = torch.device("cuda:0" if dist.get_backend() == "nccl" else "cpu")
        self._optimizer = torch.optim.SGD([torch.zeros(1, device=self.device)], lr=0)
        self._generation = 0
        self.operations = Operations(self.device, self.group)
        observe(self._optimizer)
        self.run(3)

    @property
    def router(self):
        return _process.runtime.plugin(Routes).router

    @property
    def refusal(self):
        refusal = _process.runtime._agreement.state.refusal
        return refusal.reason if refusal else ""

    def step(self):
        self.operations.all_reduce()
        self._optimizer.step()

    def run(self, steps):
        for _ in range(steps):
            self.step()

    def follow(self, steps=STEPS_TO_AGREE + 2, **instructions):
        self._generation += 1
        publish(directive(self._generation, None, **instructions))
        self.run(steps)

    def move_to_fresh_connections(self, for_transfers):
        """As `Reconnect` does once it has a winner, which on loopback it would not find."""
        group, store = group_for(self.group), _process.runtime.run.store("fresh")
        connections = Connections(group, self.device, store, for_transfers=for_transfers)
        route = Moved(group, self.device, connections)
        route.start()
        self.router.switchboard.use({group: Detour(route, None)})

    def moved(self, names):
        """Those that leave the job's own connections."""
        count, found = self.group._get_sequence_number_for_group, set()
        for name in names:
            before = count()
            results(self.operations, [name])
            if count() == before:
                found.add(name)
        return found


def has_kernels():
    return "BackendSelect" in torch._C._dispatch_dump("c10d::allreduce_")


@pytest.mark.parametrize("route", ["ring", "multipath", "fresh", "fresh with transfers"])
def test_every_form_gives_the_stock_result_under_a_route_and_after_it(ranks, route):
    def work(_):
        job = Job(dist.new_group())
        stock = results(job.operations)
        assert len(stock) >= len(Operations._names()) - 4
        assert not has_kernels()

        if route.startswith("fresh"):
            job.move_to_fresh_connections(for_transfers=route != "fresh")
        else:
            job.follow(
                groups=(group_for(job.group).name,), **(RING if route == "ring" else MULTIPATH)
            )
        assert results(job.operations, stock) == stock
        expected = sorted(SUMS_AND_GATHERS & stock.keys())
        assert job.moved(expected) == set(expected)

        if route.startswith("fresh"):
            job.router.switchboard.use({})
        job.follow()
        assert results(job.operations, stock) == stock
        assert job.moved(expected) == set()

    ranks.run(work, RANKS)


def test_only_the_named_group_moves_and_the_kernels_go_with_the_route(ranks):
    def work(_):
        job = Job(dist.new_group())
        others = Operations(job.device)
        job.follow(groups=(group_for(job.group).name,), **RING)
        before = dist.group.WORLD._get_sequence_number_for_group()
        assert others.all_gather_flat().tolist() == job.operations.all_gather_flat().tolist()
        assert dist.group.WORLD._get_sequence_number_for_group() == before + 1
        assert has_kernels()
        job.follow()
        assert not has_kernels()

    ranks.run(work, RANKS)


def test_a_ring_with_a_wrong_rule_is_found_out_before_the_job_uses_it(ranks, monkeypatch):
    monkeypatch.setattr(reordered.Reordered, "_in_order", lambda _, parts: list(parts))

    def work(_):
        job = Job()
        stock = results(job.operations, ["all_gather_flat"])
        job.follow(**RING)
        assert results(job.operations, stock) == stock
        return job.router.record

    for record in ranks.run(work, RANKS):
        assert "an all-gather of known values gave wrong ones" in record.obstacle
        assert not record.avoided_links


def test_an_operator_with_an_unknown_schema_is_declined_by_name(gang):
    def work(_):
        job = Job()
        library = torch.library.Library("c10d", "FRAGMENT")
        group_type = "__torch__.torch.classes.c10d.ProcessGroup"
        library.define(f"shuffle_(Tensor tensor, {group_type} process_group) -> Tensor")
        job.follow(**RING)
        return job.refusal

    assert set(gang.run(work, RANKS)) == {
        "unfit: c10d::shuffle_ has an unknown schema in this torch"
    }


def test_ranks_that_step_on_either_side_of_a_collective_are_not_switched(gang):
    """The collective would take the new route on one rank, and the old one on the others."""

    class Skewed(Job):
        def step(self):
            if dist.get_rank():
                work = dist.all_reduce(torch.ones(1), group=self.group, async_op=True)
            self._optimizer.step()
            if not dist.get_rank():
                work = dist.all_reduce(torch.ones(1), group=self.group, async_op=True)
            work.wait()

    def work(_):
        job = Skewed(dist.new_group())
        group_for(job.group).is_used_by_other_threads = True  # so the step's position omits it
        job.follow(steps=40, **MULTIPATH)
        return job.router.switchboard.detours

    assert gang.run(work, RANKS) == [{}] * RANKS


def test_another_of_the_jobs_threads_keeps_to_its_own_connections(gang):
    def work(_):
        job, moved = Job(), []
        job.follow(**RING)
        saving = threading.Thread(target=lambda: moved.append(job.moved(["all_reduce"])))
        saving.start()
        saving.join()
        job.follow()
        return moved, has_kernels()

    assert gang.run(work, RANKS) == [([set()], True)] * RANKS


def test_under_multipath_a_wait_ends_at_its_own_time_out(gang):
    def work(rank):
        job = Job()
        job.follow(**MULTIPATH)
        meeting = dist.distributed_c10d._get_default_store()
        if rank:
            meeting.wait(["timed out"])
        tensor = torch.ones(1)
        late = dist.all_reduce(tensor, async_op=True)
        if not rank:
            with pytest.raises(RuntimeError, match="timed out"):
                late.wait(timedelta(milliseconds=10))
            meeting.set("timed out", "")
        late.wait()
        return tensor.item()

    assert gang.run(work, RANKS) == [RANKS] * RANKS
