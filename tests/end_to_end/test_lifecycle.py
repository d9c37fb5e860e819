"""What the scenarios cannot show: fixes that are commands, tracers, terminals, and other ways to fail or linger."""

import json
import os
import re
import subprocess
import sys

import psutil
import pytest

from hangdoc.collect.discovery import environment, table
from tests.support import machine
from tests.support.fixes import PATCH, apply_patch
from tests.support.jobs import dump_at_rest, dump_json, started, wait_until
from tests.support.scenarios import BY_NAME, check, copy_jobs, diagnosed, running
from tests.support.standin import at_step_3, rank_processes, standin
from tests.support.warm import forked

pytestmark = [pytest.mark.live, pytest.mark.light]


def only_finding(report, id, suspects=(1,)):
    assert [(each["id"], each["suspect_ranks"]) for each in report["findings"]] == [(id, list(suspects))]
    assert report["notes"] == []
    return report["findings"][0]


def run_the_printed(command, finding):
    subprocess.run(re.search(command, finding["fixes"][0]["detail"])[0].split(), check=True)


@pytest.mark.alone
def test_job_goes_on_when_its_cut_link_returns(tmp_path):
    scenario = BY_NAME["rank-pause"]
    copy_jobs(tmp_path)
    with running(scenario, tmp_path, scenario.launchers[0]) as job:
        scenario.ready(job, tmp_path)
        pids = {rank.pid for rank in psutil.Process(job.pid).children()}
        jobs = [{member.process.pid for member in each.members} for each in environment.find(table.scan())]
        assert pids in jobs
        job.network.connect(1)
        job.wait_for("finished", 3)


@pytest.mark.alone
def test_stuck_clean_up_becomes_a_printed_failure(tmp_path):
    scenario, printed = BY_NAME["rank-cleanup"], tmp_path / "report.txt"
    copy_jobs(tmp_path)
    with running(scenario, tmp_path) as job:
        options = ["--report", printed, "--report", tmp_path / PATCH, "--save", tmp_path / "saved.json"]
        check(scenario, diagnosed(scenario, job, tmp_path, *options))
        assert "ValueError" not in job.log
    assert "sesame" not in printed.read_text() + (tmp_path / "saved.json").read_text()
    apply_patch(tmp_path)
    with running(scenario, tmp_path) as job:
        job.finish(status=1)
        assert "ValueError: bad sample" in job.log


@pytest.mark.alone
def test_rank_that_computes_in_python_while_ddp_waits(tmp_path):
    copy_jobs(tmp_path)
    with forked(["rank_troubles.py", "--trouble", "crunch"], 3, tmp_path, "torch") as job:
        job.wait_for("step 3\n", 3)
        wait_until(lambda: dump_json(job.pid)["verdict"] != "progressing", 60, "the other ranks to reach their wait")
        report = dump_json(job.pid)
    assert (report["verdict"], only_finding(report, "busy-rank")["location"]["function"]) == ("waiting", "digits")


def test_stopped_rank_goes_on_with_the_printed_command(tmp_path):
    with standin(tmp_path, *at_step_3("os.kill(os.getpid(), 19)")) as job:
        run_the_printed(r"kill -CONT \d+", only_finding(dump_at_rest(job.pid), "rank-stopped"))
        job.finish()


@machine.needs_root
def test_tracer_is_named_and_the_job_goes_on_without_it(tmp_path):
    with standin(tmp_path, *at_step_3("while not os.path.exists('go'): __import__('time').sleep(0.01)")) as job:
        rank = rank_processes(job)[1]
        seize_and_interrupt = f"[ctypes.CDLL(None).ptrace(call, {rank.pid}, 0, 0) for call in (0x4206, 0x4207)]"
        with started([sys.executable, "-c", f"import ctypes; {seize_and_interrupt}; input()"], tmp_path) as tracer:
            wait_until(lambda: rank.status() == psutil.STATUS_TRACING_STOP)
            (tmp_path / "go").touch()
            finding = only_finding(dump_at_rest(job.pid), "rank-stopped")
            assert re.search(rf"by python\S* \(process {tracer.pid}\)", finding["summary"])
            run_the_printed(rf"kill {tracer.pid}\b", finding)
            job.finish()


def test_rank_that_reads_the_terminal_from_the_background(tmp_path):
    """The launcher gets a terminal, and one rank leaves the foreground group."""
    on_a_terminal = "import os, sys; os.close(os.open(sys.argv[1], os.O_RDWR)); os.execv(sys.argv[2], sys.argv[2:])"
    changes = at_step_3("os.setpgid(0, 0); open('/dev/tty').read()")
    near, far = os.openpty()
    prefix = [sys.executable, "-c", on_a_terminal, os.ttyname(far)]
    with open(near), open(far), standin(tmp_path, *changes, prefix=prefix) as job:
        finding = only_finding(dump_at_rest(job.pid), "rank-stopped")
    assert "reading from the terminal" in finding["summary"] and "fg" in finding["fixes"][0]["detail"]


def test_error_file_of_torchrun(tmp_path):
    stack = (
        f'Traceback (most recent call last):\n  File "{tmp_path}/train.py", line 13, in forward\nOSError: disk sesame'
    )
    (tmp_path / "attempt_0" / "1").mkdir(parents=True)
    (tmp_path / "attempt_0/1/error.json").write_text(json.dumps({"message": {"extraInfo": {"py_callstack": stack}}}))
    given = {"TORCHELASTIC_ERROR_FILE": str(tmp_path / "attempt_0/0/error.json")}
    with standin(tmp_path, *at_step_3("return"), env=given) as job:
        wait_until(lambda: len(psutil.Process(job.pid).children()) == 3)
        finding = only_finding(dump_at_rest(job.pid), "rank-died")
    assert "died of OSError (disk …)" in finding["summary"] and finding["location"]["line"] == 13


@pytest.mark.parametrize("version", ["3.9", "3.14"])
def test_rank_that_raised_and_waits_in_an_exit_handler(version, tmp_path):
    code = "import atexit, deepspeed.comm.comm as comm\natexit.register(lambda: comm.all_gather('last'))\n1 / 0"
    with standin(tmp_path, *at_step_3(code), python=machine.python(version)) as job:
        finding = only_finding(dump_at_rest(job.pid), "rank-died")
    assert "raised ZeroDivisionError (division by zero) and is stuck in an exit handler" in finding["summary"]


@pytest.mark.parametrize("version", ["3.9", "3.14"])
def test_lone_process_with_a_thread_that_is_no_daemon(version, tmp_path):
    script = "import threading, time\ndef beat():\n    time.sleep(999)\n"
    script += "threading.Thread(target=beat).start()\nprint('ready')"
    (tmp_path / "alone.py").write_text(script)
    with started([machine.python(version), "-u", "alone.py"], tmp_path) as job:
        job.wait_for("ready")
        finding = only_finding(dump_at_rest(job.pid), "teardown-hang", [])
    assert finding["location"]["line"] == 3 and "target=beat, daemon=True" in finding["fixes"][0]["detail"]
