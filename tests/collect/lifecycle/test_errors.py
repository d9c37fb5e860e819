"""Errors in memory and in logs, what is kept of them, and the kernel's table of connections."""

import os
import pickle
import subprocess
import sys

import pytest

from hangdoc.collect.lifecycle import tracebacks
from hangdoc.collect.lifecycle.error_messages import redacted
from hangdoc.collect.memory.errors import ErrorReader
from hangdoc.collect.memory.heap import open_heap
from hangdoc.collect.stacks import pyspy
from hangdoc.collect.system import tcp
from hangdoc.collect.system.files import read_end
from tests.support import machine
from tests.support.jobs import started

RAISES = """import sys, threading
def inner(rows):
    for row in rows:
        total = [row,
                 row]
    NOTHING
    return {}[total[0]]  # raises
def waits():
    print("ready", flush=True)
    yield sys.stdin.read()
threading.Thread(target=threading.Event().wait, daemon=True).start()
try:
    inner(["label"])  # calls
finally:
    next(waits())
""".replace("NOTHING", "\n" * 100)


@pytest.mark.parametrize("version", machine.JOB_PYTHONS)
def test_error_being_handled_is_read_from_memory(version, tmp_path):
    (tmp_path / "target.py").write_text(RAISES)
    with started([machine.python(version), "target.py"], tmp_path) as job:
        job.wait_for("ready")
        dump = pyspy.dump(job.pid)
        with open_heap(job.pid, dump.python) as heap:
            errors = ErrorReader(heap, dump.python)
            raised = errors.being_handled(dump.interpreter, dump.main.thread_id)
            (other,) = (thread for thread in dump.threads if thread is not dump.main)
            assert errors.being_handled(dump.interpreter, other.thread_id) is None
    assert (raised.type, raised.text) == ("KeyError", "label")
    marks = [(function, RAISES.split("\n")[line - 1].split()[-1]) for function, _, line in raised.traceback]
    assert marks == [("inner", "raises"), ("<module>", "calls")]


@pytest.mark.parametrize(
    ("message", "kept"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", "CUDA out of memory. Tried to allocate 2.00 GiB"),
        ("no such file: '/data/sesame.bin'", "no such file: …"),
        ("cannot connect to https://u:sesame@host?x=1 sesame", "cannot connect to …"),
        ("bad password 1234 for worker", "bad …"),
        ("invalid key: open", "invalid key: …"),
        ("'pixel_values' is missing in 4111111111111111\nvalue", "'pixel_values' is missing in …"),
    ],
)
def test_only_usual_words_of_a_message_are_kept(message, kept):
    assert redacted(message, {"pixel_values"}) == kept


def traceback(prefix, error):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 7, in main', "    step()", error]
    return "".join(f"{prefix}{line}\n" for line in lines)


def test_a_ranks_last_traceback_is_found_among_other_output():
    log = traceback("[rank1]: ", "KeyError: 3") + "step 4\n" + traceback("[rank1]: ", "torch.OutOfMemoryError: CUDA")
    found = tracebacks.of_rank(log + traceback("[rank11]: ", "OSError"), 1, {0, 2})
    assert (found.type, found.text, found.traceback) == ("OutOfMemoryError", "CUDA", [("main", "train.py", 7)])


def test_tracebacks_of_an_earlier_run_are_not_taken():
    assert tracebacks.of_rank(traceback("[rank1]: ", "KeyError") + traceback("[rank0]: ", "OSError"), 1, {0}) is None
    assert tracebacks.last_word(traceback("", "KeyError")).type == "KeyError"
    assert tracebacks.last_word(traceback("", "KeyError") + "step\n" * 10) is None


@pytest.mark.parametrize(
    ("last", "kind", "text"),
    [
        ("TrainingDiverged: at step 3\nsecond line", "TrainingDiverged", "at step 3"),
        ("main.<locals>.Done", "Done", ""),
        ("socket.timeout: timed out", "timeout", "timed out"),
        ("NameError: name 'Thread' is not defined", "NameError", "name 'Thread' is not defined"),
        ("ValueError:\nsesame", "ValueError", ""),
    ],
)
def test_error_file_gives_the_class_and_the_first_line(last, kind, text):
    written = pickle.dumps(traceback("", last)).decode(errors="replace")
    found = tracebacks.last_in(written.splitlines())
    assert (found.type, found.text) == (kind, text)


@pytest.mark.parametrize(
    ("kind", "text"),
    [("OOM", "no room"), ("bad_batch", "row 3"), ("Killed", ""), ("RuntimeError", 'at File "a.py", line 3, in load')],
)
def test_what_python_prints_is_read_whatever_the_class_and_the_message(kind, text, tmp_path):
    (tmp_path / "train.py").write_text(f"class {kind}(Exception): pass\nraise {kind}({text!r})\n")
    log = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True, text=True).stderr
    found = tracebacks.last_word(log)
    assert (found.type, found.text, found.traceback) == (kind, text, [("<module>", str(tmp_path / "train.py"), 2)])


@pytest.mark.parametrize("last", ["Killed", "Epoch: 3", "sesame", "sesame: 1", "step 4"])
def test_line_below_a_traceback_that_was_cut_short_is_no_error(last):
    assert tracebacks.last_word(traceback("", last)) is None


def test_traceback_that_may_be_another_ranks_is_no_last_word():
    assert tracebacks.last_word(traceback("[rank3]: ", "KeyError")) is None
    assert tracebacks.last_word(traceback("  ", "KeyError").replace("Trace", "traceback : Trace")) is None


def test_path_stays_as_a_living_ranks_frame_has_it():
    log = traceback("", "KeyError").replace("train.py", "/runs/key=lr/./train.py")
    assert tracebacks.last_word(log).traceback == [("main", "/runs/key=lr/./train.py", 7)]


def test_log_that_is_a_pipe_keeps_its_data(tmp_path):
    os.mkfifo(tmp_path / "log")
    with open(os.open(tmp_path / "log", os.O_RDWR | os.O_NONBLOCK), "r+b", buffering=0) as pipe:
        pipe.write(b"data")
        assert (read_end(str(tmp_path / "log")), pipe.read(9)) == ("", b"data")


def test_ipv4_on_an_ipv6_socket_is_the_same_address():
    mapped = "0000000000000000FFFF00000100007F"
    (entry,) = tcp.parse(f"heading\n 0: {mapped}:733C 0100007F:0050 01 00000060:00000000 01:00000010 00000004 0 0 77 1")
    assert entry == tcp.Socket(("127.0.0.1", 29500), ("127.0.0.1", 80), tcp.ESTABLISHED, 96, 4, 77)
