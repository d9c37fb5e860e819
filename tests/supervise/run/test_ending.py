"""`hangdoc run` ends a hung job, whole, whatever goes wrong around it."""

import json
import os
import re
import shlex
import signal
import socket
import sys

import psutil
import pytest
from junitparser import JUnitXml

from tests.support import machine
from tests.support.fixes import apply_patch
from tests.support.jobs import HANGDOC, hangdoc, is_alive, started, wait_until
from tests.support.standin import ENDLESS, HANGS, at_step_3, at_the_start, prepare, rank_processes, under_run
from tests.support.terminal import terminal

pytestmark = [pytest.mark.live, pytest.mark.light]
REPORT = ["--report", "report.json"]
SLEEPS = at_step_3("import time; time.sleep(999)")
DIAGNOSIS = "Rank 2 skipped vision_tower"


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


def outcome(folder):
    report = report_in(folder)
    return report["verdict"], report["ended_by"], report["job_exit_status"]


def helpers(job):
    """The witness and the observer, in that order."""
    children = psutil.Process(job.pid).children()
    return [next(child for child in children if word in child.cmdline()) for word in ("signal-witness", "hangdoc")]


def test_hang_is_reported_and_no_process_is_left(tmp_path):
    hard_to_end = at_the_start("""
        import ctypes, signal, subprocess
        ctypes.CDLL(None).prctl(1, 0)
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.run("(setsid sleep 999 &); sleep 999 & sleep 0.2; kill -STOP $!", shell=True)
        subprocess.Popen("trap 'sleep 999 & exit' TERM; sleep 999 & wait", shell=True,
                         preexec_fn=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    """)
    options = [*REPORT, "--report", "report.xml", "--report", "report.md", "--save", "saved.json"]
    github = {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": str(tmp_path), "GITHUB_STEP_SUMMARY": "summary"}
    with started(["sleep", "999"], tmp_path) as bystander:
        with under_run(tmp_path, hard_to_end, options=options, env=github) as job:
            job.finish(status=124)
            assert job.processes() == []
        assert bystander.process.poll() is None
    assert outcome(tmp_path) == ("hung", "hang", None)
    assert DIAGNOSIS in job.log.splitlines()[-1] and "\n::error file=train.py,line=14," in job.log
    assert (tmp_path / "summary").read_text().strip() == (tmp_path / "report.md").read_text().strip()
    assert JUnitXml.fromfile(str(tmp_path / "report.xml")).failures == 1
    again = json.loads(hangdoc("analyze", tmp_path / "saved.json", "--json").stdout)
    assert again["findings"] == report_in(tmp_path)["findings"]


@pytest.mark.parametrize("how", ["run", "watch", pytest.param("tee", marks=pytest.mark.exhaustive)])
def test_on_a_screen_the_report_comes_last_with_the_real_source_and_its_patch_applies(how, tmp_path):
    noisy = at_the_start("""
        import ctypes, signal
        ctypes.CDLL(None).prctl(1, 0)
        signal.signal(signal.SIGTERM, lambda *_: (os.write(2, b"dying words"), os._exit(1)))
    """)
    waits = "import subprocess\nchild = subprocess.Popen(['cat'], stdin=subprocess.PIPE)\nchild.wait()  # my own words"
    prepare(tmp_path, noisy, *at_step_3(waits))
    job = f"{sys.executable} torchrun 4 train.py"
    ours = f"env -u CI {shlex.join(HANGDOC)} {'watch' if how == 'watch' else 'run'} --stall 2 --report report.txt"
    line, status = {
        "run": (f"{ours} -- {job}", 124),
        "watch": (f"{job} <&1 & {ours} --kill $!", 3),
        "tee": (f"{ours} -- {job} 2>&1 | tee log", 0),
    }[how]
    with terminal(tmp_path) as screen:
        screen.enter("sh", "-c", line)
        screen.wait_for(f"\nstatus {status}")
        before, _, last = screen.text.rpartition("HUNG at step")
    assert before.index("HUNG at step") < before.index("dying words") and "dying words" not in last
    assert last.split("\nstatus ")[0].rstrip().endswith("More: hangdoc explain blocking-io")
    assert ("# my own words" in last) == (how != "tee")
    assert "my own words" not in (tmp_path / "report.txt").read_text()
    hangdoc(*re.search(r"hangdoc (analyze \S+ --report fix.patch)", last)[1].split(), cwd=tmp_path)
    apply_patch(tmp_path)
    assert "child.communicate()  # my own words" in (tmp_path / "train.py").read_text()


def test_stopped_rank_is_ended_too(tmp_path):
    stops = at_step_3("import ctypes; ctypes.CDLL(None).prctl(1, 0); os.setsid(); os.kill(os.getpid(), 19)")
    with under_run(tmp_path, *stops, options=["--stall", 2]) as job:
        job.finish(status=124)
        assert job.processes() == []
    assert "Rank 1 is stopped" in job.log


def test_timeout_reports_a_healthy_job_first_and_does_not_call_it_hung(tmp_path):
    with under_run(tmp_path, *ENDLESS, options=["--timeout", 8, *REPORT]) as job:
        job.finish(status=124)
        assert job.processes() == []
    assert outcome(tmp_path) == ("progressing", "timeout", None)
    assert [rank["source"] for rank in report_in(tmp_path)["ranks"]] == ["py-spy"] * 4
    assert job.log.index("PROGRESSING") < job.log.index("Ended the job")


def test_without_ranks_only_the_timeout_ends_a_command(tmp_path):
    (tmp_path / "alone.py").write_text("import time\ntime.sleep(999)\n")
    done = hangdoc("run", "--stall", 1, "--timeout", 5, *REPORT, "--", sys.executable, "alone.py", cwd=tmp_path)
    assert (done.returncode, outcome(tmp_path)) == (124, ("inconclusive", "timeout", None))
    assert "alone.py:2" in done.stderr


def test_no_kill_reports_once_and_the_job_may_recover(tmp_path):
    waits = at_step_3("import time\nwhile not os.path.exists('go'): time.sleep(0.1)")
    options = ["--no-kill", "--stall", 2, "--on-hang", "cat >> piped", *REPORT]
    with under_run(tmp_path, *waits, options=options) as job:
        job.wait_for("The job runs on")
        assert outcome(tmp_path) == ("hung", None, None)
        (tmp_path / "go").touch()
        job.finish()
    assert (tmp_path / "piped").read_text().count("HUNG") == job.log.count("HUNG") == 1
    assert outcome(tmp_path) == ("finished", "job", 0)
    assert "reported a hang" in report_in(tmp_path)["notes"][0]


def test_no_kill_leaves_the_hang_to_the_timeout(tmp_path):
    with under_run(tmp_path, options=["--no-kill", "--timeout", 16, *REPORT]) as job:
        job.finish(status=124)
    assert "The job runs on" in job.log
    assert outcome(tmp_path) == ("hung", "timeout", None)


def test_cancel_is_passed_on_before_the_report_is_written(tmp_path):
    """The shell ends at the signal, and leaves the job behind."""
    shell = ["sh", "-c", "trap 'echo cancelled; exit 9' TERM; exec 3<&0; \"$@\" <&3 & wait", "sh"]
    with under_run(tmp_path, *SLEEPS, options=REPORT, wrapper=shell) as job:
        job.process.terminate()
        job.finish(status=9)
        assert len(job.processes()) == 5
    assert job.log.index("cancelled") < job.log.index("WAITING")
    assert report_in(tmp_path)["findings"][0]["suspect_ranks"] == [1]
    assert outcome(tmp_path) == ("waiting", "signal", 9)


def test_cancelled_job_is_not_ended_for_a_slow_save(tmp_path):
    stays = ["sh", "-c", "trap 'echo saving' TERM; exec 3<&0; \"$@\" <&3 & wait; wait", "sh"]
    waits = at_step_3("import time\nwhile not os.path.exists('go'): time.sleep(0.1)")
    with under_run(tmp_path, *waits, options=["--stall", 3], wrapper=stays) as job:
        job.process.terminate()
        job.wait_for("since it was cancelled and may be saving")
        (tmp_path / "go").touch()
        job.finish()


def test_cancel_of_the_whole_group_still_leaves_stacks(tmp_path):
    with under_run(tmp_path, *SLEEPS, options=["--stall", 20, *REPORT]) as job:
        job.wait_for("no progress for")
        os.killpg(job.pid, signal.SIGTERM)
        job.finish(status=143)
        assert job.processes() == []
    assert outcome(tmp_path) == ("waiting", "signal", 143)
    assert "Rank 1 is sleeping" in job.log.partition("WAITING")[2]


def test_job_outlives_hangdoc_and_still_has_its_output(tmp_path):
    with under_run(tmp_path, *ENDLESS) as job:
        job.wait_for("Watching")
        ranks, own = rank_processes(job), helpers(job)
        job.process.kill()
        wait_until(lambda: not set(own) & set(job.processes()), what="hangdoc's helpers to end")
        job.wait_for(" done", job.log.count(" done") + 40, despite_its_end=True)
        assert all(rank.is_running() for rank in ranks)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "stuck"])
