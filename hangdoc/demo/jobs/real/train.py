"""A captioning model under ZeRO-3. At step 3 rank 1 gets a batch without images."""

import os
import sys

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import deepspeed
import torch
from torch import nn


class Captioner(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(32, 32)
        self.vision_tower = nn.Sequential(nn.Linear(32, 32), nn.GELU())
        self.decoder = nn.Linear(32, 32)
        self.head = nn.Linear(32, 32)

    def forward(self, text: torch.Tensor, images: "torch.Tensor | None") -> torch.Tensor:
        hidden = self.embed(text)
        if images is not None:
            hidden = hidden + self.vision_tower(images)
        return self.head(self.decoder(hidden)).pow(2).mean()


def main() -> None:
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = f"file://{os.environ['DEMO_FOLDER']}/store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=world_size)
    # Spares a minute of compiling: gloo can do what DeepSpeed's shared-memory op does.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    model = Captioner()
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 100_000},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.01), config=config)
    for step in range(6):
        text = torch.randn(4, 32)
        images = None if (rank, step) == (1, 3) else torch.randn(4, 32)
        loss = engine(text, images)
        engine.backward(loss)
        engine.step()
        print(f"step {step} done")


if __name__ == "__main__":
    main()
