"""Real commands, of which one misbehaves."""

import os
import signal
import sys
import time
from contextlib import closing

import pytest

from hangdoc.collect.remote.fanout import Ended, Fanout, Line
from hangdoc.collect.system import procfs
from tests.support.jobs import wait_until


@pytest.fixture
def fanout():
    with closing(Fanout(300)) as made:
        yield made


def start(fanout, key, script, spares_children=False):
    fanout.start(key, ["sh", "-c", script], spares_children)


def events_of(fanout, key):
    until = time.monotonic() + 60
    while time.monotonic() < until:
        if (event := fanout.next_event(1)) and event.key == key:
            yield event
            if isinstance(event, Ended):
                return
    pytest.fail(f"{key} did not end")


def is_running(pid):
    return (stat := procfs.read_stat(pid)) is not None and not stat.ended


def test_lines_come_whole_and_before_the_status(fanout):
    start(fanout, "host", r"printf 'o'; sleep 0.1; printf 'ne\r\nlast'; echo trouble >&2; exit 9")
    *lines, ended = events_of(fanout, "host")
    assert [line.text for line in lines if not line.is_error] == [b"one", b"last"]
    assert Line("host", b"trouble", True) in lines
    assert ended == Ended("host", 9)


def test_command_has_a_session_of_its_own(fanout):
    fanout.start("host", [sys.executable, "-c", "import os; print(os.getsid(0) == os.getpid())"], False)
    assert next(events_of(fanout, "host")).text == b"True"


def test_command_starts_or_fails_as_in_a_shell(fanout, tmp_path):
    (tmp_path / "bare").write_text("exit $1")
    (tmp_path / "bare").chmod(0o700)
    for name, status in {"bare": 5, "absent": 127}.items():
        fanout.start(name, [str(tmp_path / name), "5"], False)
        assert list(events_of(fanout, name))[-1] == Ended(name, status)


def test_endless_line_keeps_only_its_end(fanout):
    start(fanout, "host", "head -c 5000000 /dev/zero; echo end")
    line, _ = events_of(fanout, "host")
    assert line.text.endswith(b"end") and len(line.text) <= 1 << 17


@pytest.mark.parametrize("script", ["exec yes", "exec sleep 1000", "exec sleep 1000 <&-", "exec sleep 1000 >&- 2>&-"])
def test_bad_command_holds_up_no_other(fanout, script):
    start(fanout, "bad", script)
    start(fanout, "good", "head -n 2 | wc -c")
    for key in ("bad", "good") * 2:
        fanout.send(key, b"x" * 499_999 + b"\n")
    assert next(events_of(fanout, "good")).text == b"1000000"


def test_command_that_closes_its_output_and_stays_is_killed(fanout):
    start(fanout, "host", "exec sleep 1000 >&- 2>&-")
    assert list(events_of(fanout, "host")) == [Ended("host", 128 + signal.SIGKILL)]


def test_hundreds_answer_and_end_with_their_input(fanout):
    hosts = range(300)
    for host in hosts:
        fanout.start(host, ["cat"], False)
        fanout.send(host, b"%d\n" % host)
    assert {(line.key, int(line.text)) for line in (fanout.next_event(60) for _ in hosts)} == {(n, n) for n in hosts}
    for host in hosts:
        fanout.hang_up(host)
    assert {(end.key, end.status) for end in (fanout.next_event(60) for _ in hosts)} == {(n, 0) for n in hosts}


@pytest.mark.parametrize("then", ["wait", "exit"])
def test_nothing_is_left_behind(then):
    descriptors = len(os.listdir("/proc/self/fd"))
    with closing(Fanout(1)) as fanout:
        start(fanout, "host", f"sleep 1000 & echo $$ $!; {then}")
        shell, child = map(int, next(events_of(fanout, "host")).text.split())
    assert procfs.read_stat(shell) is None
    assert len(os.listdir("/proc/self/fd")) == descriptors
    wait_until(lambda: not is_running(child), what="its child to end")


def test_child_of_an_srun_is_spared_to_cancel_the_step(fanout):
    start(fanout, "host", "sleep 1000 & echo $$ $!; wait", spares_children=True)
    srun, child = map(int, next(events_of(fanout, "host")).text.split())
    fanout.abort("host")
    wait_until(lambda: not is_running(srun), what="it to end")
    assert fanout.next_event(0.1) is None and is_running(child)
    os.kill(child, signal.SIGKILL)
