"""Under `hangdoc run`, a command behaves as it does without."""

import hashlib
import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.jobs import HANGDOC, hangdoc, started
from tests.support.terminal import terminal

pytestmark = [pytest.mark.live, pytest.mark.light]
RUN = [*HANGDOC, "run", "--"]
COUNTS_SIGNALS = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, numbers := [1, 2, 3, 10, 12, 15, 28])
print("ready", sys.stdin.isatty(), sys.stdout.isatty(), os.isatty(2), flush=True)
while (number := signal.sigwait(numbers)) != 12:
    print("got", int(number), flush=True)
"""


@pytest.mark.parametrize(
    ("script", "status", "verdict"), [("exit 0", 0, "finished"), ("exit 3", 3, "failed"), ("kill -9 $$", 137, "failed")]
)
def test_exit_status_passes_and_the_report_is_written(script, status, verdict, tmp_path):
    done = hangdoc("run", "--report", tmp_path / "report.json", "sh", "-c", script)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (done.returncode, done.stdout, done.stderr) == (status, "", "")
    assert (report["verdict"], report["job_exit_status"], report["ended_by"]) == (verdict, status, "job")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--", "absent-program"], 127, "command not found"),
        (["--", "./no-interpreter"], 127, "interpreter is missing"),
        (["--", "./not-executable"], 126, "Permission denied"),
        (["--", "./binary"], 126, "Exec format error"),
        (["--", "./plain-script"], 5, ""),
        ([], 125, "Missing argument"),
        (["--kill", "--", "true"], 125, "No such option"),
        (["--timeout", "0", "--", "true"], 125, "is not a time"),
        (["--json", "--", "true"], 125, "--report FILE.json"),
        (["--report", "absent/report.json", "--", "true"], 125, "there is no folder"),
        (["--on-hang", "absent-pager", "--", "true"], 125, "absent-pager"),
    ],
)
def test_command_that_does_not_start(arguments, status, words, tmp_path):
    for name, text in {"no-interpreter": "#!/absent\n", "binary": "\0\0", "plain-script": "exit 5\n"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "not-executable").touch()
    done = hangdoc("run", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, "")
    assert words in done.stderr and "Traceback" not in done.stderr


@pytest.mark.patient
def test_a_gigabyte_that_is_not_utf_8_passes_unchanged():
    program = "import sys\nblock = sys.stdin.buffer.read()\nsys.stderr.buffer.write(block[:300])\n"
    program += "for _ in range(1024): sys.stdout.buffer.write(block)"
    block = bytes(range(256)) * 4096
    expected, passed = hashlib.sha1(), hashlib.sha1()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*RUN, sys.executable, "-c", program], **pipes) as job:
        job.stdin.write(block)
        job.stdin.close()
        for _ in range(1024):
            expected.update(block)
            passed.update(job.stdout.read(len(block)))
        assert (job.stdout.read(), job.stderr.read(), job.wait()) == (b"", block[:300], 0)
    assert passed.digest() == expected.digest()


@pytest.mark.parametrize(
    "before", ["", "trap '' HUP INT;", "exec 0<&- 2>&- 7</dev/null;"], ids=["plain", "nohup", "fds"]
)
def test_job_inherits_what_it_would(before):
    def seen(*prefix):
        programs = (
            ["env"],
            ["grep", "^Sig[BI]", "/proc/self/status"],
            ["ls", "/proc/self/fd"],
            ["printf", "%s|", "--stall", "--", "a b", b"\xff", "-h"],
            [sys.executable, "-c", "import os; print(os.getpgrp()); os.setsid()"],
        )
        shell = ["sh", "-c", f'{before} "$@"; echo $?', "sh", *prefix]
        env = {"PATH": os.environ["PATH"], "ODD": b"\xff"}
        return [subprocess.run([*shell, *program], env=env, capture_output=True).stdout for program in programs]

    plain, watched = seen(), seen(*RUN)
    assert seen(*HANGDOC, "run", "--no-agent", "--") == plain and watched[1:] == plain[1:]
    assert re.sub(rb"(?m)^(PYTHONPATH|HANGDOC_RUN)=.*\n", b"", watched[0]) == plain[0]


def test_reader_that_goes_away_ends_the_job_as_usual():
    done = subprocess.run(
        ["bash", "-c", '"$@" | head -1; echo ${PIPESTATUS[0]}', "-", *RUN, "yes"], capture_output=True
    )
    assert (done.stdout, done.stderr) == (b"y\n141\n", b"")


def test_what_a_finished_job_leaves_running_is_its_own_affair(tmp_path):
    with started([*RUN, "sh", "-c", "sleep 999 &"], tmp_path) as job:
        job.finish()
        assert len(job.processes()) == 1


def test_each_signal_reaches_the_job_once_however_it_was_addressed(tmp_path):
    sent = [(os.kill, 10), (os.killpg, 10), (os.kill, 10), (os.killpg, 2), (os.kill, 2), (os.kill, 1), (os.kill, 3)]
    with started([*RUN, sys.executable, "-c", COUNTS_SIGNALS], tmp_path) as job:
        job.wait_for("ready")
        for count, (send, number) in enumerate(sent, 1):
            send(job.pid, number)
            # One that only hangdoc can pass on, after which it has dealt with the one before.
            job.wait_for("\ngot ", 2 * count - 1)
            os.kill(job.pid, signal.SIGWINCH)
            job.wait_for("\ngot 28", count)
        os.kill(job.pid, signal.SIGUSR2)
        job.finish()
    got = [int(line[4:]) for line in job.log.splitlines() if line.startswith("got ") and line != "got 28"]
    assert got == [number for _, number in sent]


def test_job_has_the_terminal_with_its_keys(tmp_path):
    (tmp_path / "counts.py").write_text(COUNTS_SIGNALS.replace("while", "print('hello', input(), flush=True)\nwhile"))
    with terminal(tmp_path) as screen:
        screen.enter(*RUN, sys.executable, "counts.py")
        screen.wait_for("ready True True True")
        screen.press("C-z")
        screen.wait_for("Stopped")
        screen.enter("fg")
        screen.enter("world")
        screen.wait_for("hello world")
        screen.press("C-c")
        screen.wait_for("got 2")
        screen.press("C-\\")
        screen.wait_for("got 3")
        assert screen.text.count("got 2") == 1 and "hangdoc:" not in screen.text


def test_ctrl_c_leaves_a_scripts_loop(tmp_path):
    (tmp_path / "loop.sh").write_text('for n in 1 2; do "$@" sh -c "echo round $n; exec sleep 999"; done\n')
    with terminal(tmp_path) as screen:
        screen.enter("bash", "loop.sh", *RUN)
        screen.wait_for("round 1")
        screen.press("C-c")
        screen.wait_for("status 130")
        assert "round 2" not in screen.text
