"""Stacks read from memory are those that py-spy gives, on every Python that a job may use."""

import pytest

from hangdoc.collect import pyspy, stacks
from hangdoc.collect.agent import sessions
from tests.support import machine
from tests.support.agent import with_agent
from tests.support.jobs import started, wait_until

SCRIPT = f"""
import sys, threading

class Späher:
    def __init__(self, ready):
        for item in numbers(ready):
            pass

def numbers(ready):
    kept = 7
    yield (lambda: [far(ready, kept) for _ in "x"])()

def far(ready, count, *rest):
    unbound = None
    del unbound
    try:
        {"count += 1; " * 200}
{chr(10) * 300}
        while count:
            count -= 1
    finally:
        ready.wait(
            timeout=None,
        )

threading.Thread(target=Späher, args=(threading.Event(),), name="second", daemon=True).start()
print("ready", flush=True)
sys.stdin.read()
"""


def outline(dump):
    return [
        (thread.thread_name, thread.thread_id, [(f.function, f.filename, f.line, f.addresses) for f in thread.frames])
        for thread in dump.threads
    ]


@pytest.mark.parametrize("version", machine.JOB_PYTHONS)
def test_same_threads_lines_and_variables_as_py_spy(version, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    with started([machine.python(version), "job.py"], tmp_path, with_agent(tmp_path, RANK="0")) as job:
        job.wait_for("ready")
        wait_until(lambda: stacks.dump(job.pid).threads[0].frames[0].function == "wait")
        theirs = stacks.dump(job.pid)
        assert len(pyspy.dump(job.pid).threads) == len(theirs.threads) + 1 == 3
        sessions.find(job.pid).spares_py_spy = True
        ours = stacks.dump(job.pid)
    assert ours.by_agent and not theirs.by_agent
    assert outline(ours) == outline(theirs)
    assert (ours.python, ours.interpreter, ours.main.thread_name) == (theirs.python, theirs.interpreter, "MainThread")
