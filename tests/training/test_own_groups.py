"""Paceline's own gloo groups: whom they connect, and what they leave in the job's store."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store

from paceline_torch import _c10d
from paceline_torch._agreement.run import Ended, Run

RANKS = 6
ORDER = 3, 0, 5, 1, 4, 2
TIMEOUT = timedelta(minutes=1)

chooses_peers = pytest.mark.skipif(
    not _c10d.can_choose_gloo_peers(), reason="this torch connects every pair"
)


def sockets():
    links = (os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())
    return sum("socket:" in link for link in links)


def new_group(is_ring, name="test"):
    peers = _c10d.ring_neighbours(ORDER, dist.get_rank()) if is_ring else None
    store = dist.PrefixStore(name, _get_default_store())
    return _c10d.new_gloo_group(store, ORDER, TIMEOUT, peers)


def keys():
    dist.barrier()
    count = _get_default_store().num_keys()
    dist.barrier()
    return count


@pytest.mark.parametrize("is_ring", [True, False], ids=["ring", "all pairs"])
def test_a_group_leaves_no_key_and_does_the_rings_collectives_without_any(gang, is_ring):
    def work(rank):
        os.environ["TORCH_GLOO_LAZY_INIT"] = "1"  # which must not make Paceline's groups lazy
        before = keys()
        time.sleep(0.3 if rank == 1 else 0)  # a late rank still finds its peers' addresses
        group = new_group(is_ring)
        left = keys() - before

        own = torch.tensor([float(rank)])
        total, parts = own.clone(), list(torch.zeros(RANKS, 1))
        group.allreduce([total]).wait()
        group.allgather([parts], [own]).wait()
        group._reduce_scatter_base(own, torch.tensor(ORDER).float()).wait()
        dist.barrier()
        return left, total.item(), tuple(map(int, parts)), own.item()

    assert gang.run(work, RANKS) == [(0, 15, ORDER, RANKS * rank) for rank in range(RANKS)]


@chooses_peers
def test_a_ring_connects_only_neighbours_and_so_has_no_limit(gang, monkeypatch):
    monkeypatch.setattr(_c10d, "MOST_GLOO_RANKS", RANKS - 1)

    def work(rank):
        before = sockets()
        group = new_group(is_ring=True)
        opened = sockets() - before
        with pytest.raises(RuntimeError):
            group.send([torch.zeros(1)], (ORDER.index(rank) + 3) % RANKS, 0)
        dist.barrier()
        return opened

    assert gang.run(work, RANKS) == [3] * RANKS  # one of them listens


@pytest.mark.parametrize("is_ring", [True, False], ids=["ring", "all pairs"])
def test_a_collective_that_waits_for_ever_can_be_interrupted(gang, is_ring):
    def work(rank):
        group = new_group(is_ring)
        if rank == 0:
            waiting = group.allreduce([torch.zeros(1)])
            _c10d.interrupt_gloo(group)
            with pytest.raises(RuntimeError, match="closure"):
                waiting.wait()
        dist.barrier()

    gang.run(work, RANKS)


@pytest.mark.parametrize("is_ring", [True, False], ids=["ring", "all pairs"])
def test_a_rank_stops_waiting_for_the_members_when_its_run_ends(gang, is_ring):
    def work(rank):
        run, store = Run(), _get_default_store()
        before = keys()
        if rank == 0:
            with ThreadPoolExecutor() as threads:
                made = threads.submit(new_group, is_ring)
                while store.num_keys() == before:
                    time.sleep(0.01)
                run.ended.set()
                assert isinstance(made.exception(), Ended)
        return keys() - before

    assert gang.run(work, RANKS) == [0] * RANKS
