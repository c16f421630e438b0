"""One small model, trained in the usual way of each framework: stacks_job.py STACK STEPS.

It knows nothing of Paceline. Every stack accumulates gradients and clips them, and has two
parameter groups, as Hugging Face's Trainer does. ZeRO steps its optimizer once for each group.
"""

import sys
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WIDTH, ROWS, MICROBATCHES = 16, 4, 2


class FeedForward(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH), nn.Tanh())


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(*(FeedForward() for _ in range(3)))


def make_optimizer(model):
    weights = list(model.named_parameters())
    matrices = [weight for name, weight in weights if name.endswith("weight")]
    biases = [weight for name, weight in weights if name.endswith("bias")]
    return torch.optim.AdamW([{"params": matrices}, {"params": biases, "weight_decay": 0.0}])


def make_loader(is_sharded):
    inputs = torch.randn(1024, WIDTH, generator=torch.Generator().manual_seed(0))
    samples = TensorDataset(inputs, inputs.flip(1).tanh())
    sampler = DistributedSampler(samples, shuffle=False) if is_sharded else None
    return DataLoader(samples, ROWS, sampler=sampler)


def train_with_lightning(steps):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model()

        def training_step(self, batch, _):
            inputs, targets = batch
            loss = mse_loss(self.model(inputs), targets)
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return make_optimizer(self)

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=steps,
        accumulate_grad_batches=MICROBATCHES,
        gradient_clip_val=1.0,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), make_loader(is_sharded=False))


def train_with_accelerate(steps):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=MICROBATCHES)
    model = make_model()
    model, optimizer, loader = accelerator.prepare(
        model, make_optimizer(model), make_loader(is_sharded=False)
    )
    assert isinstance(model, nn.parallel.DistributedDataParallel)
    for _, (inputs, targets) in zip(range(steps * MICROBATCHES), loader, strict=False):
        with accelerator.accumulate(model):
            accelerator.backward(mse_loss(model(inputs), targets))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def train_with_fsdp1(steps):
    from torch.distributed.fsdp import FullyShardedDataParallel

    dist.init_process_group("gloo")
    shard = partial(FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=True)
    model = shard(nn.Sequential(*map(shard, make_model())))
    optimizer, batches = make_optimizer(model), iter(make_loader(is_sharded=True))
    for _ in range(steps):
        for _ in range(MICROBATCHES):
            inputs, targets = next(batches)
            mse_loss(model(inputs), targets).backward()
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()


def train_with_zero(stage, steps):
    import deepspeed

    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "gradient_accumulation_steps": MICROBATCHES,
        "gradient_clipping": 1.0,
        "zero_allow_untested_optimizer": True,
        # By default each bucket takes 2 GB.
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
            "stage3_param_persistence_threshold": 0,
        },
    }
    model = make_model()
    engine, *_ = deepspeed.initialize(model=model, optimizer=make_optimizer(model), config=config)
    batches = iter(make_loader(is_sharded=True))
    for _ in range(steps * MICROBATCHES):
        inputs, targets = next(batches)
        engine.backward(mse_loss(engine(inputs), targets))
        engine.step()
    assert engine.global_steps == steps


STACKS = {
    "Lightning": train_with_lightning,
    "Accelerate": train_with_accelerate,
    "FSDP1": train_with_fsdp1,
    **{f"ZeRO-{stage}": partial(train_with_zero, stage) for stage in (1, 2, 3)},
}

if __name__ == "__main__":
    STACKS[sys.argv[1]](int(sys.argv[2]))
    dist.barrier()
    dist.destroy_process_group()
