"""Usage: launch.py RANKS SCRIPT [ARGUMENT...]

Starts the ranks with the variables that torchrun sets. Ends them when its standard input closes or one of them fails.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import tempfile

PR_SET_PDEATHSIG = 1
PR_SET_PTRACER = 0x59616D61


def prepare_rank() -> None:
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # Under Yama, as on Ubuntu, only a process's ancestors may read it unless it names another reader.
    prctl(PR_SET_PTRACER, ctypes.c_ulong(int(os.environ.get("DEMO_TRACER", "0"))), 0, 0, 0)


def start(rank: int, world_size: int, folder: str) -> "subprocess.Popen[bytes]":
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
    environment = {**os.environ, **{name: str(number) for name, number in numbers.items()}}
    # The ranks meet in the folder. The address only tells this job from others.
    environment.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(os.getpid() % 60000 + 1024), DEMO_FOLDER=folder)
    command = [sys.executable, "-u", "-B", *sys.argv[2:]]
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, preexec_fn=prepare_rank)


def main() -> int:
    world_size = int(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        ranks = [start(rank, world_size, folder) for rank in range(world_size)]
        while not select.select([sys.stdin], [], [], 0.1)[0]:
            statuses = [rank.poll() for rank in ranks]
            if None not in statuses or any(statuses):
                break
        for rank in ranks:
            rank.kill()
        return int(any([rank.wait() for rank in ranks]))  # noqa: C419 - every rank must be reaped


if __name__ == "__main__":
    sys.exit(main())
