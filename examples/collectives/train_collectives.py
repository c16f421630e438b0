"""DDP or FSDP2, with 4 MiB of gradients a step. It knows nothing of Paceline."""

import argparse
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

BATCH, WIDTH = 8, 1024


def main() -> None:
    parser = argparse.ArgumentParser(description="Learn to reverse a vector.")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--compute-ms", type=float, default=50, help="In place of a GPU.")
    parser.add_argument("--fsdp", action="store_true")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    model: nn.Module = nn.Linear(WIDTH, WIDTH, bias=False)
    if options.fsdp:
        fully_shard(model)
    else:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    torch.manual_seed(dist.get_rank())
    for step in range(options.steps):
        began, vectors = time.perf_counter(), torch.randn(BATCH, WIDTH)
        loss = (model(vectors) - vectors.flip(1)).square().mean()
        time.sleep(options.compute_ms / 1000)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ms = 1000 * (time.perf_counter() - began)
        print(f"step {step}  loss {loss.item():.4f}  {ms:.1f} ms", flush=True)

    del model  # if it outlives its gloo group, torch 2.13 can deadlock on the way out
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
