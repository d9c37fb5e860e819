"""Maps a data set in two workers: prepare.py TROUBLE [PORT]. The third row is where a stuck one stops."""

import socket
import sys
import threading
import time

import datasets

trouble = sys.argv[1]
vocabulary_lock = threading.Lock()
silent = socket.create_server(("127.0.0.1", 0))


def refresh_vocabulary():
    with vocabulary_lock:
        time.sleep(3600)


def tokenize(row):
    if row["number"] == 2:
        print("mapping", flush=True)
    if row["number"] < 2 or row["number"] >= 500:
        return row
    if trouble == "lock":
        with vocabulary_lock:  # lock
            return row
    if trouble == "socket":
        socket.create_connection(silent.getsockname()).recv(1)  # socket
    if trouble == "server":
        socket.create_connection(("127.0.0.1", int(sys.argv[2]))).recv(1)
    while trouble == "computes":
        pass
    for _attempt in range(10_000):
        time.sleep(0.3)
    return row


if trouble == "lock":
    threading.Thread(target=refresh_vocabulary, daemon=True).start()
    while not vocabulary_lock.locked():
        time.sleep(0.01)
datasets.disable_progress_bars()
datasets.Dataset.from_dict({"number": list(range(1000))}).map(tokenize, num_proc=2)
