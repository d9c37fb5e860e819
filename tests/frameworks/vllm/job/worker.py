"""A vLLM worker that needs none of vLLM's kernels. Its tokens are random, and its all-reduce is real.

JOB_FAULT names a function of faults.py, or `mismatch`. Worker 1 meets it in a step, or where JOB_FAULT_IN=sync says.
"""

import math
import os
import random
import time

import faults
import link
import numpy as np
import torch
from vllm.distributed import ensure_model_parallel_initialized, get_tp_group, init_distributed_environment
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

CUDA = os.environ.get("JOB_DEVICE") == "cuda"
STEP_SECONDS = float(os.environ.get("JOB_STEP_SECONDS", "0.02"))
LOAD_SECONDS = float(os.environ.get("JOB_LOAD_SECONDS", "0"))
FAULT = os.environ.get("JOB_FAULT")
FAULT_IN = os.environ.get("JOB_FAULT_IN", "step")
FAULT_AT = 20 if FAULT_IN == "step" else 2


class Model(torch.nn.Module):
    def __init__(self, rank, device):
        super().__init__()
        self.rank, self.device = rank, device
        self.steps = self.syncs = 0
        self.weights = {}
        self.nccl = PyNcclCommunicator(get_tp_group().cpu_group, device) if CUDA else None
        if CUDA and self.nccl.disabled:
            raise RuntimeError("vLLM could not set up NCCL: try VLLM_NCCL_SO_PATH")

    def due(self, place, count):
        if not FAULT or (self.rank, place, count) != (1, FAULT_IN, FAULT_AT):
            return False
        print(f"fault: {FAULT} on rank {self.rank} in {place} {count}", flush=True)
        return True

    def forward(self, tokens):
        self.steps += 1
        hidden = torch.ones(tokens, 32, device=self.device)
        time.sleep(STEP_SECONDS)
        if self.due("step", self.steps):
            if FAULT == "mismatch":
                return self.all_gather(hidden)  # differs
            getattr(faults, FAULT)()
        return self.all_reduce(hidden)

    def all_reduce(self, hidden):
        return self.nccl.all_reduce(hidden) if CUDA else get_tp_group().all_reduce(hidden)

    def all_gather(self, hidden):
        if not CUDA:
            return get_tp_group().all_gather(hidden, dim=0)
        gathered = hidden.repeat(self.nccl.world_size, 1)
        self.nccl.all_gather(gathered, hidden)
        return gathered

    def load_weights(self, weights):
        for name, weight in weights:
            if name.endswith("layers.0.mlp.up_proj.weight") and self.due("sync", self.syncs):
                getattr(faults, FAULT)()
            self.weights[name] = weight.clone()


class Worker(WorkerBase):
    def init_device(self):
        self.device = torch.device("cpu")
        if CUDA:
            self.device = torch.device("cuda", self.local_rank % torch.cuda.device_count())
            if torch.cuda.device_count() < self.parallel_config.world_size:
                os.environ["NCCL_HOSTID"] = f"worker{self.rank}"  # NCCL refuses two ranks on a GPU of one host
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(torch.cuda.Stream())  # else vLLM's CPU platform gives NCCL a placeholder
        parallel = self.parallel_config
        init_distributed_environment(
            parallel.world_size, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        ensure_model_parallel_initialized(parallel.tensor_parallel_size, 1)

    def load_model(self, **kwargs):
        for shard in range(math.ceil(LOAD_SECONDS)):
            print(f"loading shard {shard}", flush=True)
            time.sleep(1)
        self.model = Model(self.rank, self.device)
        self.random = random.Random(0)
        if config := self.vllm_config.weight_transfer_config:
            if not CUDA:
                link.install()
            self.transfer = WeightTransferEngineFactory.create_engine(config, self.vllm_config, self.device, self.model)

    def execute_model(self, scheduler_output):
        ids = list(scheduler_output.num_scheduled_tokens)
        if not ids:
            return ModelRunnerOutput(req_ids=[])
        self.model(scheduler_output.total_num_scheduled_tokens).cpu()
        tokens = [[self.random.randrange(3, self.vocab_size)] for _ in ids]
        logprobs = np.full((len(ids), 1), -math.log(self.vocab_size), dtype=np.float32)
        ranks = np.ones(len(ids), dtype=np.int32)
        return ModelRunnerOutput(ids, tokens, LogprobsLists(np.array(tokens), logprobs, ranks))

    def init_weight_transfer_engine(self, init_info):
        self.transfer.init_transfer_engine(self.transfer.parse_init_info(init_info))

    def start_weight_update(self):
        self.model.syncs += 1

    def update_weights(self, update_info):
        self.transfer.update_weights(update_info)

    def finish_weight_update(self):
        total = sum(weight.sum().item() for weight in self.model.weights.values())
        print(f"sync {self.model.syncs}: {len(self.model.weights)} tensors, sum {total:.4f}", flush=True)

    def get_model(self):
        return self.model

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        return {}

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def initialize_from_config(self, kv_cache_config):
        pass

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def reset_encoder_cache(self):
        pass
