"""Each pair of a client and a server is followed to the line that is stuck, and left alone while that works.

With HANGDOC_RECORD=1 this also writes the snapshots that tests/diagnose/facts/test_companions.py checks.
"""

import os
import shutil

import psutil
import pytest

from tests.frameworks.environments import environment
from tests.frameworks.servers.answers import CLIENTS, JOB, RECORDED, TROUBLES, check
from tests.support.jobs import SNAPSHOTS, dump_at_rest, free_port, started, wait_until
from tests.support.scrub import scrubbed_snapshot


@pytest.mark.parametrize("trouble", TROUBLES)
@pytest.mark.parametrize("kind", CLIENTS)
def test_request_is_followed_into_the_server(kind, trouble, tmp_path):
    shutil.copytree(JOB, tmp_path, dirs_exist_ok=True)
    python, port, saved = environment("servers") / "python", free_port(), tmp_path / "saved.json"
    with started([python, "serve.py", kind, trouble, port], tmp_path) as server:
        wait_until(lambda: psutil.Process(server.pid).net_connections("tcp"), 120, lambda: server.log)
        wait_until(lambda: kind in ("aiohttp", "gunicorn", "zeromq") or (tmp_path / "engine").exists(), 120)
        with started([python, "ask.py", CLIENTS[kind], kind, port], tmp_path) as client:
            client.wait_for("asking")
            check(kind, trouble, dump_at_rest(client.pid, "--save", saved))
    if os.environ.get("HANGDOC_RECORD") and kind in RECORDED:
        (SNAPSHOTS / f"server-{kind}-{trouble}.json").write_bytes(scrubbed_snapshot(saved.read_bytes(), str(tmp_path)))
