"""verl's own bucketed weight transfer through shared memory, between two Ray actors on the CPU."""

import argparse
import importlib.util
import itertools
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import ray
import torch


def transfer_module():
    """Loaded by its path, since the package around it insists on vLLM."""
    name = "verl.workers.rollout.vllm_rollout.bucketed_weight_transfer"
    root = Path(importlib.util.find_spec("verl").origin).parents[1]
    spec = importlib.util.spec_from_file_location(name, root / f"{name.replace('.', '/')}.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # verl has no CPU platform, and would call torch.cuda.
    module.get_torch_device = lambda: SimpleNamespace(synchronize=lambda: None, empty_cache=lambda: None)
    module.is_support_ipc = lambda: False
    return module


@ray.remote
class Trainer:
    def __init__(self, address, rollout):
        self.transfer, self.address, self.rollout = transfer_module(), address, rollout
        self.weights = {f"layers.{index}.weight": torch.ones(400, 400) for index in range(3)}  # a bucket each
        print(f"trainer: pid {os.getpid()}", flush=True)

    async def update_weights(self, fault):
        replies = []
        if fault != "uncalled":  # uncalled
            replies.append(self.rollout.update_weights_from_ipc.remote(fault))
        else:
            print("the receiver is not called", flush=True)
        sender = self.transfer.BucketedWeightSender(self.address, bucket_size_mb=1, use_shm=True)
        await sender.async_send_weights(self.gather(fault))
        for reply in replies:
            await reply

    def gather(self, fault):
        for index, item in enumerate(self.weights.items()):
            if fault == "sender" and index == 2:
                print("the sender is stuck", flush=True)
                time.sleep(3600)  # sender
            yield item


@ray.remote
class Rollout:
    def __init__(self, address):
        self.transfer, self.address, self.weights = transfer_module(), address, {}
        print(f"rollout: pid {os.getpid()}", flush=True)

    def update_weights_from_ipc(self, fault):
        def load_bucket(weights, is_last):
            if fault == "receiver":
                print("the receiver is stuck", flush=True)
                time.sleep(3600)  # receiver
            self.weights.update((name, weight.clone()) for name, weight in weights)

        receiver = self.transfer.BucketedWeightReceiver(self.address, torch.device("cpu"), use_shm=True)
        receiver.receive_weights(load_bucket)


parser = argparse.ArgumentParser()
parser.add_argument("case", choices=["healthy", "receiver", "uncalled", "sender"])
case = parser.parse_args().case
print(f"driver: pid {os.getpid()}", flush=True)
ray.init(num_cpus=2, include_dashboard=False, object_store_memory=10**8)
address = f"ipc://{Path.cwd()}/weights.sock"
trainer = Trainer.remote(address, Rollout.remote(address))
for step in itertools.count():
    ray.get(trainer.update_weights.remote(case if step == 2 else None))
    print(f"step {step} done", flush=True)
    time.sleep(0.1)
