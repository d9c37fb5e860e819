"""SGLang's own server with two tensor-parallel schedulers, on the CPU. Arguments go to SGLang.

Rank 1 gets stuck once sglang_trainer.py, in the same folder, leaves a file that names the fault.
"""

import fcntl
import os
import sys
import time
from pathlib import Path

import absent
import torch.distributed as dist
from transformers import LlamaConfig

# SGLang spawns its processes, so each of them runs this file down to the last block.
os.environ.update(SGLANG_USE_CPU_ENGINE="1", SGLANG_CPU_OMP_THREADS_BIND="0|1", SGLANG_HOST_IP="127.0.0.1")
absent.pretend("torchvision", "sgl_kernel", "sglang.srt.multimodal.exact_gpu_image_preprocess")

from sglang.launch_server import run_server  # noqa: E402
from sglang.srt.models.llama import LlamaForCausalLM, LlamaMLP  # noqa: E402
from sglang.srt.server_args import prepare_server_args  # noqa: E402

OPTIONS = """
--model-path tiny --load-format dummy --skip-tokenizer-init --dtype float32 --device cpu --tp-size 2
--attention-backend torch_native --grammar-backend none --max-total-tokens 2048 --mem-fraction-static 0.5
--host 127.0.0.1 --port 30000 --admin-api-key made-up
"""
plain_forward, plain_load = LlamaMLP.forward, LlamaForCausalLM.load_weights


def due(fault):
    if dist.get_rank() != 1 or not Path(f"fault-{fault}").exists():
        return False
    print(f"rank 1 is stuck: {fault}", flush=True)
    return True


def forward(self, *args, **kwargs):
    if due("sleep"):
        time.sleep(3600)  # sleep
    if due("lock"):
        with open("cache.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # lock
    return plain_forward(self, *args, **kwargs)


def load_weights(self, weights):
    if due("receiver"):
        time.sleep(3600)  # receiver
    return plain_load(self, weights)


LlamaMLP.forward, LlamaForCausalLM.load_weights = forward, load_weights

if __name__ == "__main__":
    print(f"server: pid {os.getpid()}", flush=True)
    sizes = {
        "vocab_size": 256,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    LlamaConfig(architectures=["LlamaForCausalLM"], **sizes).save_pretrained("tiny")
    run_server(prepare_server_args([*OPTIONS.split(), *sys.argv[1:]]))
