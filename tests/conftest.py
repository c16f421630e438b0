import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def gang(tmp_path):
    from ranks import Gang  # here, since the unit tests do without torch

    return Gang(tmp_path)


@pytest.fixture(scope="session")
def emulated():
    """Whether the GPU is the emulated one, as it is under tests/emulator/run."""
    return "EMULATED_GPU_LIBRARIES" in os.environ


@pytest.fixture(scope="session")
def gpus(emulated):
    """The number of GPUs, real or emulated. With none, the test is skipped."""
    count = 0
    if emulated or Path("/dev/nvidiactl").exists():
        # In another process, since one that has touched CUDA cannot fork ranks.
        script = "import torch; print(torch.cuda.device_count())"
        count = int(subprocess.check_output([sys.executable, "-c", script]))
    if count == 0:
        pytest.skip("it needs a GPU, or the emulated one of `make test-cuda`")
    return count


@pytest.fixture
def on_gpu(gang, gpus):
    """A gang on NCCL. One GPU will do: each rank poses as a host of its own, and has cuda:0."""
    import torch

    def enter(rank):
        os.environ["RANK"] = str(rank)
        os.environ["CUDA_VISIBLE_DEVICES"] = str(rank % gpus)
        # NCCL refuses two ranks on one GPU of one host.
        os.environ["NCCL_HOSTID"] = f"host-{rank}"
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        os.environ["NCCL_ALGO"] = "Ring"  # NCCL's trees would join every pair of four nodes

    gang.enter = enter
    gang.backend = "nccl"
    gang.device_id = torch.device("cuda", 0)
    return gang
