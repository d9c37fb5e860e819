"""One rank of `hangdoc doctor --probe`. It runs on the job's Python, which may be 3.9.

Usage: all_reduce.py BACKEND RANK RANKS FOLDER
"""

import datetime
import fcntl
import json
import os
import sys
import threading
import time

# NCCL picks its protocol by size, and one can work where another does not.
SIZES = (1, 2**16, 2**22)
TIMED_ROUNDS = 4


def tell(stage, **facts):
    with open(os.path.join(FOLDER, f"{RANK}.stages"), "a") as file:
        file.write(json.dumps({"stage": stage, **facts}) + "\n")


def end_with_hangdoc():
    """The kernel sees to that for hangdoc's own children, but this may be the child of a wrapper."""
    try:
        with open(os.path.join(FOLDER, "wanted")) as wanted:
            fcntl.flock(wanted, fcntl.LOCK_SH)
    finally:
        os._exit(1)


def main():
    import torch
    import torch.distributed as dist

    on_gpus = BACKEND == "nccl"
    if not dist.is_available() or (on_gpus and not (torch.cuda.is_available() and dist.is_nccl_available())):
        raise RuntimeError(f"torch {torch.__version__} cannot use {BACKEND} here")
    if on_gpus:
        torch.cuda.set_device(RANK)
    tensors = [torch.full((size,), RANK + 1.0, device="cuda" if on_gpus else "cpu") for size in SIZES]
    tensors[0].item()
    tell("ready", torch=str(torch.__version__))

    # A file, so that no port is taken. The deadline is hangdoc's.
    store = dist.FileStore(os.path.join(FOLDER, "store"), RANKS)
    dist.init_process_group(BACKEND, store=store, rank=RANK, world_size=RANKS, timeout=datetime.timedelta(days=1))
    for tensor in tensors:
        dist.all_reduce(tensor)
        if not (tensor == RANKS * (RANKS + 1) / 2).all().item():
            return tell("wrong")
        tell("summed")

    largest, start = tensors[-1], time.perf_counter()
    for _ in range(TIMED_ROUNDS):
        dist.all_reduce(largest)
    largest[0].item()
    moved = TIMED_ROUNDS * largest.numel() * largest.element_size()
    return tell("done", bytes_per_second=moved / (time.perf_counter() - start))


if __name__ == "__main__":
    BACKEND, RANK, RANKS, FOLDER = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    watcher = threading.Thread(target=end_with_hangdoc, daemon=True)
    watcher.start()
    try:
        main()
    except Exception as error:
        tell("error", error=f"{type(error).__name__}: {error}")
    watcher.join()  # the others may still need this rank's side of a connection
