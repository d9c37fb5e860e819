"""Megatron-Core's groups, parallel layers and 1F1B schedule on 8 ranks: pp 2, dp 2, tp 2. Step 3 has the flaw."""

import itertools
import os
import sys
import time

import on_the_cpu  # noqa: F401
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig

SHAPE = (4, 2, 8)


class Stage(torch.nn.Module):
    model_type = ModelType.encoder_or_decoder

    def __init__(self, config):
        super().__init__()
        shared = {"config": config, "init_method": config.init_method, "bias": False, "skip_bias_add": True}
        self.config, self.trouble = config, None
        self.wide = ColumnParallelLinear(8, 16, **shared)
        self.narrow = RowParallelLinear(16, 8, input_is_parallel=True, **shared)

    def set_input_tensor(self, tensors):
        (self.received,) = tensors

    def forward(self, batch):
        if self.trouble == "sleep":
            time.sleep(3600)  # sleeps
        while self.trouble == "slow" and not os.path.exists("go on"):
            torch.ones(200, 200).matrix_exp()
        hidden, _ = self.wide(batch if self.received is None else self.received)
        return self.narrow(hidden.relu())[0]


def forward_step(batches, stage):
    return stage(next(batches)), lambda output: (output.square().mean(), output.detach().mean())


def main(rank, flaw):
    os.environ.update(RANK=str(rank), WORLD_SIZE="8")
    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2, pipeline_model_parallel_size=2)
    sizes = {"num_layers": 2, "hidden_size": 8, "num_attention_heads": 2, "pipeline_dtype": torch.float32}
    layout = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
    stage = Stage(TransformerConfig(**sizes, **layout, use_cpu_initialization=True, batch_p2p_sync=False))
    optimizer = torch.optim.SGD(stage.parameters(), lr=0.05)
    batches = itertools.repeat(torch.randn(SHAPE))
    for step in range(6):
        os.write(1, f"rank {rank}: step {step}\n".encode())
        stage.trouble = flaw if step == 3 and (rank == 5 or (flaw == "slow" and rank >= 4)) else None
        losses = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=batches,
            model=stage,
            num_microbatches=4,
            seq_length=SHAPE[0],
            micro_batch_size=SHAPE[1],
        )
        for weight in stage.parameters():
            dist.all_reduce(weight.grad, group=parallel_state.get_data_parallel_group())
        optimizer.step()
        optimizer.zero_grad()
        if parallel_state.is_pipeline_last_stage() and flaw == "world" and step == 3:  # reports
            dist.all_reduce(sum(losses))
    dist.barrier()
    os.write(1, f"rank {rank}: finished\n".encode())
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked, so that the imports are done once.
    torch.multiprocessing.start_processes(main, (sys.argv[1],), 8, start_method="fork")
