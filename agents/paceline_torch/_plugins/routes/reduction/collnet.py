"""A second NCCL group that sums in the switches, with SHARP. Untested on that hardware.

Asked for CollNet, NCCL falls back to the ring in silence. So this group is allowed no other
algorithm, which NCCL answers with an error, and an all-reduce that works on it is the proof.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist

from paceline_torch._c10d import OWN_GROUP, from_every_rank

_ONLY_COLLNET = {"NCCL_COLLNET_ENABLE": "1", "NCCL_ALGO": "CollnetChain,CollnetDirect"}
_FIRST_STRICT_NCCL = 2, 24


class NoCollNet(Exception):
    """Raised on all ranks, or on none."""


def proven_collnet_group(
    device: torch.device, dtypes: Collection[torch.dtype], timeout: timedelta
) -> dist.ProcessGroup:
    """A group on which CollNet has been seen to work. All ranks must call this at once."""
    _raise_if_any(_obstacle(device), device)
    # NCCL reads these for each communicator, and torch makes that at the first collective.
    group, objection = None, ""
    with _environment(_ONLY_COLLNET):
        try:
            # With `device_id=`, NCCL starts the communicator here already.
            group = dist.new_group(None, timeout, "nccl", group_desc=OWN_GROUP)
            for dtype in sorted(dtypes, key=str):
                probe = torch.ones(1024, dtype=dtype, device=device)
                dist.all_reduce(probe, group=group)
                probe.cpu()
        except dist.DistBackendError as error:
            objection = f"NCCL cannot run it here ({str(error).splitlines()[-1]})"
    try:
        _raise_if_any(objection, device)
    except NoCollNet:
        if group:
            with suppress(dist.DistBackendError):  # its communicator has failed
                dist.destroy_process_group(group)
        raise
    return cast(dist.ProcessGroup, group)


def _obstacle(device: torch.device) -> str:
    if device.type != "cuda" or not dist.is_nccl_available():
        return "it needs CUDA tensors and NCCL"
    if torch.cuda.nccl.version() < _FIRST_STRICT_NCCL:
        return "NCCL before 2.24 does not tell when it falls back to the ring"
    return ""


def _raise_if_any(objection: str, device: torch.device) -> None:
    if first := next(filter(None, from_every_rank(objection, device)), None):
        raise NoCollNet(first)


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
