"""Small real programs that wait on their host, without torch."""

import json
import re
import sys
import textwrap
from contextlib import contextmanager

import pytest

from hangdoc.collect.discovery import spawn
from hangdoc.collect.discovery.target import find_job
from tests.support.fixes import PATCH, apply_patch
from tests.support.jobs import HANGDOC, dump_at_rest, started
from tests.support.machine import program, python
from tests.support.scenarios import copy_jobs
from tests.support.warm import forked

pytestmark = [pytest.mark.live, pytest.mark.light]

IMPORTS = """
import fcntl, multiprocessing, os, queue, socket, subprocess, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
"""
CLOSURES = """
    def main():
        first, second, begun = threading.Lock(), threading.Lock(), threading.Event()
        def helper():
            with second:
                begun.set()
                time.sleep(0.3)
                with first:
                    pass
        threading.Thread(target=helper).start()
        begun.wait()
        with first:
            with second:
                pass
    main()
"""
JOIN_UNDER_THE_LOCK = """
    lock = threading.RLock()
    def save():
        with lock:
            pass
    with lock:
        saver = threading.Thread(target=save)
        saver.start()
        saver.join()
"""
OWN_POOL = """
    pool = ThreadPoolExecutor(1)
    def task():
        return pool.submit(int).result()
    pool.submit(task).result()
"""
OPEN_INPUT = """
    child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    child.wait()
"""
READS_AFTERWARDS = """
    program = ["seq", "1000000"]
    child = subprocess.Popen(program, stdout=subprocess.PIPE)
    child.wait()
    assert len(child.stdout.read().split()) == 1000000
"""
UNREAD_RESULT = """
    forking = multiprocessing.get_context("fork")
    results = forking.Queue()
    child = forking.Process(target=results.put, args=(bytes(10**6),))
    child.start()
    child.join()
"""
KILLED_WORKER = 'multiprocessing.get_context("fork").Pool(2).map(os._exit, [1])'
LEFT_BEHIND = 'subprocess.run("sleep 999 &", shell=True, capture_output=True)'
INHERITED_FLOCK = """
    with open("cache.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        subprocess.Popen(["sleep", "999"], pass_fds=[file.fileno()])
    fcntl.flock(open("cache.lock"), fcntl.LOCK_EX)
"""
CASES = {
    "join": (JOIN_UNDER_THE_LOCK, "thread-deadlock", "`lock`, which the training thread took", True),
    "pool": (OWN_POOL, "thread-deadlock", "in its own pool", False),
    "input": (OPEN_INPUT, "blocking-io", r"\(cat\) reads its standard input", True),
    "output": (READS_AFTERWARDS, "blocking-io", "a full pipe", True),
    "result": (UNREAD_RESULT, "blocking-io", "before joining the process", False),
    "killed": (KILLED_WORKER, "blocking-io", "none of which has a task", False),
    "grandchild": (LEFT_BEHIND, "blocking-io", r"other end is with process \d+ \(sleep\)", False),
    "flock": (INHERITED_FLOCK, "stale-lock", r"process \d+ \(sleep\) holds it, and does no work", False),
}


def write(folder, code):
    (folder / "job.py").write_text(f'{IMPORTS}print("begun", flush=True)\n{textwrap.dedent(code)}\n')


def check(folder, code, found, says, is_mended, interpreter=sys.executable):
    write(folder, code)
    with started([interpreter, "job.py"], folder) as job:
        job.wait_for("begun")
        (finding,) = dump_at_rest(job.pid, "--report", folder / "report.txt", "--report", folder / PATCH)["findings"]
    report = (folder / "report.txt").read_text()
    assert finding["id"] == found and re.search(says, " ".join(report.split())), report
    if is_mended:
        apply_patch(folder)
        with started([interpreter, "job.py"], folder) as job:
            job.finish(30)


@pytest.mark.parametrize("name", CASES)
def test_the_wait_is_followed_to_its_end(name, tmp_path):
    check(tmp_path, *CASES[name])


@pytest.mark.parametrize("version", ["3.9", "3.10", "3.12", "3.13", "3.14"])
def test_locks_that_nested_functions_share_in_each_python(version, tmp_path):
    says = r"`second`, which the thread of helper\(\) took.*`first`, which the training thread took"
    check(tmp_path, CLOSURES, "thread-deadlock", says, True, python(version))


@contextmanager
def watched(folder, code):
    """Until a short stall time has passed, or the job has ended."""
    write(folder, code)
    with started([sys.executable, "job.py"], folder) as job:
        job.wait_for("begun")
        with started([*HANGDOC, "watch", job.pid, "--stall", 4, "--json"], folder) as watch:
            yield watch


WORKS_SILENTLY = "import time\nend = time.monotonic() + 14\nwhile time.monotonic() < end: pass"
WAITS_FOR_WORK = {
    "child that computes": f"subprocess.run([sys.executable, '-c', {WORKS_SILENTLY!r}])",
    "child that pauses": """
        def download():
            for part in range(28):
                time.sleep(0.5)
        child = multiprocessing.get_context("fork").Process(target=download)
        child.start()
        child.join()
    """,
    "holder of a lock": f"""
        with open("cache.lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            subprocess.run(["setsid", "--fork", sys.executable, "-c", {WORKS_SILENTLY!r}], pass_fds=[file.fileno()])
        fcntl.flock(open("cache.lock"), fcntl.LOCK_EX)
    """,
}


@pytest.mark.parametrize("name", WAITS_FOR_WORK)
def test_a_wait_for_work_outlasts_the_stall_time(name, tmp_path):
    program("setsid")
    with watched(tmp_path, WAITS_FOR_WORK[name]) as watch:
        watch.finish(90, status=0)


def test_polling_a_dead_hosts_soft_lock_is_no_progress(tmp_path):
    pytest.importorskip("filelock")
    (tmp_path / "cache.lock").write_text("123\nanother-host\n")
    with watched(tmp_path, "import filelock\nfilelock.SoftFileLock('cache.lock').acquire()") as watch:
        watch.finish(60, status=3)
    (finding,) = json.JSONDecoder().raw_decode(watch.log, watch.log.index("{"))[0]["findings"]
    assert (finding["id"], finding["confidence"]) == ("stale-lock", "medium")
    assert "It names process 123, of another host." in finding["evidence"]


def test_a_spawned_rank_whose_stack_cannot_be_read_is_not_dead(tmp_path, monkeypatch):
    """py-spy fails now and then on a rank that is inside torch.compile."""
    copy_jobs(tmp_path)
    with forked(["host_troubles.py", "--trouble", "twice"], 3, tmp_path, "torch") as job:
        job.wait_for("step 3\n", 3)
        pids = {member.rank: member.process.pid for member in find_job(job.pid, all_ranks=True).members}
        probe = spawn.probe_child
        monkeypatch.setattr(spawn, "probe_child", lambda pid: None if pid == pids[1] else probe(pid))
        assert {member.rank: member.process.pid for member in find_job(job.pid, all_ranks=True).members} == pids
        monkeypatch.setattr(spawn, "probe_child", lambda pid: None)
        assert {member.rank: member.process.pid for member in find_job(job.pid, all_ranks=True).members} == pids
