"""One trainer rank that generates with an engine of its own, and sends it weights through vLLM's NCCL transfer."""

import itertools
import os

import link
import torch
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams
from vllm.distributed.weight_transfer.base import ModuleSource
from vllm.distributed.weight_transfer.clients import LLMWeightSyncClient
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine


def main():
    folder, device = os.path.join(os.environ["JOB_DIR"], "model"), os.environ.get("JOB_DEVICE", "cpu")
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # or the workers would look for the launcher's store
    options = {"tensor_parallel_size": 2, "worker_cls": "worker.Worker", "enforce_eager": True, "dtype": "float32"}
    llm = LLM(folder, weight_transfer_config={"backend": "nccl"}, **options)
    model = AutoModelForCausalLM.from_pretrained(folder).to(device)
    # More than NCCL buffers, as a real model is.
    model.model.layers[1].ballast = torch.nn.Parameter(torch.zeros(2**25, device=device))
    if device == "cpu":
        link.install()
    place = {"master_address": "127.0.0.1", "master_port": int(os.environ["JOB_PORT"]) + 2}
    info = NCCLTrainerInitInfo(rank=0, world_size=3, packed_buffer_size_bytes=2**22, **place)
    sender = NCCLTrainerWeightTransferEngine.trainer_init(
        info, client=LLMWeightSyncClient(llm), source=ModuleSource(model)
    )
    for step in itertools.count():
        sender.send_weights()
        llm.generate(["w1 w2 w3"], SamplingParams(max_tokens=8), use_tqdm=False)
        print(f"batch {step}", flush=True)


if __name__ == "__main__":
    main()