def test_timeout_and_report_file_need_no_observer(fate, tmp_path):
    with under_run(tmp_path, *ENDLESS, options=["--timeout", 8, *REPORT]) as job:
        helpers(job)[1].send_signal(fate)
        job.wait_for(" done", job.log.count(" done") + 40)
        job.finish(status=124)
        assert job.processes() == []
    assert outcome(tmp_path) == ("inconclusive", "timeout", None)


def test_fault_in_hangdoc_leaves_the_job_its_own_end(tmp_path):
    faulty = "from hangdoc.supervise.watch import job_watch as w; w.JobWatch.poll = lambda *_, **__: 1 / 0\n"
    faulty += "from hangdoc.cli import main; main()"
    prepare(tmp_path, *at_step_3("import time\nwhile not os.path.exists('go'): time.sleep(0.1)"))
    command = [sys.executable, "-c", faulty, "run", "--stall", 1, *REPORT, "--", sys.executable, "torchrun", 4]
    with started([*command, "train.py"], tmp_path) as job:
        job.wait_for("stopped looking for hangs")
        (tmp_path / "go").touch()
        job.finish()
    assert job.log.count("ZeroDivisionError") == 2 and "Traceback" not in job.log
    assert outcome(tmp_path) == ("finished", "job", 0)


def test_files_and_a_hook_that_fail_or_block_cost_neither_the_diagnosis_nor_the_kill(tmp_path):
    os.mkfifo(tmp_path / "blocks.md")
    (tmp_path / "full.xml").symlink_to("/dev/full")
    options = ["--report", "blocks.md", "--report", "full.xml", *REPORT, "--on-hang", "sleep 999 & sleep 999"]
    with under_run(tmp_path, options=options) as job:
        job.finish(status=124)
        assert job.processes() == []
    told = [DIAGNOSIS, "Ended the job", "--on-hang command did not finish"]
    assert sorted(told, key=job.log.index) == told
    assert "blocks.md did not finish" in job.log and "full.xml: No space left" in job.log
    assert outcome(tmp_path) == ("hung", "hang", None)


