"""Capture on stand-in jobs: other Pythons, secrets, ranks that cannot be read, and doing no harm."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from hangdoc.collect.system import procfs
from tests.support import machine
from tests.support.jobs import HANGDOC, dump_at_rest, dump_json, hangdoc, started, wait_until
from tests.support.standin import rank_processes, standin

pytestmark = [pytest.mark.live, pytest.mark.light]
START = "    engine = initialize(Captioner())\n"


def on_rank(number, code):
    return START, f"    if rank == {number}:\n        {code}\n{START}"


def assert_diagnosed(report):
    (finding,) = report["findings"]
    assert (report["verdict"], finding["suspect_ranks"], finding["modules"]) == ("hung", [2], ["vision_tower"])
    return finding


@pytest.mark.parametrize("version", machine.JOB_PYTHONS)
@pytest.mark.parametrize("top_level", [False, True], ids=["main", "top-level"])
def test_job_on_another_python(version, top_level, tmp_path):
    changes = [("def main() -> None:", "if True:"), ("    main()", "    pass")] if top_level else []
    with standin(tmp_path, *changes, python=machine.python(version)) as job:
        report = dump_at_rest(job.pid)
    finding = assert_diagnosed(report)
    assert report["ranks"][0]["python"].startswith(f"{version}.")
    assert (finding["step"], finding["location"]["line"]) == (3, 14)
    assert finding["evidence"][0] == "`images` is None on rank 2."


def test_ranks_that_overwrote_their_environment(tmp_path):
    """As setproctitle does, to make room for a title."""
    wipe = """import ctypes, os
start, end = map(int, open("/proc/self/stat").read().split()[49:51])
ctypes.memset(start, 0, end - start)
"""
    with standin(tmp_path, ("import os\n", wipe)) as job:
        assert not psutil.Process(job.pid).children()[0].environ()
        assert_diagnosed(dump_at_rest(job.pid))


def test_py_spy_is_found_without_path(tmp_path):
    with standin(tmp_path) as job:
        assert hangdoc("dump", job.pid, env={}).returncode == 3


def test_secrets_reach_no_report_and_no_snapshot(tmp_path):
    code = """
    import sys, threading
    from_environment, from_arguments = os.environ["WANDB_API_KEY"], sys.argv[2]
    literal = "sesame1"  # sesame2
    settings = {"note": "sesame3", from_environment: 1, "nested": [from_arguments, b"sesame4"]}
    url = f"https://user:sesame5@host/{rank}"; plain = "sesame"
    pin = 31337 * 271828
    text = '''first
    sesame6'''
    threading.Thread(target=threading.Event().wait, name=from_environment, daemon=True).start()
