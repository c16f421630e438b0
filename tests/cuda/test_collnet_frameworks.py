"""CollNet under real frameworks. The README's table of remedies rests on these."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

from paceline.wire.directive import TIMED_STEPS, ProbeRequest, Reduction
from paceline_lab.frameworks import framework_packages
from paceline_lab.paths import FRAMEWORK_TESTS
from pipelines import instrument
from ranks import STEPS_TO_AGREE, directive, publish
from rerouting import as_nodes

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

WIDTH, RANKS = 16, 4
LEAST_VALUES = 8 * WIDTH
"""Those of one batch's activations. A loss or a norm has far fewer."""
PACKAGES = {"zero": "deepspeed", "megatron": "megatron"}
OPTIONS = {
    "compiled-tensor-parallel": {"shards_rows": False, "backend": "aot_eager"},
    "pipeline": {"replicas": 2},
}
LEGS = {"probe": ProbeRequest(time=1, buckets=True)}, {"reduction": Reduction(mode="collnet")}


def train(framework, is_stock):
    """Runs on each rank, and returns its weights."""
    from parallel_job import FRAMEWORKS, make_batches

    as_nodes(dist.get_rank())
    os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_RANK="0")
    if not is_stock:
        instrument()
    training = FRAMEWORKS[framework](WIDTH, **OPTIONS.get(framework, {}))
    batches = make_batches(WIDTH)
    for _ in range(3):
        training.step(next(batches))
    for generation, instructions in enumerate(LEGS, 1):
        if not is_stock:
            publish(directive(generation, None, **instructions))
        for _ in range(STEPS_TO_AGREE + 2 + TIMED_STEPS):
            training.step(next(batches))
    return torch.cat([weight.detach().flatten() for weight in training.weights()]).cpu().numpy()


@pytest.mark.parametrize(
    ("framework", "is_all_reduced"),
    [
        ("fsdp1", False),
        ("fsdp2", False),
        ("zero-1", True),
        ("zero-2", True),
        ("zero-3", False),
        ("megatron", True),
        ("megatron-distributed-optimizer", False),
        ("compiled-tensor-parallel", True),
        ("pipeline", True),
    ],
)
def test_collnet_sums_what_a_framework_all_reduces(
    on_gpu, emulated, monkeypatch, tmp_path_factory, framework, is_all_reduced
):
    if not emulated:
        pytest.skip("the emulated NCCL stands in for switches that sum")
    folders = [FRAMEWORK_TESTS]
    if packages := PACKAGES.get(framework.split("-")[0]):
        folders.append(framework_packages(packages))
    monkeypatch.setattr(sys, "path", [*sys.path, *map(str, folders)])
    stock = type(on_gpu)(tmp_path_factory.mktemp("stock"))
    stock.enter, stock.backend, stock.device_id = on_gpu.enter, "nccl", on_gpu.device_id

    expected = stock.run(lambda _: train(framework, is_stock=True), RANKS)
    weights = on_gpu.run(lambda _: train(framework, is_stock=False), RANKS)

    for ours, theirs in zip(weights, expected, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-6)
    for records in on_gpu.records():
        assert records[-1].directive.refusal is None
        summed = [each.reduction for each in records if each.reduction]
        in_switches = [each.values for each in summed if each.mode == "collnet" and not each.trial]
        assert not any(each.lost for each in summed)
        assert (max(in_switches, default=0) >= LEAST_VALUES) is is_all_reduced
