"""What the kernel counts, and reads that must not harm or block."""

import os
import socket
import sys
import threading

import pytest

from hangdoc.collect.discovery.target import find_job
from hangdoc.collect.stacks import pyspy
from hangdoc.collect.stacks import reader as stacks
from hangdoc.collect.system import activity, procfs, sockets
from hangdoc.supervise.dump import start_capture
from tests.support.jobs import started, wait_until


def test_bytes_on_a_socket_are_counted():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
        server.accept()[0] as accepted,
    ):
        before = sockets.traffic([os.getpid()])[os.getpid()]
        client.sendall(bytes(1000))
        accepted.recv(1000)
        wait_until(lambda: sockets.traffic([os.getpid()])[os.getpid()] == (before[0] + 1000, before[1] + 1000))


@pytest.mark.parametrize("by_scan", [False, True])
def test_descendants(by_scan, tmp_path, monkeypatch):
    if by_scan:
        monkeypatch.setattr(procfs, "_LISTS_CHILDREN", False)
    with started(["sh", "-c", "sh -c 'sleep 999; :'; :"], tmp_path) as job:
        wait_until(lambda: [stat.name for stat in procfs.descendants([job.pid]).values()] == ["sh", "sleep"])
        child = next(iter(procfs.descendants([job.pid])))
        assert list(procfs.descendants([job.pid], stop_at={child})) == [child]


# posix_spawn keeps its caller in state D until the child has opened the pipe.
IN_STATE_D = """
import os, threading
os.mkfifo("gate")
opens = [(os.POSIX_SPAWN_OPEN, 0, "gate", os.O_RDONLY, 0)]
spawn = lambda: (input(), os.posix_spawnp("true", ["true"], {}, file_actions=opens))
(thread := threading.Thread(target=spawn)).start()
print("ready", flush=True)
thread.join()
"""


def test_process_with_a_thread_in_state_d_is_not_paused(tmp_path, monkeypatch):
    paused = []
    monkeypatch.setattr(pyspy, "dump_native", lambda pid: paused.append(pid) or pyspy.Dump([], None, None, None))
    with started([sys.executable, "-c", IN_STATE_D], tmp_path) as job:
        job.wait_for("ready")
        capture = start_capture(find_job(job.pid, False))
        capture.sample()
        wait_until(lambda: capture.add_native_frames(f"pid {job.pid}") or paused)
        job.process.stdin.write(b"\n")
        job.process.stdin.flush()
        wait_until(lambda: procfs.descendants([job.pid]))
        wait_until(lambda: [thread.state for thread in procfs.thread_stats(job.pid).values()] == ["S", "D"])
        capture.add_native_frames(f"pid {job.pid}")
    assert paused == [job.pid]


@pytest.mark.parametrize(
    ("runnable", "reads", "timeouts", "source"),
    [(1, 0, 1, "proc"), (10**6, 0, 1, "py-spy"), (1, 1, 1, "py-spy"), (1, 1, 2, "proc")],
)
def test_py_spy_that_ran_out_of_time_is_tried_again_on_an_overloaded_host_or_after_a_good_read(
    tmp_path, monkeypatch, runnable, reads, timeouts, source
):
    def too_late(reader):
        raise pyspy.SpyFailed("timeout")

    monkeypatch.setattr(procfs, "runnable_threads", lambda: runnable)
    with started([sys.executable, "-c", "print('ready', flush=True); input()"], tmp_path) as job:
        job.wait_for("ready")
        capture = start_capture(find_job(job.pid, False))
        for _ in range(reads):
            capture.sample()
        with monkeypatch.context() as slow:
            slow.setattr(stacks.StackReader, "dump", too_late)
            slow.setattr(pyspy, "SECONDS", -1)
            for _ in range(timeouts):
                capture.sample()
        capture.sample()
        assert capture.snapshot().ranks[0].source == source


def test_rank_whose_proc_does_not_answer_is_given_up_and_later_read_again(tmp_path, monkeypatch):
    answers, read = threading.Event(), activity.read
    monkeypatch.setattr(activity, "read", lambda *arguments: answers.wait() and read(*arguments))
    with started([sys.executable, "-c", "print('ready', flush=True); input()"], tmp_path) as job:
        job.wait_for("ready")
        capture = start_capture(find_job(job.pid, False))
        with monkeypatch.context() as hurried:
            hurried.setattr("hangdoc.collect.capture.sampler._SAMPLE_SECONDS", 0.1)
            capture.sample()
        threads = threading.active_count()
        assert not capture.retry_unresponsive()
        capture.sample()
        assert threading.active_count() == threads
        assert "did not finish in time" in capture.snapshot().ranks[0].problem
        answers.set()
        wait_until(capture.retry_unresponsive)
        capture.sample()
        assert capture.snapshot().ranks[0].source == "py-spy"
