"""megatron-core's own pipeline schedule, DDP and optimizers, around a stage that needs no GPU."""

import sys

import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.enums import ModelType
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import nn

WIDTH, LENGTH, ROWS = 16, 4, 2


class Stage(MegatronModule):
    model_type = ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = False

    def __init__(self, config):
        super().__init__(config)
        self.pre_process = parallel_state.is_pipeline_first_stage()
        self.post_process = parallel_state.is_pipeline_last_stage()
        self.dense, self.expert = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        # An expert's weights get an optimizer of their own, so that two are chained, as under MoE.
        for weight in self.expert.parameters():
            weight.allreduce = False

    def set_input_tensor(self, tensors):
        (self.received,) = tensors

    def forward(self, batch):
        return self.expert(self.dense(batch if self.pre_process else self.received).tanh())


def forward_step(_batches, model):
    def loss_of(output):
        return output.square().mean(), {}

    return model(torch.randn(LENGTH, ROWS, WIDTH)), loss_of


torch.distributed.init_process_group("gloo")
parallel_state.initialize_model_parallel(pipeline_model_parallel_size=2)
torch.manual_seed(0)
config = TransformerConfig(
    num_layers=2,
    hidden_size=WIDTH,
    num_attention_heads=2,
    pipeline_model_parallel_size=2,
    pipeline_dtype=torch.float32,
    use_cpu_initialization=True,
    batch_p2p_comm=False,
    finalize_model_grads_func=finalize_model_grads,
)
model = DistributedDataParallel(config, DistributedDataParallelConfig(), Stage(config))
optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.01, clip_grad=0.0), [model])
assert len(optimizer.chained_optimizers) == 2

for _ in range(int(sys.argv[1])):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=None,
        model=[model],
        num_microbatches=4,
        seq_length=LENGTH,
        micro_batch_size=ROWS,
        forward_only=False,
    )
    optimizer.step()
torch.distributed.destroy_process_group()