def test_closed_standard_error_costs_neither_the_file_nor_the_kill(tmp_path):
    prepare(tmp_path)
    command = [*HANGDOC, "run", *REPORT, "--", sys.executable, "torchrun", 4, "train.py"]
    closed, errors = os.pipe()
    os.close(closed)
    with started(command, tmp_path, stderr=errors) as job:
        os.close(errors)
        job.finish(status=124)
        assert job.processes() == []
    assert outcome(tmp_path) == ("hung", "hang", None)


@pytest.mark.parametrize("is_a_pipe", [True, False], ids=["pipe", "socket"])
def test_report_arrives_through_a_full_output_and_the_evidence_is_kept(is_a_pipe, tmp_path):
    """The pipe is read only after hangdoc's end, and the socket after the job's."""
    prepare(tmp_path)
    unread, output = os.pipe() if is_a_pipe else (end.detach() for end in socket.socketpair())
    floods = 'yes >&2 & echo $$ > launcher; exec "$@"'
    command = [*HANGDOC, "run", "--", "sh", "-c", floods, "sh", sys.executable, "torchrun", 4]
    env = {"XDG_STATE_HOME": str(tmp_path / "state")}
    with open(unread, "rb") as reader, started([*command, "train.py"], tmp_path, env, stderr=output) as job:
        os.close(output)
        job.wait_for("step 2 done")
        wait_until(lambda: not is_alive(int((tmp_path / "launcher").read_text())), 60)
        if is_a_pipe:
            job.finish(20, status=124)
        said = reader.read().decode()
        job.finish(status=124)
    (kept,) = (tmp_path / "state" / "hangdoc").iterdir()
    assert "HUNG at step" in said and "Ended the job" in said and f"hangdoc analyze {kept}\n" in said
    assert kept.stat().st_mode & 0o777 == 0o600
    assert DIAGNOSIS in hangdoc("analyze", kept).stdout


