"""Batch generation with two workers. The argument is the number of batches."""

import itertools
import os
import sys

from vllm import LLM, SamplingParams


def main():
    llm = LLM(
        os.path.join(os.environ["JOB_DIR"], "model"),
        tensor_parallel_size=2,
        worker_cls="worker.Worker",
        enforce_eager=True,
        dtype="float32",
    )
    for batch in range(int(sys.argv[1])) if sys.argv[1:] else itertools.count():
        outputs = llm.generate(["w1 w2 w3", "w4 w5"], SamplingParams(max_tokens=16), use_tqdm=False)
        print(f"batch {batch}: {outputs[0].outputs[0].text}")


if __name__ == "__main__":
    main()