"""
    changes = [(START, code + START), ("engine(text, images)", 'engine(text, images) or print("sesame7")')]
    with standin(tmp_path, *changes, env={"WANDB_API_KEY": "sesame8"}, arguments=["--token", "sesame9"]) as job:
        files = [tmp_path / name for name in ("saved.json", "report.json", "report.txt")]
        done = hangdoc("dump", job.pid, "-v", "--save", files[0], "--report", files[1], "--report", files[2])
    assert done.returncode == 3
    assert "from_environment" in files[0].read_text()
    for text in (done.stdout, done.stderr, *(file.read_text() for file in files)):
        assert "sesame" not in text
        assert str(31337 * 271828) not in text


@machine.needs_root
def test_unreadable_rank_costs_that_rank_alone(tmp_path):
    hide = on_rank(0, "import ctypes; ctypes.CDLL(None).prctl(4, 0)")
    with standin(tmp_path, hide, prefix=machine.AS_NOBODY) as job:
        done = hangdoc("dump", job.pid, "--json", prefix=machine.AS_NOBODY)
    report = json.loads(done.stdout)
    assert_diagnosed(report)
    assert [(rank["rank"], rank["source"]) for rank in report["ranks"]] == [
        (0, "proc"),
        *((n, "py-spy") for n in (1, 2, 3)),
    ]
    assert "Could not read rank 0: the kernel refused ptrace" in report["notes"][0]


@pytest.mark.alone
def test_rank_that_is_gone_is_reported_and_its_orphan_is_not_taken_for_it(tmp_path):
    orphan = "import subprocess, sys; subprocess.Popen([sys.executable, '-c', 'import signal; signal.pause()']); return"
    leave = (
        "        text = Tensor()\n",
        f"        if (rank, step) == (2, 3):\n            {orphan}\n        text = Tensor()\n",
    )
    with standin(tmp_path, leave) as job:
        wait_until(lambda: len(psutil.Process(job.pid).children()) == 3)
        report = dump_at_rest()
    assert (report["verdict"], report["missing"]) == ("hung", [{"ranks": [2], "reason": "dead"}])
    assert [(finding["id"], finding["suspect_ranks"]) for finding in report["findings"]] == [("rank-died", [2])]


def test_stopped_rank_is_read_and_stays_stopped(tmp_path):
    with standin(tmp_path) as job:
        ranks = rank_processes(job)
        ranks[1].suspend()
        wait_until(lambda: ranks[1].status() == "stopped")
        report = dump_json(job.pid)
        assert [rank.status() == "stopped" for rank in ranks] == [False, True, False, False]
    assert report["verdict"] == "waiting"
    assert (report["ranks"][1]["state"], report["ranks"][1]["source"]) == ("stopped", "py-spy")
    assert f"kill -CONT {ranks[1].pid}" in report["findings"][0]["fixes"][0]["detail"]


def test_dump_does_not_pause_a_rank(tmp_path):
    """A pause, however short, shows as context switches."""
    with standin(tmp_path) as job:
        dump_at_rest(job.pid)
        before = [rank.num_ctx_switches() for rank in rank_processes(job)]
        assert_diagnosed(dump_json(job.pid))
        assert [rank.num_ctx_switches() for rank in rank_processes(job)] == before


@pytest.mark.parametrize(("victim", "number"), [("hangdoc", "SIGKILL"), ("hangdoc", "SIGSTOP"), ("py-spy", "SIGKILL")])
@pytest.mark.alone
def test_rank_runs_on_however_a_native_read_ends(victim, number, tmp_path):
    """torch gives py-spy enough symbols to load that it can be caught with the rank in its grip."""
    target = "import torch, threading; print('ready', flush=True); threading.Event().wait()"
    with started([sys.executable, "-c", target], tmp_path) as rank:
        rank.wait_for("ready")
        reader = f"from hangdoc.collect.stacks import pyspy\nwhile True: pyspy.dump_native({rank.pid})"

        def tracer():
            return int(procfs.status(rank.pid)["TracerPid"])

        with started([sys.executable, "-c", reader], tmp_path) as looker:
            while looker.process.poll() is None and not (held_by := tracer()):
                pass
            assert held_by, looker.log
            with suppress(ProcessLookupError):
                if number == "SIGKILL":
                    os.kill(held_by, signal.SIGSTOP)  # or it might finish by itself
            with suppress(ProcessLookupError):
                os.kill(looker.pid if victim == "hangdoc" else held_by, getattr(signal, number))
            wait_until(lambda: not tracer() and procfs.read_stat(rank.pid).state == "S", what="the rank to be let go")


def test_source_that_is_a_pipe_is_not_opened(tmp_path):
    with standin(tmp_path) as job:
        (tmp_path / "train.py").unlink()
        os.mkfifo(tmp_path / "train.py")
        finding = assert_diagnosed(dump_at_rest(job.pid))
    assert finding["values"] == []


def test_source_edited_since_the_start_is_said_so(tmp_path):
    with standin(tmp_path) as job:
        later = psutil.Process(job.pid).create_time() + 60
        os.utime(tmp_path / "train.py", (later, later))
        report = dump_at_rest(job.pid)
    assert "train.py has changed since the job started" in report["notes"][0]


def test_plain_python_process(tmp_path):
    (tmp_path / "alone.py").write_text(
        "import time\nprint('ready', flush=True)\nfor n in range(9):\n    time.sleep(999)\n"
    )
    with started([sys.executable, "alone.py"], tmp_path) as job:
        job.wait_for("ready")
        report = dump_at_rest(job.pid)
    assert (report["verdict"], report["step"], report["findings"]) == ("inconclusive", 0, [])
    assert [(rank["id"], rank["rank"], rank["state"]) for rank in report["ranks"]] == [
        (f"pid {job.pid}", None, "sleeping")
    ]


def test_closed_pipe_loses_neither_the_report_nor_the_snapshot(tmp_path):
    with standin(tmp_path) as job:
        command = [*HANGDOC, "dump", str(job.pid), "--save", tmp_path / "saved.json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as dump:
            dump.stdout.close()
            said = dump.stderr.read().decode()
    assert dump.returncode == 3
    assert "Cannot write to standard output: Broken pipe" in said and "Rank 2 skipped vision_tower" in said
    assert hangdoc("analyze", tmp_path / "saved.json").returncode == 3
