"""A paced pipeline that dies if a gradient differs from one process's, or if it passes its cap."""

import argparse
import itertools
import logging
import time
import weakref

import torch.distributed as dist

import ranks
from pacing import PacedStage

CAP = 8

parser = argparse.ArgumentParser()
parser.add_argument("--replicas", type=int, default=1)
parser.add_argument("--rows", type=int, default=2)
options = parser.parse_args()
logging.basicConfig(format="%(name)s: %(message)s")
logging.getLogger("paceline").setLevel(logging.INFO)

dist.init_process_group("gloo")
ranks.MICROBATCHES = 12
training = ranks.CheckedTraining(
    stage_class=PacedStage, replicas=options.replicas, ddp={}, max_activations=CAP
)
alive = []


def count_activations(_module, _inputs, hidden):
    alive[:] = [storage for storage in alive if storage() is not None] + [
        weakref.ref(hidden.untyped_storage())
    ]
    assert len(alive) <= CAP


training.part[1].register_forward_hook(count_activations)
for step in itertools.count():
    began = time.perf_counter()
    training.run(1, options.rows)
    print(f"step {step}  loss checked  {(time.perf_counter() - began) * 1000:.1f} ms", flush=True)
