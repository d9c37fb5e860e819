"""The stand-in server on Pythons that show less of their threads, or keep their coroutines another way."""

import pytest

from tests.support import machine
from tests.support.jobs import dump_at_rest
from tests.support.servers import chain_of, client, reward_server


@pytest.mark.parametrize(
    ("version", "kind", "trouble", "ends"),
    [
        ("3.10", "threads", "steps", "is at work"),
        ("3.10", "asyncio", "stuck", "is seen to have the request"),  # no task is read, and the heartbeat is not it
        ("3.13", "asyncio", "steps", "is at work"),
    ],
)
def test_server_on_another_python(version, kind, trouble, ends, tmp_path):
    with reward_server(tmp_path, kind, trouble, machine.python(version)), client(tmp_path, "by_urllib") as job:
        assert chain_of(dump_at_rest(job.pid)).endswith(ends)
