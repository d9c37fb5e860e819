"""Stacks read from memory are those that py-spy gives, on every Python that a job may use."""

import sys

import pytest

from hangdoc.collect.stacks import pyspy
from hangdoc.collect.stacks import reader as stacks
from hangdoc.collect.stacks.interpreters import Interpreters
from hangdoc.collect.system import agents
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
def test_same_threads_lines_and_variables_as_py_spy(version, tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(SCRIPT)
    with started([machine.python(version), "job.py"], tmp_path, with_agent(tmp_path, RANK="0")) as job:
        job.wait_for("ready")
        wait_until(lambda: stacks.dump(job.pid).threads[0].frames[0].function == "wait")
        theirs = stacks.dump(job.pid)
        assert len(pyspy.dump(job.pid).threads) == len(theirs.threads) + 1 == 3
        again = stacks.StackReader(job.pid, Interpreters())
        assert outline(again.dump()) == outline(theirs)
        with monkeypatch.context() as without:
            without.delattr(pyspy, "dump")
            assert outline(again.dump()) == outline(theirs)
        agents.find(job.pid).spares_py_spy = True
        ours = stacks.dump(job.pid)
    assert ours.by_agent and not theirs.by_agent
    assert outline(ours) == outline(theirs)
    assert (ours.python, ours.interpreter, ours.main.thread_name) == (theirs.python, theirs.interpreter, "MainThread")


@pytest.mark.parametrize("version", machine.JOB_PYTHONS)
def test_one_search_serves_all_ranks_from_python_3_11_on(version, tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(SCRIPT)
    command, interpreters, searches = [machine.python(version), "job.py"], Interpreters(), []
    with started(command, tmp_path) as first, started(command, tmp_path) as second:
        for job in (first, second):
            job.wait_for("ready")
            wait_until(lambda job=job: stacks.dump(job.pid).threads[0].frames[0].function == "wait")
        theirs, search = outline(stacks.dump(second.pid)), pyspy.dump
        monkeypatch.setattr(pyspy, "dump", lambda pid: searches.append(pid) or search(pid))
        ours = [stacks.StackReader(job.pid, interpreters).dump() for job in (first, second)]
    assert outline(ours[1]) == theirs
    assert len(searches) == (2 if version in ("3.9", "3.10") else 1)


def test_process_that_calls_exec_is_searched_again(tmp_path):
    second = "print('second', flush=True)\ninput()"
    script = (
        f"import os, sys; print('first', flush=True); input(); os.execv(sys.executable, ['python', '-c', {second!r}])"
    )
    with started([sys.executable, "-c", script], tmp_path) as job:
        job.wait_for("first")
        reader = stacks.StackReader(job.pid, Interpreters())
        assert reader.dump().main.frames[0].line == 1
        job.process.stdin.write(b"\n")
        job.process.stdin.flush()
        job.wait_for("second")
        wait_until(lambda: reader.dump().main.frames[0].line == 2)
