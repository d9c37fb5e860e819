"""Under `hangdoc run`, a command behaves as it does without."""

import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support import innocent, machine
from tests.support.innocent import Program, counted, to_each, to_each_backwards
from tests.support.jobs import BIN, HANGDOC, hangdoc, started, wait_until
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
COUNTS, SAVES = [sys.executable, "counts.py"], [sys.executable, "saves.py"]
TERM, USR1, REAL_TIME = signal.SIGTERM, signal.SIGUSR1, signal.SIGRTMIN + 3
JOB_CONTROL = {signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT}
CATCHABLE = signal.valid_signals() - JOB_CONTROL - {signal.SIGKILL, signal.SIGCHLD, innocent.LAST}


def send_every_signal(job):
    for send in (os.kill, os.killpg):
        had = job.log.count("got one")
        for number in [*CATCHABLE, REAL_TIME, REAL_TIME]:
            send(job.pid, number)
        job.wait_for("got one", had + len(CATCHABLE) + 2, 30)
    os.kill(job.pid, innocent.LAST)


def outlast_the_command(send):
    """The save goes on until well after the shell, and hangdoc, have gone."""

    def meanwhile(job):
        (slow := job.log_file.with_name("slow")).touch()
        send(job.pid, TERM)
        wait_until(lambda: job.process.poll() is not None)
        slow.with_name("go").touch()
        slow.unlink()

    return meanwhile


def stop_and_continue(job):
    command = psutil.Process(job.pid).children()[0]
    os.kill(command.pid, signal.SIGTSTP)
    wait_until(lambda: command.status() == psutil.STATUS_STOPPED)
    os.kill(command.pid, signal.SIGCONT)
    job.log_file.with_name("go").touch()


def shell(script):
    return ["bash", "-c", f"echo ready; {script}"]


INNOCENT = {
    "filter": Program(shell("head -1; echo warning >&2; exit 3")),
    "files": Program(shell("echo a > one; umask 077; echo b > two")),
    "crash": Program(shell("ulimit -c 0; kill -SEGV $$")),
    "daemon": Program(shell("(setsid sh -c 'sleep 1; echo late > file; echo late' &)")),
    "closed-pipe": Program(["yes", "ready"], caller=["bash", "-c", '"$@" | head -1; echo ${PIPESTATUS[0]}', "-"]),
    "signals-its-group": Program(shell("trap 'echo got' USR1; kill -USR1 0; sleep 1")),
    "every-signal": Program(COUNTS, send_every_signal, is_cancelled=True),
    "every-address": Program(
        COUNTS,
        counted(*((send, USR1) for send in (os.kill, os.killpg, os.kill, to_each, os.kill, to_each_backwards))),
    ),
    "pkill": Program(COUNTS, counted((innocent.by_command_line, USR1), (innocent.by_name, signal.SIGUSR2))),
    "in-its-own-group": Program([*COUNTS, "alone"], counted((os.killpg, USR1), (to_each, USR1), (os.kill, USR1))),
    "handles-ctrl-z": Program(COUNTS, counted((os.kill, signal.SIGTSTP), (os.kill, signal.SIGCONT))),
    "stopped": Program(SAVES, stop_and_continue, ["bash", "-c", 'set -m; "$@" & set +m; wait', "-"]),
    "nohup": Program(SAVES, lambda job: [os.killpg(job.pid, each) for each in (signal.SIGHUP, USR1)], ["nohup"]),
    "warned": Program(SAVES, lambda job: to_each(job.pid, USR1)),
    "preempted": Program(SAVES, lambda job: os.kill(job.pid, TERM), is_cancelled=True),
    "preempted-script": Program(["bash", "train.sh"], outlast_the_command(os.killpg), is_cancelled=True),
    "only-its-shell-preempted": Program(["bash", "train.sh"], outlast_the_command(os.kill), is_cancelled=True),
}


@pytest.mark.parametrize("name", INNOCENT)
def test_innocent_program_fares_as_without_hangdoc(name, tmp_path):
    plain = innocent.observed(INNOCENT[name], [], tmp_path / "plain")
    assert innocent.observed(INNOCENT[name], RUN, tmp_path / "watched") == plain


def test_signal_to_hangdoc_and_then_its_group_is_one(tmp_path):
    """So `timeout` sends it."""
    innocent.write_scripts(tmp_path)
    with started([*RUN, *SAVES], tmp_path) as job:
        job.wait_for("ready")
        os.kill(job.pid, TERM)
        time.sleep(0.002)
        os.killpg(job.pid, TERM)
        job.finish()


@machine.needs_root
def test_container_lasts_as_long_as_without_hangdoc(tmp_path):
    """As its first process, the shell would not die of the signal. When that process ends, all others are killed."""
    innocent.write_scripts(tmp_path)
    container = [machine.program("unshare"), "--pid", "--fork", "--mount-proc"]
    with started([*container, *RUN, "bash", "train.sh"], tmp_path) as job:
        job.wait_for("ready")
        (first,) = psutil.Process(job.pid).children()
        first.terminate()
        job.wait_for("hangdoc got SIGTERM")
        (tmp_path / "go").touch()
        job.finish(status=143)
    assert (tmp_path / "checkpoint").read_text() == "[]\nwhole\n"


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
        (["--", "KEY=value python train.py"], 127, "no command"),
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


def test_what_a_finished_job_leaves_running_is_its_own_affair(tmp_path):
    with started([*RUN, "sh", "-c", "sleep 999 &"], tmp_path) as job:
        job.finish()
        assert len(job.processes()) == 1


def test_variables_before_the_command_are_set_as_by_env(tmp_path):
    (tmp_path / "show").write_text('echo "$A|$B|$1"; python -c "import mine"')
    (tmp_path / "show").chmod(0o755)
    (tmp_path / "mine.py").write_text("print('imported')")
    words = ["A=1", "B=x=y z", "A=", f"PATH={tmp_path}:{BIN}", f"PYTHONPATH={tmp_path}", "show", "C=3"]
    done = hangdoc("run", "--", *words)
    assert (done.returncode, done.stdout, done.stderr) == (0, "|x=y z|C=3\nimported\n", "")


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
