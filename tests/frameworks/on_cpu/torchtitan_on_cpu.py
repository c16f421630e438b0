"""torchtitan on a CPU: a device, a small model, text to read, and passes paced as on a GPU.

FORWARD_MS is the pace of a forward pass. A backward pass takes twice as long.
"""

import os
import random
import sys
import time
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import PipelineStage

_FORWARD_S = float(os.environ.get("FORWARD_MS", 0)) / 1000
_stages, _most_held, _step_ended = set(), 0, time.perf_counter()


def _pose_as_an_accelerator():
    os.environ["LOCAL_RANK"] = "0"
    sys.modules["torchtitan.models.moe.kernels"] = MagicMock()  # it imports triton
    torch._utils._get_available_device_type = lambda: "cpu"
    torch.cpu.get_device_name = lambda *_: "cpu"
    torch.cpu.get_device_properties = lambda *_: SimpleNamespace(total_memory=2**30)
    torch.cpu.memory_stats = lambda *_: {}
    torch.cpu.reset_peak_memory_stats = torch.cpu.empty_cache = lambda *_: None

    set_divisor = FSDPModule.set_gradient_divide_factor

    def set_divisor_for_gloo(self, factor):  # gloo cannot scale while it sums
        set_divisor(self, factor)
        self.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = set_divisor_for_gloo

    from torchtitan.distributed import utils

    utils.set_pg_timeouts = lambda **_: None  # it passes a GPU's number to a barrier


def _wait_for_eager_collectives_at_once():
    """torch 2.13 sends a gradient astray if a compiled block's input is still being gathered."""
    from torch.distributed import _functional_collectives as collectives

    collectives._maybe_wrap_tensor = collectives.wait_tensor


def _shrink():
    from datasets import Dataset
    from torchtitan.hf_datasets.text_datasets import DATASETS
    from torchtitan.models.llama3 import llama3_args

    vars(llama3_args["debugmodel"]).update(dim=32, n_layers=4, n_heads=2, vocab_size=16)
    dice = random.Random(0)
    texts = [" ".join(sorted(dice.choices("abcdefgh", k=24))) for _ in range(4000)]
    DATASETS["c4_test"].loader = lambda _: Dataset.from_dict({"text": texts})


def _paced(method, seconds):
    def paced(stage, *args, **kwargs):
        global _most_held
        due = time.perf_counter() + seconds
        result = method(stage, *args, **kwargs)
        _stages.add(stage)
        _most_held = max(_most_held, sum(len(each.fwd_cache) for each in _stages))
        time.sleep(max(0.0, due - time.perf_counter()))
        return result

    return paced


def _print_step(_processor, step, loss, *_, **__):
    """In place of torchtitan's own line, which rounds the loss and has no step time."""
    global _most_held, _step_ended
    began, _step_ended = _step_ended, time.perf_counter()
    ms = (_step_ended - began) * 1000
    sys.stdout.write(f"step {step - 1}  loss {loss!r}  {ms:.1f} ms\nactivations {_most_held}\n")
    sys.stdout.flush()
    _most_held = 0


def _print_validation(_processor, loss, step, **_):
    sys.stdout.write(f"validation {step - 1}  loss {loss!r}\n")


def _report_steps():
    from torchtitan.components.metrics import MetricsProcessor

    MetricsProcessor.log = _print_step
    MetricsProcessor.log_validation = _print_validation


_pose_as_an_accelerator()
if "--compile.enable" in sys.argv:
    _wait_for_eager_collectives_at_once()
_shrink()
_report_steps()
PipelineStage.forward_one_chunk = _paced(PipelineStage.forward_one_chunk, _FORWARD_S)
PipelineStage.backward_one_chunk = _paced(PipelineStage.backward_one_chunk, 2 * _FORWARD_S)
