"""Tries a route with known values. A ring in the wrong order would give wrong data in silence."""

import torch
import torch.distributed as dist

from paceline_torch._plugins.routes import kernels
from paceline_torch._plugins.routes.connections import unlisted_group
from paceline_torch._plugins.routes.route import Route


def check(route: Route, has_roots: bool) -> None:
    """Raises RuntimeError unless each kind of collective puts the right values in the right places.

    All of the group's ranks call it at once. The calls pass the same kernels as the job's would.
    """
    position, ranks = route.group.position, route.group.ranks
    decoy = unlisted_group(position, ranks)
    places = torch.arange(ranks, dtype=torch.int64, device=route.device)
    own = places[position : position + 1]

    with kernels.leading_to(route, decoy):
        total = own.clone()
        decoy.allreduce([total]).wait()
        _expect("an all-reduce", total, places.sum(0, keepdim=True))

        gathered = torch.zeros_like(places)
        decoy._allgather_base(gathered, own.clone()).wait()
        _expect("an all-gather", gathered, places)

        part = torch.zeros_like(own)
        decoy._reduce_scatter_base(part, places.clone(), dist.ReduceScatterOptions()).wait()
        _expect("a reduce-scatter", part, own * ranks)

        for root in (0, ranks // 2) if has_roots else ():
            copy = own.clone()
            decoy.broadcast(copy, root).wait()
            _expect("a broadcast", copy, places[root : root + 1])


def _expect(collective: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(actual, expected):
        raise RuntimeError(f"{collective} of known values gave wrong ones")
