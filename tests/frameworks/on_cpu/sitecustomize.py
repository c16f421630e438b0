"""Lets a framework that assumes a GPU run on a CPU, with none of its files changed.

ON_CPU names the framework, or is "torch" for one that needs no help. This is also the job's own
sitecustomize, which Paceline's must run.
"""

import atexit
import collections
import hashlib
import importlib
import os
import sys
import time


def print_weights_at_exit():
    """A digest of every bit of this rank's weights, for comparing one run with another."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    weights = {}

    def note(optimizer, *_):
        weights.update((id(w), w) for group in optimizer.param_groups for w in group["params"])

    def report():
        shards = (getattr(w, "_local_tensor", w).detach().numpy() for w in weights.values())
        digest = hashlib.sha256(b"".join(shard.tobytes() for shard in shards)).hexdigest()
        sys.stdout.write(f"rank {os.environ['RANK']} has {len(weights)} weights {digest}\n")

    register_optimizer_step_post_hook(note)
    atexit.register(report)


def slow_down_each_rank_in_turn(healthy_steps, slow_steps):
    """Each feed-forward block takes 10 ms, and four times that on the rank whose turn it is."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def count(optimizer, *_):
        steps[optimizer] += 1

    def pause(module, *_):
        if type(module).__name__ in ("GPT2MLP", "FeedForward", "Stage"):
            turn, step = divmod(max(steps.values(), default=0), healthy_steps + slow_steps)
            time.sleep(0.04 if turn == int(os.environ["RANK"]) and step >= healthy_steps else 0.01)

    steps = collections.Counter()
    register_optimizer_step_post_hook(count)
    torch.nn.modules.module.register_module_forward_pre_hook(pause)


# torchrun itself has no LOCAL_RANK, and a rank's helpers inherit no ON_CPU.
if "LOCAL_RANK" in os.environ and (framework := os.environ.pop("ON_CPU", None)):
    if framework != "torch":
        importlib.import_module(f"{framework}_on_cpu")
    print_weights_at_exit()
    if "SLOW_STEPS" in os.environ:
        slow_down_each_rank_in_turn(int(os.environ["HEALTHY_STEPS"]), int(os.environ["SLOW_STEPS"]))
