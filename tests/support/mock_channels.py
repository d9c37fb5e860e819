"""Runs inside a stand-in rank: imitations of NCCL's RAS service and of PyTorch's Flight Recorder pipe."""

import itertools
import json
import os
import pickle
import socket
import sys
import threading
import time

RANK, WORLD_SIZE = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
OPERATIONS = ("Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce")


def communicator(members, hash="0x1", missing=()):
    """`members` are (host, pid, counts), and `missing` (host, pid)."""
    ranks = [
        {"rank": rank, "host": host, "pid": pid, "collective_counts": dict.fromkeys(OPERATIONS, 0) | counts}
        for rank, (host, pid, counts) in enumerate(members)
    ]
    silent = [
        {"rank": rank, "host": host, "pid": pid, "status": {"unresponsive": True, "considered_dead": False}}
        for rank, (host, pid) in enumerate(missing, len(ranks))
    ]
    size = len(ranks) + len(silent)
    return {"hash": hash, "secondary_hash": "0x2:0x3", "size": size, "ranks": ranks, "missing_ranks": silent}


def status(*communicators):
    return json.dumps({"nccl_version": "2.29.1", "communicators": communicators}).encode()


def text_status(members):
    """As NCCL 2.27 words it: only the counts that differ, and the names of the few."""
    size = len(members)
    lines = ["Job summary", "Communicators... (0.00s)", f"0   1   1   {size}   {size}   {size}   RUNNING   MISMATCH"]
    lines += ["Errors", "Warnings"]
    for operation in OPERATIONS:
        counts = [own.get(operation, 0) for _, _, own in members]
        if behind := [rank for rank, count in enumerate(counts) if count < max(counts)]:
            lines += ["#0-0 (00000000000000a1) MISMATCH"]
            lines += [f"  Communicator ranks have different {operation} operation counts"]
            lines += [f"  {size - len(behind)} ranks have launched up to operation {max(counts)}"]
        for rank in behind:
            place = "GPU {} managed by process {} on node {}".format(rank, *members[rank][1::-1])
            lines += [f"  Rank {rank} has launched up to operation {counts[rank]} -- {place}"]
    return "\n".join(lines).encode()


def listen(port):
    return socket.create_server(("127.0.0.1", port), reuse_port=True)


def serve_ras(counts, knows_json=True, answers=True):
    """As in NCCL, every rank listens on the one port. `counts(rank, query)` gives a rank's launches."""
    with open(f"pid{RANK}", "w") as file:
        file.write(str(os.getpid()))
    server = listen(int(os.environ["NCCL_RAS_ADDR"].rpartition(":")[2]))

    def answer(client, command):
        if command.endswith("status"):
            query = next(number for number in itertools.count() if not os.path.exists(f"query{number}"))
            open(f"query{query}", "w").close()
            members = [("10.0.0.1", _pid_of(rank), counts(rank, query)) for rank in range(WORLD_SIZE)]
            client.sendall(status(communicator(members)) if knows_json else text_status(members))
        elif command.startswith("timeout ") or (knows_json and command == "set format json"):
            client.sendall(b"OK\n")
        else:
            client.sendall(f"ERROR: Unknown command {command}\n".encode())

    def serve():
        while answers:
            with server.accept()[0] as client, client.makefile() as lines:
                for line in lines:
                    answer(client, command := line.strip().lower())
                    if command.endswith("status"):
                        break
        threading.Event().wait()

    threading.Thread(target=serve, daemon=True).start()
    return server


def _pid_of(rank):
    with open(f"pid{rank}") as file:
        return int(file.read())


def entry(sequence, name, age, done=False, group="0", size=4, frames=()):
    return {
        "process_group": (group, "default_pg"),
        "collective_seq_id": sequence,
        "profiling_name": f"nccl:{name}",
        "time_created_ns": int((time.time() - age) * 1e9),
        "state": "completed" if done else "scheduled",
        "retired": done,
        "is_p2p": name.startswith(("send", "recv")),
        "input_sizes": [[size]],
        "output_sizes": [[size]],
        "frames": list(frames),
    }


def dump(*entries, **more):
    return pickle.dumps({"version": "2.10", "entries": list(entries), **more}, protocol=2)


def here():
    frame = sys._getframe(1)
    return [{"name": frame.f_code.co_name, "filename": frame.f_code.co_filename, "line": frame.f_lineno}]


def serve_recorder(make_dump):
    path = f"{os.environ['TORCH_NCCL_DEBUG_INFO_PIPE_FILE']}{RANK}.pipe"
    os.mkfifo(path)
    pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def serve():
        while True:
            time.sleep(0.2)
            try:
                asked = os.read(pipe, 128)
            except BlockingIOError:
                continue
            if asked:
                with open(f"{os.environ['TORCH_FR_DUMP_TEMP_FILE']}{RANK}", "wb") as file:
                    file.write(make_dump())

    threading.Thread(target=serve, daemon=True).start()
