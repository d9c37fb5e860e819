"""OpenRLHF's own weight sync from two trainer ranks to one engine, under Ray on the CPU.

The engine is one actor that holds OpenRLHF's WorkerWrap, where the real one passes each call on to vLLM's workers.
"""

import argparse
import itertools
import os
import time
from functools import partial
from types import SimpleNamespace as Settings

import absent
import ray
import torch
import torch.distributed as dist


def new_model():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))


class GlooLink:
    """In place of vLLM's NCCL communicator. Like it, this is none of the groups that torch keeps track of."""

    def __init__(self, address, port, rank, size, device):
        self.group = dist.ProcessGroupGloo(dist.TCPStore(address, port, size, is_master=rank == 0), rank, size)

    def broadcast(self, tensor, src, stream):
        self.group.broadcast(tensor, src).wait()


def do_without_cuda():
    from openrlhf.utils import distributed_util

    distributed_util.stateless_init_process_group = GlooLink
    torch.cuda.synchronize = torch.cuda.current_stream = torch.cuda.current_device = lambda: None


@ray.remote
class Policy:
    def __init__(self, rank, engine):
        import deepspeed  # noqa: F401  It looks for the packages below, so it comes first.
        import transformers.trainer  # noqa: F401

        absent.pretend("vllm", "flash_attn")
        do_without_cuda()
        from openrlhf.trainer.ray.ppo_actor import ActorPPOTrainer

        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500", RANK=str(rank), WORLD_SIZE="2")  # as it does
        dist.init_process_group("gloo")
        print(f"policy rank {rank}: pid {os.getpid()}", flush=True)
        # Without its __init__, which sets up the loss and the replay buffer: only what the sync reads.
        self.trainer = trainer = object.__new__(ActorPPOTrainer)
        vllm = Settings(num_engines=1, tensor_parallel_size=1, sync_with_ray=False)
        trainer.strategy = Settings(args=Settings(vllm=vllm, ds=Settings(zero_stage=2, tensor_parallel_size=1)))
        trainer.actor = Settings(model=Settings(module=new_model()))
        trainer.vllm_engines, trainer.use_cuda_ipc = [engine], False

    def join(self):
        if dist.get_rank() == 0:
            self.trainer._init_vllm_sync_group("gloo")
        dist.barrier()

    def broadcast_to_vllm(self):
        self.trainer.broadcast_to_vllm()


@ray.remote
class Engine:
    def __init__(self):
        import transformers  # noqa: F401

        absent.pretend("vllm")
        do_without_cuda()
        from openrlhf.trainer.ray.vllm_worker_wrap import WorkerWrap

        torch.empty = partial(empty_on_the_cpu, torch.empty)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        print(f"engine: pid {os.getpid()}", flush=True)
        self.worker, self.model, self.fault = WorkerWrap(), new_model(), None
        self.worker.model_config, self.worker.model_runner = Settings(dtype=torch.float32), Settings(model=self)
        self.worker.device = torch.device("cpu")

    def init_process_group(self, *args, **kwargs):
        self.worker.init_process_group(*args, **kwargs)

    def update_weight(self, *args, **kwargs):
        self.worker.update_weight(*args, **kwargs)

    def load_weights(self, weights):
        if self.fault == "receiver":
            print("the engine is stuck: receiver", flush=True)
            time.sleep(3600)  # receiver
        self.model.load_state_dict(dict(weights), strict=False)

    def generate(self, fault):
        self.fault = fault
        if fault == "busy":
            print("the engine is stuck: busy", flush=True)
            time.sleep(3600)  # busy


def empty_on_the_cpu(empty, *args, device=None, **kwargs):
    return empty(*args, device="cpu" if device == "cuda" else device, **kwargs)


parser = argparse.ArgumentParser()
parser.add_argument("case", choices=["healthy", "receiver", "busy"])
case = parser.parse_args().case
print(f"driver: pid {os.getpid()}", flush=True)
ray.init(num_cpus=3, include_dashboard=False, object_store_memory=10**8)
engine = Engine.remote()
policies = [Policy.remote(rank, engine) for rank in range(2)]
ray.get([policy.join.remote() for policy in policies])
for step in itertools.count():
    engine.generate.remote(case if step == 2 else None)  # not waited for, as in asynchronous training
    ray.get([policy.broadcast_to_vllm.remote() for policy in policies])
    print(f"step {step} done", flush=True)
    time.sleep(0.1)
