"""GRPO on the tiny model. The argument is TRL's vllm_mode: server or colocate."""

import functools
import os
import sys

import link
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_client, vllm_generation

SCRATCH, PORT = os.environ["JOB_DIR"], int(os.environ["JOB_PORT"])


def reward(completions, **kwargs):
    return [float(text.count("w1")) for text in completions]


def main():
    link.install()
    # TRL refuses to sync weights from a CPU; with the link in place it can.
    check = vllm_client.VLLMClient._check_weight_transfer
    vllm_client.VLLMClient._check_weight_transfer = lambda self, device: check(self, "cuda")
    # Small chunks make the tiny model take several broadcasts, as one of several GiB does.
    info = vllm_generation.NCCLTrainerInitInfo
    vllm_generation.NCCLTrainerInitInfo = functools.partial(info, packed_buffer_size_bytes=16384)
    # Colocated mode has no option for the worker class.
    vllm_generation.LLM = functools.partial(vllm_generation.LLM, worker_cls="worker.Worker", enforce_eager=True)

    config = GRPOConfig(
        output_dir=os.path.join(SCRATCH, "grpo"),
        use_cpu=True,
        bf16=False,
        ddp_backend="gloo",
        gradient_checkpointing=False,
        max_steps=int(os.environ.get("JOB_STEPS", "100000")),
        learning_rate=1e-3,
        per_device_train_batch_size=2,
        num_generations=2,
        max_completion_length=16,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
        use_vllm=True,
        vllm_mode=sys.argv[1],
        vllm_server_base_url=f"http://127.0.0.1:{PORT}",
        vllm_group_port=PORT + 2,
        vllm_tensor_parallel_size=2,
    )
    prompts = Dataset.from_dict({"prompt": [f"w{i} w{i + 1}" for i in range(32)]})
    GRPOTrainer(os.path.join(SCRATCH, "model"), reward, config, train_dataset=prompts).train()


if __name__ == "__main__":
    main()
