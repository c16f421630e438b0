"""torch is the same before and after instrumenting, but for what `_patches.py` lists."""

import pytest
import torch
import torch._inductor.config
import torch.distributed as dist

import rerouting
from pipelines import Job, instrument, with_fsdp
from ranks import STEPS_TO_AGREE, directive, publish
from torch_surface import Snapshot, listed_changes


def exercise(send, device):
    training = Job(parallel=with_fsdp, device=device).build().run(2)
    send(directive(1, Job().orders(1)[0], delegated_links=[0], multipath=True))
    training.run(STEPS_TO_AGREE + 2)


def changes_made_by(change, device="cpu"):
    """torch fills caches and counts as it runs. What a second stock run changes is left out."""
    exercise(lambda _: None, device)
    first = Snapshot()
    exercise(lambda _: None, device)
    second = Snapshot()
    change()
    exercise(publish, device)
    return Snapshot().changes_since(second) - second.changes_since(first)


def check_only_listed_changes(gang, device):
    def work(rank):
        rerouting.as_nodes(rank)
        return changes_made_by(instrument, device), listed_changes()

    for changed, listed in gang.run(work, ranks=4):
        assert changed - listed == set()
        assert "_c10d_functional::wait_tensor" in changed
        assert "torch.distributed.pipelining.schedules._batch_p2p" in changed
    in_force = {each.instruction for each in gang.records()[0][-1].directive.instructions}
    assert in_force == {"pipeline_order", "delegated_links", "multipath"}


def test_instrumenting_and_remedies_change_only_what_is_listed(gang):
    check_only_listed_changes(gang, "cpu")


@pytest.mark.gpu
def test_on_cuda_too(on_gpu):
    check_only_listed_changes(on_gpu, "cuda")


def test_the_comparison_notices_changes_to_operators_classes_hooks_and_settings(gang):
    def work(_):
        operator = torch.ops._c10d_functional.wait_tensor.default
        before = Snapshot()
        operator._op = lambda tensor: tensor
        dist.ProcessGroup.__reduce_ex__ = lambda *_: None
        torch.nn.modules.module.register_module_forward_hook(lambda *_: None)
        torch._dynamo.config.reorderable_logging_functions.add(print)
        library = torch.library.Library("_c10d_functional", "IMPL")
        library.impl("all_reduce", lambda tensor, *_: tensor, "CPU")
        return Snapshot().changes_since(before) - listed_changes()

    (changed,) = gang.run(work, ranks=1)

    assert changed >= {
        "torch.ops._c10d_functional.wait_tensor.default",
        "torch.distributed.distributed_c10d.ProcessGroup.__reduce_ex__",
        "torch.nn.modules.module._global_forward_hooks",
        "torch._dynamo.config.reorderable_logging_functions",
        "_c10d_functional::all_reduce",
    }
