"""One small model under each kind of parallelism: parallel_job.py FRAMEWORK.

It knows nothing of Paceline. Each framework makes its own process groups and collectives.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

ROWS, MICROBATCHES = 8, 2
LEARNING_RATE = 0.1


class Training(NamedTuple):
    step: Callable[[torch.Tensor], float]
    """Trains on one batch, and returns the loss."""
    weights: Callable[[], list[torch.Tensor]]
    """The weights, or the shards of them, that this rank holds."""


def device():
    return torch.device("cuda", 0) if dist.get_backend() == "nccl" else torch.device("cpu")


def make_model(width):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width)).to(device())


def make_batches(width):
    generator = torch.Generator().manual_seed(dist.get_rank())
    while True:
        yield torch.randn(ROWS, width, generator=generator).to(device())


def reversal_loss(model, batch):
    return mse_loss(model(batch), batch.flip(1))


def local_weights(model):
    return [getattr(weight, "_local_tensor", weight) for weight in model.parameters()]


def plain_loop(model):
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, foreach=False)

    def step(batch):
        optimizer.zero_grad()
        loss = reversal_loss(model, batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    return Training(step, partial(local_weights, model))


def ddp(width):
    return plain_loop(DistributedDataParallel(make_model(width)))


def hooked_ddp(width):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    model = DistributedDataParallel(make_model(width))
    model.register_comm_hook(None, fp16_compress_hook)
    return plain_loop(model)


def fsdp1(width):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return plain_loop(FullyShardedDataParallel(make_model(width), device_id=device()))


def fsdp2(width, replicas=1):
    from torch.distributed.fsdp import fully_shard

    shape = replicas, dist.get_world_size() // replicas
    mesh = init_device_mesh(device().type, shape, mesh_dim_names=("replicate", "shard"))
    model = make_model(width)
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh if replicas > 1 else mesh["shard"])
    return plain_loop(model)


def compiled_tensor_parallel(width, shards_rows=True, backend="inductor"):
    """Its collectives are functional ones, inside the code that the compiler has generated."""
    from torch.distributed.tensor import Replicate, Shard, parallel

    rows = Shard(0) if shards_rows else Replicate()
    styles = {
        "0": parallel.ColwiseParallel(input_layouts=rows),
        "2": parallel.RowwiseParallel(output_layouts=rows),
    }
    mesh = init_device_mesh(device().type, (dist.get_world_size(),))
    model = parallel.parallelize_module(make_model(width), mesh, styles)
    return plain_loop(torch.compile(model, fullgraph=True, backend=backend))


def pipeline(width, replicas=1):
    """Two stages under torch's 1F1B, each of them sharded by FSDP2, as in torchtitan."""
    from torch.distributed import pipelining
    from torch.distributed.fsdp import fully_shard

    shape = replicas, dist.get_world_size() // 2 // replicas, 2
    mesh = init_device_mesh(device().type, shape, mesh_dim_names=("replicate", "shard", "stages"))
    data = mesh["replicate", "shard"] if replicas > 1 else mesh["shard"]
    model = fully_shard(make_model(width), mesh=data)
    index, group = mesh.get_local_rank("stages"), mesh.get_group("stages")
    stage = pipelining.PipelineStage(model, index, 2, device(), group=group)
    schedule = pipelining.Schedule1F1B(stage, MICROBATCHES, loss_fn=mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, foreach=False)

    def step(batch):
        optimizer.zero_grad()
        losses = []
        if stage.is_first:
            schedule.step(batch)
        else:
            schedule.step(target=batch, losses=losses)
        optimizer.step()
        return sum(loss.item() for loss in losses)

    return Training(step, partial(local_weights, model))


def zero(width, stage):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "zero_allow_untested_optimizer": True,
        # By default each bucket takes 2 GB.
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 4 * width**2,
            "allgather_bucket_size": 4 * width**2,
            "stage3_param_persistence_threshold": 0,
        },
    }
    model = make_model(width)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step(batch):
        loss = reversal_loss(engine, batch)
        engine.backward(loss)
        engine.step()
        return loss.item()

    return Training(step, lambda: [getattr(w, "ds_tensor", w) for w in model.parameters()])


def megatron(width, distributed_optimizer=False):
    from megatron.core import distributed, parallel_state
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel()
    module = make_model(width)
    module.config = TransformerConfig(num_layers=1, hidden_size=width, num_attention_heads=1)
    sharding = {"use_distributed_optimizer": distributed_optimizer}
    options = distributed.DistributedDataParallelConfig(**sharding)
    model = distributed.DistributedDataParallel(module.config, options, module)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.001, **sharding), [model])

    def step(batch):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        loss = reversal_loss(model, batch)
        loss.backward()
        distributed.finalize_model_grads([model])
        optimizer.step()
        return loss.item()

    return Training(step, partial(local_weights, model))


FRAMEWORKS = {
    "ddp": ddp,
    "hooked-ddp": hooked_ddp,
    "fsdp1": fsdp1,
    "fsdp2": fsdp2,
    "hsdp": partial(fsdp2, replicas=2),
    "compiled-tensor-parallel": compiled_tensor_parallel,
    "pipeline": pipeline,
    "zero-1": partial(zero, stage=1),
    "zero-2": partial(zero, stage=2),
    "zero-3": partial(zero, stage=3),
    "megatron": megatron,
    "megatron-distributed-optimizer": partial(megatron, distributed_optimizer=True),
}


def main():
    parser = argparse.ArgumentParser(description="Learn to reverse a vector.")
    parser.add_argument("framework", choices=FRAMEWORKS)
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--compute-ms", type=float, default=50, help="In place of a GPU.")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    training = FRAMEWORKS[options.framework](options.width)
    batches = make_batches(options.width)
    for step in itertools.count():
        began = time.perf_counter()
        time.sleep(options.compute_ms / 1000)
        loss = training.step(next(batches))
        ms = 1000 * (time.perf_counter() - began)
        print(f"step {step}  loss {loss:.4f}  {ms:.1f} ms", flush=True)


if __name__ == "__main__":
    main()
