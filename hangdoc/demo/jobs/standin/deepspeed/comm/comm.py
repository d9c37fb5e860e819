"""Collectives over named pipes, one for each pair of ranks and each weight: only equal gathers meet."""

import os
from contextlib import suppress

RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
PIPES: "dict[str, int]" = {}


def pipe(sender: int, receiver: int, tag: object) -> int:
    path = os.path.join(os.environ["DEMO_FOLDER"], f"{sender}-{receiver}-{tag}")
    if path not in PIPES:
        with suppress(FileExistsError):
            os.mkfifo(path)
        PIPES[path] = os.open(path, os.O_RDWR)
    return PIPES[path]


def all_gather(tag: object) -> None:
    for peer in range(WORLD_SIZE):
        os.write(pipe(RANK, peer, tag), b".")
    for peer in range(WORLD_SIZE):
        os.read(pipe(peer, RANK, tag), 1)
