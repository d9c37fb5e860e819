"""What NCCL, torch, py-spy and the driver themselves say of a job, to check our readers and stand-ins against."""

import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from hangdoc.collect.stacks import pyspy
from tests import testbed
from tests.support.jobs import wait_until

_RAS = ("localhost", 28028)
_ASK_NVML = """
import sys, pynvml
pynvml.nvmlInit()
card, since = map(int, sys.argv[1:])
for each in pynvml.nvmlDeviceGetProcessUtilization(pynvml.nvmlDeviceGetHandleByIndex(card), since):
    print(each.pid, each.smUtil, each.memUtil)
"""


def recorder_settings(folder):
    return {
        "TORCH_NCCL_TRACE_BUFFER_SIZE": "2000",
        "TORCH_NCCL_DEBUG_INFO_PIPE_FILE": f"{folder}/pipe",
        "TORCH_NCCL_DEBUG_INFO_TEMP_FILE": f"{folder}/trace_",
    }


def ask_all(pids, folder):
    """Bytes by file name. `pids` are by rank."""
    found = {"load.txt": _load(pids, folder)}  # first, since the others wake threads
    with ThreadPoolExecutor() as pool:
        asked = {"ras.txt": pool.submit(_ras, b""), "ras.json": pool.submit(_ras, b"SET FORMAT json\n")}
        running = {rank: pid for rank, pid in pids.items() if psutil.Process(pid).status() != psutil.STATUS_STOPPED}
        asked |= {f"trace_{rank}": pool.submit(flight_record, folder, rank) for rank in running}
        found |= {name: answer.result() for name, answer in asked.items()}
        stacks = pool.map(_native_stacks, running.values())
        found |= {f"py-spy-{rank}.txt": text for rank, text in zip(running, stacks, strict=True)}
    return {name: data for name, data in found.items() if data}


def _ras(setting):
    with suppress(OSError), socket.create_connection(_RAS, 10) as server, server.makefile("rb") as answer:
        for line in filter(None, (b"TIMEOUT 2\n", setting)):
            server.sendall(line)
            answer.readline()
        server.sendall(b"VERBOSE STATUS\n")
        return answer.read()
    return None


def flight_record(folder, rank):
    pipe, dump = Path(folder, f"pipe{rank}.pipe"), Path(folder, f"trace_{rank}")
    if not pipe.exists():
        return None
    with pipe.open("r+b", buffering=0) as request:
        request.write(b"\n")
    with suppress(AssertionError):  # that it does not answer is a result too
        return wait_until(lambda: dump.exists() and (data := dump.read_bytes()).endswith(b".") and data, 6)
    return None


def _native_stacks(pid):
    with suppress(subprocess.TimeoutExpired):
        command = [pyspy.executable(), "dump", "--native", "--pid", str(pid)]
        return subprocess.run(command, capture_output=True, timeout=20).stdout
    return None


def _load(pids, folder):
    """Over one second: the CPU time of each thread that has a name or a load, and each process's share of the card."""

    def spent():
        threads = ((rank, each) for rank, pid in pids.items() for each in psutil.Process(pid).threads())
        return {(rank, each.id): each.user_time + each.system_time for rank, each in threads}

    before, began = spent(), time.time()
    time.sleep(1)
    lines = []
    for (rank, thread), seconds in spent().items():
        name = Path(f"/proc/{thread}/comm").read_text().strip() + " (main)" * (thread == pids[rank])
        lines.append(f"rank {rank} thread {name}: {seconds - before.get((rank, thread), 0):.0%} CPU")
    owners = {pid: f"rank {rank}" for rank, pid in pids.items()}
    for pid, kernel, memory in shares_of_a_card(0, folder, began):
        lines.append(f"{owners.get(pid, 'another process')}: {kernel}% SM, {memory}% memory")
    return "".join(f"{line}\n" for line in lines).encode()


def shares_of_a_card(card, folder, since=0):
    """Each busy process's PID, kernel load and memory load. NVML is chosen as a process starts, so a new one asks."""
    command = [*testbed.prefix(folder), sys.executable, "-c", _ASK_NVML, str(card), str(int(since * 1e6))]
    with suppress(subprocess.TimeoutExpired):
        answer = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout
        return [tuple(map(int, line.split())) for line in answer.splitlines()]
    return []