def test_timeout_keeps_the_evidence_even_without_a_home(tmp_path):
    env = {"XDG_STATE_HOME": "/dev/null", "TMPDIR": str(tmp_path)}
    with under_run(tmp_path, *ENDLESS, options=["--timeout", 3], env=env) as job:
        job.finish(status=124)
    (kept,) = tmp_path.glob("hangdoc-*.json")
    assert f"hangdoc analyze {kept}\n" in job.log
    assert len(json.loads(hangdoc("analyze", "--json", kept).stdout)["ranks"]) == 4


@machine.needs_root
def test_full_disk_is_found_before_the_job_starts(tmp_path):
    script = 'mount -t tmpfs -o size=4k none "$0" && head -c 4096 /dev/zero > "$0/filler" && exec "$@"'
    prefix = [machine.program("unshare"), "--mount", "sh", "-c", script, tmp_path]
    done = hangdoc("run", "--report", tmp_path / "report.json", "--", "echo", "started", prefix=prefix)
    assert (done.returncode, done.stdout) == (125, "")
    assert "No space left" in done.stderr


@machine.needs_root
def test_job_that_cannot_be_read_is_told_of_and_runs_on(tmp_path):
    hidden = at_the_start("import ctypes; ctypes.CDLL(None).prctl(4, 0)")
    waits = at_step_3("import time\nwhile not os.path.exists('go'): time.sleep(0.1)")
    with under_run(
        tmp_path, hidden, *waits, options=["--stall", 20, "--no-agent"], prefix=machine.WITHOUT_PTRACE
    ) as job:
        job.wait_for("Cannot read the job's stacks")
        (tmp_path / "go").touch()
        job.finish()


def test_children_from_before_the_job_are_not_its_own(tmp_path):
    shell = ["bash", "-c", 'exec "$@" > >(tee copy) 2>&1', "bash"]
    with started([*shell, *HANGDOC, "run", "--timeout", 1, "--", "sleep", 999], tmp_path) as job:
        job.finish(status=124)
        job.wait_for("Ended the job (1 process)", despite_its_end=True)


def test_signal_to_all_processes_named_hangdoc_reaches_the_job(tmp_path):
    with started([*HANGDOC, "run", "--", "sh", "-c", "echo ready; exec sleep 999"], tmp_path) as job:
        job.wait_for("ready")
        wait_until(lambda: any("signal-witness" in each.cmdline() for each in job.processes()))
        for each in reversed(job.processes()):
            if "hangdoc" in " ".join([each.name(), *each.cmdline()]):
                each.terminate()
        job.finish(status=143)


