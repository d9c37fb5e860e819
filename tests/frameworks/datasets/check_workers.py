"""A rank that polls stuck workers is hung, and one whose workers get on is not.

With HANGDOC_RECORD=1 this also writes the snapshots that tests/diagnose/signatures/test_polled_workers.py checks.
"""

import json
import os
import shutil
import sys
from contextlib import contextmanager

import pytest

from hangdoc.evidence import fileformat
from tests.frameworks.datasets.answers import JOB, SLOW, STUCK, check_stuck, is_hung_after_a_second
from tests.frameworks.environments import environment
from tests.support.jobs import SNAPSHOTS, dump_json, free_port, hangdoc, started
from tests.support.scrub import scrubbed_snapshot

BUSY_SERVER = """
import socket, sys
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print("listening", flush=True)
request = server.accept()
while True: pass
"""


@contextmanager
def mapping(folder, *arguments):
    shutil.copytree(JOB, folder, dirs_exist_ok=True)
    with started(
        [environment("datasets") / "python", "prepare.py", *arguments], folder, {"HF_HUB_OFFLINE": "1"}
    ) as job:
        job.wait_for("mapping")
        yield job
    if os.environ.get("HANGDOC_RECORD"):
        recording = scrubbed_snapshot((folder / "saved.json").read_bytes(), str(folder))
        (SNAPSHOTS / f"map-{arguments[0]}.json").write_bytes(recording)


@pytest.mark.parametrize("trouble", STUCK)
def test_stuck_worker_is_named(trouble, tmp_path):
    with mapping(tmp_path, trouble) as job:
        done = hangdoc("watch", job.pid, "--stall", 4, "--json", "--save", tmp_path / "saved.json")
        check_stuck(trouble, json.loads(done.stdout))


@pytest.mark.parametrize("trouble", SLOW)
def test_slow_worker_is_at_work(trouble, tmp_path):
    port = free_port()
    with started([sys.executable, "-c", BUSY_SERVER, port], tmp_path) as server:
        server.wait_for("listening")
        with mapping(tmp_path, trouble, port) as job:
            dump_json(job.pid, "--save", tmp_path / "saved.json")
    snapshot = fileformat.decode((tmp_path / "saved.json").read_bytes())
    assert not is_hung_after_a_second(snapshot)
