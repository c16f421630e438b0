"""Runs torchtitan's own trainer on its CUDA path, with a small model and made-up text.

The arguments are torchtitan's. Rank 0 prints each step's loss in full. To give one GPU a fault:

    FAULTY_RANK=2 FAULT_STEP=20 FAULT_S=1.5

From that step on, that rank's GPU is busy for so many seconds more a step, and its host is not.
"""

import itertools
import os
import random
import runpy

import torch
from datasets import Dataset
from torchtitan.components.metrics import MetricsProcessor
from torchtitan.hf_datasets.text_datasets import DATASETS
from torchtitan.models.llama3 import Transformer, llama3_args

CYCLES_PER_S = 2e9
RANK = int(os.environ["RANK"])


def shrink():
    vars(llama3_args["debugmodel"]).update(dim=32, n_layers=2, n_heads=2, vocab_size=16)
    letters = random.Random(0)
    texts = [" ".join(sorted(letters.choices("abcdefgh", k=24))) for _ in range(4000)]
    DATASETS["c4_test"].loader = lambda _: Dataset.from_dict({"text": texts})


def print_losses():
    """In place of torchtitan's own line, which rounds them."""

    def log(_processor, step, loss, *_, **__):
        if RANK == 0:
            print(f"step {step} has loss {loss!r}", flush=True)

    MetricsProcessor.log = log


def add_fault(first_step, seconds):
    steps = itertools.count()  # a step has one forward pass
    forward = Transformer.forward

    def faulty_forward(*args, **kwargs):
        if next(steps) >= first_step:
            torch.cuda._sleep(int(seconds * CYCLES_PER_S))
        return forward(*args, **kwargs)

    Transformer.forward = faulty_forward


shrink()
print_losses()
if os.environ.get("FAULTY_RANK") == str(RANK):
    add_fault(int(os.environ["FAULT_STEP"]), float(os.environ["FAULT_S"]))
runpy.run_module("torchtitan.train", run_name="__main__")