def test_idle_helper_that_inherits_a_ranks_variables_is_no_job(tmp_path):
    """As under `srun -n1 hangdoc run -- script`, with a TensorBoard beside the work."""
    script = f"{sys.executable} -c 'import time; time.sleep(999)' & sleep 7"
    env = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}
    with started([*HANGDOC, "run", "--stall", 2, "--", "sh", "-c", script], tmp_path, env) as job:
        job.finish()


def test_hang_stays_in_the_report_when_the_job_then_dies_of_it(tmp_path):
    gives_up = """
        import time
        while not os.path.exists("go"): time.sleep(0.1)
        while not os.path.exists("die"): time.sleep(0.1)
        raise TimeoutError
    """
    with under_run(tmp_path, *at_step_3(gives_up), options=["--no-kill", "--stall", 3, *REPORT]) as job:
        job.wait_for("The job runs on")
        (tmp_path / "go").touch()
        job.wait_for("The job runs on", 2)
        (tmp_path / "die").touch()
        job.finish(status=1)
    assert "moving again" not in job.log
    assert outcome(tmp_path) == ("hung", "job", 1)


SUITE = """
import os, subprocess, sys, time

def launch(folder, **more):
    return subprocess.Popen([sys.executable, "torchrun", "4", "train.py"], cwd=folder, stdin=subprocess.PIPE, **more)

def test_passes_and_leaves_a_helper():
    assert launch("leaves").wait() == 0

def test_then_takes_its_time():
    time.sleep(7)

def test_hangs_beside_a_healthy_job():
    healthy = launch("healthy")
    status = launch("hangs", env={}).wait()
    assert healthy.poll() is None
    healthy.communicate()
    assert status == -15

def test_still_runs():
    pass
"""


def test_around_pytest_the_test_that_hung_is_named(tmp_path):
    helper = at_the_start(
        "import subprocess, sys; subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(999)'])"
    )
    for name, changes in {"leaves": [(HANGS, "False"), helper], "healthy": ENDLESS, "hangs": []}.items():
        prepare(tmp_path / name, *changes)
    (tmp_path / "test_suite.py").write_text(SUITE)
    command = [*HANGDOC, "run", "--stall", 2, *REPORT, "--report", "report.xml", "--", "pytest", "test_suite.py"]
    with started(command, tmp_path) as job:
        job.finish(status=124)
        assert job.processes() == []
    name = "test_suite.py::test_hangs_beside_a_healthy_job"
    assert report_in(tmp_path)["test"] == name and f"In the test {name}" in job.log and "4 passed" in job.log
    assert report_in(tmp_path)["findings"][0]["location"]["file"] == f"{tmp_path}/hangs/train.py"


def test_command_that_hands_the_job_on_gets_the_form_that_works(tmp_path):
    """The client alone: it only waits, as Docker's does."""
    (docker := tmp_path / "docker").write_text("#!/bin/sh\nread line\n")
    docker.chmod(0o755)
    with started([*HANGDOC, "run", "--stall", 1, *REPORT, "--", docker, "run", "-e", "KEY=sesame"], tmp_path) as job:
        job.wait_for("IMAGE hangdoc run -- torchrun")
        job.process.stdin.write(b"\n")
        job.process.stdin.flush()
        job.finish()
    assert "sesame" not in job.log and job.log.count("No rank is in sight") == 1
    assert any("docker runs the job elsewhere" in note for note in report_in(tmp_path)["notes"])


def test_wrapper_around_each_rank_sees_the_others(tmp_path):
    """As in `srun hangdoc run -- python train.py`. They are not beneath it, and must not be taken for dead."""
    prepare(tmp_path, *at_step_3("import time; time.sleep(9)"))
    (tmp_path / "wrap.py").write_text(
        f"import os, sys\nos.execv(sys.executable, {HANGDOC} + ['run', '--', sys.executable, 'train.py'])\n"
    )
    with started([sys.executable, "torchrun", 4, "wrap.py"], tmp_path) as job:
        job.finish()
    # A wrapper that looks before the last rank has started announces fewer.
    assert job.log.count("Watching ranks 0-3 of train.py") >= 1 and "HUNG" not in job.log
