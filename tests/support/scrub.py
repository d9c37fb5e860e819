"""Recordings without the machine's names and paths, and without the source of libraries."""

import pickle
import re
import socket

from hangdoc.evidence import fileformat
from tests.support.jobs import ROOT

_PATH = r"(?<![\w.])/[\w./+-]*?"


def _without_paths(text, folder):
    text = text.replace(str(folder), "/job")
    text = re.sub(rf"{_PATH}/(lib/python3\.\d+/|bin/(?:python|torchrun|vllm))", r"/env/\1", text)
    text = re.sub(rf"{_PATH}/site-packages/warm_server", "/env/site-packages/warm_server", text)
    return text.replace(f"{ROOT}/", "/env/site-packages/")


def scrubbed_text(text, folder):
    return re.sub(rf"(?<![\w-]){re.escape(socket.gethostname())}(?![\w-])", "node01", _without_paths(text, folder))


def scrubbed_snapshot(data, folder):
    snapshot = fileformat.decode(_without_paths(data.decode(), folder).encode())
    snapshot.sources = {file: source for file, source in snapshot.sources.items() if file.startswith("/job/")}
    for rank in snapshot.ranks:
        rank.host = "node01"
    return fileformat.encode(snapshot)


def scrubbed_flight_record(data, folder):
    """Only for a dump of our own job: a pickle can run code."""
    known = {}  # torch's dump shares its frames, which keeps it small

    def scrubbed(value):
        if id(value) not in known:
            if isinstance(value, dict):
                known[id(value)] = {key: scrubbed(each) for key, each in value.items()}
            elif isinstance(value, list | tuple):
                known[id(value)] = type(value)(map(scrubbed, value))
            else:
                known[id(value)] = _without_paths(value, folder) if isinstance(value, str) else value
        return known[id(value)]

    return pickle.dumps(scrubbed(pickle.loads(data)), protocol=2)
