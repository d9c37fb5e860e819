"""Runs a job with what one peer needs inside it: prepared.py PEER SCRIPT [ARGUMENTS]. It is copied beside the job."""

import functools
import importlib
import os
import pickle
import runpy
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

DETAIL_TIMEOUT_SECONDS = 8


def nothing() -> None:
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"


def detail() -> None:
    nothing()
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    dist.Logger.set_construction_data_and_log = lambda *_: None  # under DETAIL on gloo, it crashes every DDP job
    timeout = timedelta(seconds=DETAIL_TIMEOUT_SECONDS)
    dist.init_process_group = functools.partial(dist.init_process_group, timeout=timeout)
    dist.new_group = functools.partial(dist.new_group, timeout=timeout)


def recorder() -> None:
    os.environ["TORCH_FR_BUFFER_SIZE"] = "2000"
    threading.Thread(target=dump_when_asked, daemon=True).start()


def dump_when_asked() -> None:
    while not os.path.exists("traces"):
        time.sleep(0.1)
    dump = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())
    # gloo leaves its groups unnamed, on which torchfrtrace fails.
    groups = dist.distributed_c10d._world.pg_names
    dump["pg_config"] = {
        name: {"name": name, "desc": group.group_desc, "ranks": str(dist.get_process_group_ranks(group))}
        for group, name in groups.items()
    }
    Path("traces", f"fr_{os.environ['RANK']}").write_bytes(pickle.dumps(dump))
    os.write(1, b"dumped\n")


def probing() -> None:
    """Loaded from the start: the wheel lacks the library that `probing inject` wants."""
    nothing()
    sys.path.append(os.path.abspath("probing-packages"))
    os.environ["PROBING"] = "1"
    importlib.import_module("probing_hook")


if __name__ == "__main__":
    {each.__name__: each for each in (nothing, detail, recorder, probing)}[sys.argv[1]]()
    del sys.argv[:2]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except RuntimeError:
        sys.excepthook(*sys.exc_info())  # as at the end of a script, which a forked rank does not reach
        time.sleep(600)
