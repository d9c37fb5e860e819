"""Starts vLLM with the worker of job/worker.py."""

import os
from contextlib import contextmanager

from tests.frameworks.engines import NO_REPORTS

PORT = 8411


def settings(folder, **job):
    on_the_cpu = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_HOST_IP": "127.0.0.1"}
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    own = {"JOB_DIR": str(folder), "JOB_PORT": str(PORT), "VLLM_CACHE_ROOT": f"{folder}/cache", "PYTHONPATH": path}
    return {**NO_REPORTS, **on_the_cpu, **own, "VLLM_SERVER_DEV_MODE": "1", **job}


def make_a_model(box):
    with box.start("python", "tiny.py", box.folder / "model") as job:
        job.finish()


@contextmanager
def server(box, *more, **job):
    make_a_model(box)
    options = f"--served-model-name tiny --host 127.0.0.1 --port {PORT} --tensor-parallel-size 2 --dtype float32"
    options += " --worker-cls worker.Worker --enforce-eager --logprobs-mode processed_logprobs"
    arguments = ["serve", "model", *options.split(), "--weight-transfer-config", '{"backend": "nccl"}']
    with box.start("vllm", *arguments, *more, env=settings(box.folder, **job)) as serving:
        serving.wait_for("startup complete")
        yield serving


def client(box):
    return box.start("python", "client.py", env=settings(box.folder))


def grpo(box, mode, **job):
    meeting = ["--master-addr", "127.0.0.1", "--master-port", PORT + 1]
    return box.start("torchrun", "--nproc-per-node", 2, *meeting, "grpo.py", mode, env=settings(box.folder, **job))
