"""A trainer of one process that generates with sglang_server.py and sends it weights, in a gloo group of their own."""

import argparse
import fcntl
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests
import torch
import torch.distributed as dist
from sglang.srt.utils import init_custom_process_group

WEIGHTS = {"model.norm.weight": torch.ones(128), "model.layers.0.input_layernorm.weight": torch.ones(128)}
GROUP_PORT = 30100


def post(route, **body):
    reply = requests.post(f"http://127.0.0.1:30000/{route}", json=body, headers={"Authorization": "Bearer made-up"})
    assert reply.ok, reply.text


def generate():
    post("generate", input_ids=[3, 4, 5], sampling_params={"max_new_tokens": 100, "ignore_eos": True, "temperature": 0})


def join():
    place = {"master_address": "127.0.0.1", "master_port": GROUP_PORT, "rank_offset": 1}
    both = {"world_size": 3, "group_name": "sync", "backend": "gloo"}
    reply = pool.submit(post, "init_weights_update_group", **place, **both)
    group = init_custom_process_group(init_method=f"tcp://127.0.0.1:{GROUP_PORT}", rank=0, **both)
    reply.result()
    return group


def sync_weights(group, fault):
    post("begin_weight_update")
    for name, weight in WEIGHTS.items():
        about = {"names": [name], "dtypes": ["float32"], "shapes": [list(weight.shape)]}
        reply = pool.submit(post, "update_weights_from_distributed", group_name="sync", **about)
        if fault == "sender":
            print("trainer is stuck: sender", flush=True)
            time.sleep(3600)  # sender
        dist.broadcast(weight, 0, group=group)
        reply.result()
    post("end_weight_update")


parser = argparse.ArgumentParser()
parser.add_argument("case", choices=["load", "sync", "sleep", "lock", "sender", "receiver"])
case = parser.parse_args().case
print(f"trainer: pid {os.getpid()}", flush=True)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
with ThreadPoolExecutor(1) as pool, open("cache.lock", "w") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)  # holds
    group = join() if case in ("sync", "sender", "receiver") else None
    for step in itertools.count():
        fault = case if step == 2 else None
        if fault in ("sleep", "lock", "receiver"):
            Path(f"fault-{fault}").touch()
        generate()
        if group:
            sync_weights(group, fault)
        print(f"step {step} done", flush=True)
