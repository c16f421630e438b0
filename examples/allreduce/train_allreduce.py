"""Data parallelism that is all communication: 4 MiB of gradients a step. Plain torch."""

import argparse
import time

import torch
import torch.distributed as dist

PARAMETERS = 2**20
LEARNING_RATE = 0.01
COMPUTE_S = 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description="Find the mean of the ranks' data, by descent.")
    parser.add_argument("--steps", type=int, default=20_000)
    steps = parser.parse_args().steps

    dist.init_process_group("gloo")
    data = torch.randn(PARAMETERS, generator=torch.Generator().manual_seed(dist.get_rank()))
    weights = torch.full_like(data, 1.0)
    for step in range(steps):
        began, gradient = time.perf_counter(), weights - data
        loss = gradient.dot(gradient) / PARAMETERS
        time.sleep(COMPUTE_S)  # in place of a GPU
        dist.all_reduce(gradient)
        weights.sub_(gradient, alpha=LEARNING_RATE / dist.get_world_size())
        ms = (time.perf_counter() - began) * 1000
        print(f"step {step}  loss {loss:.4f}  {ms:.1f} ms", flush=True)

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
