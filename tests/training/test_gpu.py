"""AdaptiveSchedule on CUDA and NCCL. One GPU will do, as each rank poses as a host of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ranks import (
    MICROBATCHES,
    STEPS_TO_AGREE,
    CheckedTraining,
    all_forwards_first,
    directive,
    one_at_a_time,
    publish,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpus():
    """Counted in another process, since one that has touched CUDA cannot fork ranks."""
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    has_driver = Path("/dev/nvidiactl").exists()
    return (has_driver and int(subprocess.check_output(count))) or pytest.skip("it needs a GPU")


@pytest.fixture
def on_gpu(gang, gpus):
    def enter(rank):
        os.environ["CUDA_VISIBLE_DEVICES"] = str(rank % gpus)
        # NCCL refuses two ranks on one GPU of one host.
        os.environ["NCCL_HOSTID"] = f"host-{rank}"
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")

    gang.enter, gang.backend = enter, "nccl"
    return gang


def test_gradients_match_one_process_across_plans_and_transports(on_gpu):
    courses = [(all_forwards_first(4), ()), (one_at_a_time(4), (1,)), (None, (0, 1, 2)), (None, ())]

    def work(_):
        training = CheckedTraining(max_activations=MICROBATCHES, device="cuda")
        for generation, (order, delegated) in enumerate(courses, 1):
            publish(directive(generation, order, delegated_links=delegated))
            training.run(STEPS_TO_AGREE + 2)
        training.evaluate()
        training.run(2)

    on_gpu.run(work, ranks=4)

    assert all(any(step.follows(*course) for step in on_gpu.steps()) for course in courses)


def test_replicas_under_ddp_match_one_process(on_gpu):
    def work(_):
        publish(directive(1, all_forwards_first(2), delegated_links=[2]))
        options = {"replicas": 2, "ddp": {}, "max_activations": MICROBATCHES}
        CheckedTraining(device="cuda", **options).run(STEPS_TO_AGREE + 3)

    on_gpu.run(work, ranks=4)

    assert on_gpu.steps()[-1].follows(all_forwards_first(2), [2])


def test_operations_are_timed_on_the_device_and_not_as_they_are_launched(on_gpu):
    def work(rank):
        training = CheckedTraining(device="cuda")
        if rank == 1:
            training.part.register_forward_hook(lambda *_: torch.cuda._sleep(200_000_000))
        training.run(5)

    on_gpu.run(work, ranks=2)

    first, second = on_gpu.steps()[-1].pipeline.measured.forward_ms
    assert second > max(50, 2 * first)
