"""Each way of not being able to look gives one message, with the cause and the remedy."""

import subprocess
import sys

import psutil
import pytest

from tests.support import machine
from tests.support.jobs import HANGDOC, hangdoc, started, wait_until
from tests.support.standin import rank_processes, standin

pytestmark = [pytest.mark.live, pytest.mark.light]


def assert_refused(done, cause, remedy, most_lines=3):
    assert (done.returncode, done.stdout) == (2, "")
    first, *rest = done.stderr.splitlines()
    assert first.startswith("hangdoc: ") and cause in first
    assert remedy in "\n".join(rest) and len(rest) <= most_lines


@pytest.mark.parametrize("command", ["dump", "watch"])
def test_wrong_pid(command):
    assert_refused(hangdoc(command, 2**22 + 1), "There is no process 4194305", "with no PID")


@pytest.mark.alone
def test_no_job():
    assert_refused(hangdoc("dump", "--all-ranks"), "Found no distributed job", "give its PID")


def test_not_python(tmp_path):
    with started(["cat"], tmp_path) as job:
        assert_refused(hangdoc("dump", job.pid), "(cat) is not Python", "launcher or of a rank")


def test_launcher_without_ranks(tmp_path):
    (tmp_path / "torchrun").write_text("print('ready', flush=True); input()")
    with started([sys.executable, "torchrun"], tmp_path) as job:
        job.wait_for("ready")
        assert_refused(hangdoc("dump", job.pid), "has not started its ranks", f"hangdoc watch {job.pid}")


@machine.needs_root
@pytest.mark.parametrize("target", ["launcher", "rank", "none"])
@pytest.mark.alone
def test_someone_elses_job(target, tmp_path):
    with standin(tmp_path) as job:
        pid = {"launcher": [job.pid], "rank": [rank_processes(job)[0].pid], "none": []}[target]
        done = hangdoc("dump", *pid, "--all-ranks", prefix=machine.AS_NOBODY)
    assert_refused(done, "it belongs to root, and you are nobody", f"sudo {sys.executable} -m hangdoc dump", 8)
    assert "hangdoc run -- torchrun " in done.stderr


@machine.needs_root
@pytest.mark.parametrize("command", ["dump", "watch"])
def test_ptrace_refused(command, tmp_path):
    hide = ("import os\n", "import ctypes, os\nctypes.CDLL(None).prctl(4, 0)\n")
    with standin(tmp_path, hide) as job:
        done = hangdoc(command, job.pid, prefix=machine.WITHOUT_PTRACE)
    assert_refused(done, "lacks the capability SYS_PTRACE", "--cap-add SYS_PTRACE", most_lines=8)
    assert "hangdoc run -- torchrun " in done.stderr


def test_job_that_ends_in_the_middle_of_a_dump(tmp_path):
    with (
        standin(tmp_path) as job,
        subprocess.Popen(
            [*HANGDOC, "dump", str(job.pid)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as dump,
    ):
        # Children that it has reaped are py-spy's, so discovery is over.
        wait_until(lambda: sum(psutil.Process(dump.pid).cpu_times()[2:4]) > 0, what="the first sample")
        job.process.stdin.close()
        job.process.stdin = None
        out, err = dump.communicate()
    assert_refused(subprocess.CompletedProcess([], dump.returncode, out, err), "The job ended while", "hangdoc watch")
