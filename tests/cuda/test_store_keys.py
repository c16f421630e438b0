"""What Paceline's own NCCL communicators leave in the job's store."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store

from paceline_torch._measure.groups import group_for
from paceline_torch._plugins.routes.connections import Connections

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(100)]


@pytest.mark.parametrize("is_eager", [True, False], ids=["device_id", "lazy"])
def test_new_connections_make_one_communicator_and_leave_no_key(on_gpu, is_eager):
    """A second communicator would start with no vote, and its id would stay in the store."""
    if not is_eager:
        on_gpu.device_id = None

    def work(_):
        device = torch.device("cuda", 0)
        store = dist.PrefixStore("own", _get_default_store())
        connections = Connections(group_for(dist.group.WORLD), device, store, [1, 0])
        connections.start()
        dist.all_reduce(meeting := torch.ones(1, device=device))
        meeting.item()
        return store.list_keys()

    assert on_gpu.run(work, ranks=2) == [[], []]
