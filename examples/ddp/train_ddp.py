"""Plain data parallelism. It knows nothing of Paceline."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

BATCH, WIDTH = 32, 256
COMPUTE_S = 0.2


def stand_in_for_a_gpu() -> None:
    """A number in the file `slowdown`, in the temporary folder, multiplies the time."""
    try:
        slowdown = float(Path(tempfile.gettempdir(), "slowdown").read_text())
    except (OSError, ValueError):
        slowdown = 1.0
    time.sleep(COMPUTE_S * slowdown)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small model on made-up data.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--slow-rank", type=int, help="It takes twice as long from step 15.")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    model = DistributedDataParallel(layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    data = torch.Generator().manual_seed(dist.get_rank())
    for step in range(options.steps):
        began, inputs = time.perf_counter(), torch.randn(BATCH, WIDTH, generator=data)
        loss = nn.functional.mse_loss(model(inputs), inputs.flip(1))
        stand_in_for_a_gpu()
        if dist.get_rank() == options.slow_rank and step >= 15:
            stand_in_for_a_gpu()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ms = (time.perf_counter() - began) * 1000
        print(f"step {step}  loss {loss.item():.4f}  {ms:.1f} ms", flush=True)

    del model  # if it outlives its gloo group, torch 2.13 can deadlock on the way out
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
