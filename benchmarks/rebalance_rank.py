"""One rank of bench-rebalance. It sleeps for each sample, in place of a GPU."""

import argparse
import os
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

import paceline_torch

MICROBATCHES, SAMPLES, SAMPLE_MS, WIDTH = 8, 8, 8.0, 32
SLOW_RANK, FAULT_FROM, STEPS = 2, 42, 58


class Log:
    """This rank's step times, gradients and logged losses."""

    def __init__(self, slowness: float) -> None:
        self._slowness = slowness if int(os.environ["RANK"]) == SLOW_RANK else 1
        self.ends: list[float] = []
        self.gradients: list[torch.Tensor] = []
        self.losses: list[float] = []
        self.samples = [0] * STEPS
        register_optimizer_step_pre_hook(self._note)

    def compute(self, samples: int) -> None:
        slowness = self._slowness if len(self.ends) >= FAULT_FROM else 1
        self.samples[len(self.ends)] += samples
        time.sleep(samples * SAMPLE_MS / 1000 * slowness)

    def _note(self, optimizer: Any, *_: object) -> None:
        if isinstance(optimizer, torch.optim.SGD):  # and not accelerate's wrapper
            grads = (w.grad for group in optimizer.param_groups for w in group["params"])
            shards = (getattr(grad, "_local_tensor", grad).flatten() for grad in grads)
            self.gradients.append(torch.cat(list(shards)))
            self.ends.append(time.perf_counter())


def by_hand(parallel: str, log: Log, stock: bool) -> None:
    dist.init_process_group("gloo")
    model: Any = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    model[1].register_forward_pre_hook(lambda _, inputs: log.compute(len(inputs[0])))
    if parallel == "ddp":
        model = DistributedDataParallel(model)
    else:
        shape, names = ((4,), ("shard",)) if parallel == "fsdp" else ((2, 2), ("copy", "shard"))
        fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=names))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())

    def backward(batch: torch.Tensor, weight: float) -> float:
        loss = nn.functional.mse_loss(model(batch), batch.flip(1)) * weight
        loss.backward()
        return loss.item()

    for _ in range(STEPS):
        loaded = torch.randn(MICROBATCHES, SAMPLES, WIDTH)
        if stock:
            with model.no_sync() if parallel == "ddp" else nullcontext():
                loss = sum(backward(batch, 1 / MICROBATCHES) for batch in loaded[:-1])
            log.losses.append(loss + backward(loaded[-1], 1 / MICROBATCHES))
        else:
            microbatches = paceline_torch.balanced(loaded, model)
            log.losses.append(microbatches.total([backward(*each) for each in microbatches]))
        optimizer.step()
        optimizer.zero_grad()


def with_trainer(folder: Path, log: Log, stock: bool) -> None:
    import transformers

    shape = {"n_layer": 1, "n_head": 2, "n_embd": 16, "vocab_size": 32, "n_positions": 8}
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, **dropout))
    model.lm_head.register_forward_pre_hook(lambda _, inputs: log.compute(len(inputs[0])))
    text = torch.randint(32, (4 * STEPS * MICROBATCHES * SAMPLES, 8))
    labels = text.masked_fill(torch.arange(8) > torch.randint(1, 8, (len(text), 1)), -100)
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=SAMPLES,
        gradient_accumulation_steps=MICROBATCHES,
        max_steps=STEPS,
        optim="sgd",
        learning_rate=0.01,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
    )

    class BalancedTrainer(paceline_torch.BalancedTrainerMixin, transformers.Trainer): ...  # type: ignore[misc]

    samples = [{"input_ids": x, "labels": y} for x, y in zip(text, labels, strict=True)]
    kind = transformers.Trainer if stock else BalancedTrainer
    (trainer := kind(model, arguments, train_dataset=samples)).train()
    log.losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("ddp", "fsdp", "hsdp", "trainer"))
    parser.add_argument("slowness", type=float)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--stock", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    log = Log(options.slowness)
    if options.job == "trainer":
        with_trainer(options.folder, log, options.stock)
    else:
        by_hand(options.job, log, options.stock)
    noted = log.ends, log.gradients, log.losses, log.samples
    torch.save(noted, options.folder / f"{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
