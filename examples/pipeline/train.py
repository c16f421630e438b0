"""A pipeline with one stage a process. Run it with `torchrun`, in a TrainingJob or anywhere else.

It is plain torch, and knows nothing of Paceline.
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import Schedule1F1B

from pacing import PacedStage

MICROBATCHES = 12
BATCH = 4 * MICROBATCHES
WIDTH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small pipeline on made-up data.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--operation-ms", type=float, default=20, help="the pace of a stage")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    rank, stages = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    optimizer = torch.optim.Adam(layers.parameters(), lr=2e-3)
    # With a real model, use torch.distributed.pipelining.PipelineStage here.
    stage = PacedStage(layers, rank, stages, torch.device("cpu"))
    stage.operation_ms = options.operation_ms
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=nn.MSELoss())

    data = torch.Generator().manual_seed(0)
    last_step_ended = time.perf_counter()
    for step in range(options.steps):
        inputs = torch.randn(BATCH, WIDTH, generator=data)
        losses: list[torch.Tensor] = []
        optimizer.zero_grad()
        if stage.is_first:
            schedule.step(inputs)
        elif stage.is_last:
            schedule.step(target=inputs.flip(1), losses=losses)
        else:
            schedule.step()
        optimizer.step()

        now = time.perf_counter()
        if stage.is_last:
            loss, ms = torch.stack(losses).mean().item(), (now - last_step_ended) * 1000
            print(f"step {step}  loss {loss:.4f}  {ms:.1f} ms", flush=True)
        last_step_ended = now

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
