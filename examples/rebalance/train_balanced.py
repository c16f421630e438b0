"""Data parallelism with gradient accumulation, whose samples Paceline may move off a slow rank."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import paceline_torch

MICROBATCHES, SAMPLES, WIDTH = 8, 8, 64
SAMPLE_S = 0.005


def stand_in_for_a_gpu(samples: int) -> None:
    """A number in the file `slowdown`, in the temporary folder, multiplies the time."""
    slowdown = Path(tempfile.gettempdir(), "slowdown")
    try:
        time.sleep(samples * SAMPLE_S * float(slowdown.read_text()))
    except (OSError, ValueError):
        time.sleep(samples * SAMPLE_S)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small model on made-up data.")
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps

    dist.init_process_group("gloo")
    model = DistributedDataParallel(nn.Linear(WIDTH, WIDTH))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    torch.manual_seed(dist.get_rank())

    for step in range(steps):
        began, loaded = time.perf_counter(), torch.randn(MICROBATCHES, SAMPLES, WIDTH)
        microbatches, losses = paceline_torch.balanced(loaded, model), []  # the one line
        for inputs, weight in microbatches:
            loss = nn.functional.mse_loss(model(inputs), inputs.flip(1)) * weight
            stand_in_for_a_gpu(len(inputs))
            loss.backward()
            losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
        total, ms = microbatches.total(losses), (time.perf_counter() - began) * 1000
        print(f"step {step}  loss {total:.4f}  {ms:.1f} ms", flush=True)

    del model, microbatches  # if it outlives its gloo group, torch 2.13 can deadlock on the way out
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
