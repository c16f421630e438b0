"""Data parallelism that saves a checkpoint when Paceline asks, and resumes from it."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import paceline_torch

BATCH, WIDTH = 32, 64


def stand_in_for_a_gpu(seconds: float) -> None:
    """A number in the file `slowdown`, in the temporary folder, multiplies the time."""
    try:
        slowdown = float(Path(tempfile.gettempdir(), "slowdown").read_text())
    except (OSError, ValueError):
        slowdown = 1.0
    time.sleep(seconds * slowdown)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small model on made-up data.")
    parser.add_argument("--folder", type=Path, required=True, help="one that all nodes share")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--compute-ms", type=float, default=200, help="the pace of a step")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    model = DistributedDataParallel(layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    file, step = options.folder / "latest.pt", 0
    if file.exists():
        saved = torch.load(file)
        layers.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"] + 1

    def save() -> None:
        if dist.get_rank() == 0:
            state = {"model": layers.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"step": step}, file.with_suffix(".draft"))
            file.with_suffix(".draft").replace(file)

    paceline_torch.observe(optimizer, checkpoint=save)  # the one line

    while step < options.steps:
        data = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
        began, inputs = time.perf_counter(), torch.randn(BATCH, WIDTH, generator=data)
        loss = nn.functional.mse_loss(model(inputs), inputs.flip(1))
        stand_in_for_a_gpu(options.compute_ms / 1000)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ms = (time.perf_counter() - began) * 1000
        print(f"step {step}  loss {loss.item():.6f}  {ms:.1f} ms", flush=True)
        step += 1

    del model  # if it outlives its gloo group, torch 2.13 can deadlock on the way out
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
