"""`hangdoc watch`, mostly on stand-in jobs."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.gpu import pretend_gpu
from tests.support.jobs import HANGDOC, dump_at_rest, hangdoc, launcher_command, started, wait_until
from tests.support.standin import ENDLESS, at_step_3, at_the_start, prepare, rank_processes, standin
from tests.support.terminal import terminal

pytestmark = [pytest.mark.live, pytest.mark.light]
SLEEPS = at_step_3("import time; time.sleep(999)")
# All of it goes on in every rank, for ever.
NOISE = at_the_start("""
    import subprocess, sys, threading, time, tqdm
    def heartbeat():
        global beats
        for beats in range(10**9):
            print("alive", beats)
            time.sleep(0.2)
    def ship_logs():
        with open(os.devnull, "wb", 0) as sink:
            while sink.write(bytes(10**5)):
                time.sleep(0.02)
    def redraw(bar):
        while not time.sleep(0.1):
            bar.refresh()
    for work, arguments in ((heartbeat, []), (ship_logs, []), (redraw, [tqdm.tqdm(total=9)])):
        threading.Thread(target=work, args=arguments, daemon=True).start()
    subprocess.Popen([sys.executable, "-uc", "import time\\nwhile 1: print('shipped'); time.sleep(0.2)"])
""")
STUCK = {
    "sleep": ("time.sleep(999)", "sleeping"),
    "poll": (
        "waited = 0\nwhile not os.path.exists('never'):\n    waited += 1\n    print(waited)\n    time.sleep(0.05)",
        "in a loop that only polls or sleeps",
    ),
    "timeouts": (
        "import multiprocessing\nreader, _ = multiprocessing.Pipe()\nwhile not reader.poll(0.2): pass",
        "in a loop that only polls or sleeps",
    ),
    "child": ("subprocess.run(['sleep', '999'], timeout=999)", "waiting for a child process"),
    "socket": (
        "import socket\nserver = socket.create_server(('127.0.0.1', 0))\n"
        "socket.create_connection(server.getsockname()).makefile().read()",
        "waiting on a socket",
    ),
    "pipe": ("os.write(os.pipe()[1], bytes(10**6))", "blocked outside any known collective"),
}


def watched(job, *options):
    done = hangdoc("watch", job.pid, "--json", *options)
    assert done.returncode == 3, done.stderr
    return json.loads(done.stdout), done.stderr


def test_hang_is_reported_and_the_job_is_left_alone(tmp_path):
    with standin(tmp_path, NOISE) as job:
        done = hangdoc("watch", rank_processes(job)[0].pid, "--save", tmp_path / "saved.json")
        assert len(rank_processes(job)) == 4
    assert done.returncode == 3
    assert "Rank 2 skipped vision_tower" in done.stdout
    assert "10 min" in done.stderr and "\x1b" not in done.stderr
    again = hangdoc("analyze", tmp_path / "saved.json").stdout
    assert again == re.sub(r"dump \d+ --all-ranks(?= --report)", f"analyze {tmp_path}/saved.json", done.stdout)


@pytest.mark.parametrize(("code", "doing"), STUCK.values(), ids=STUCK)
def test_stall_time_decides_and_noise_is_no_progress(code, doing, tmp_path):
    with standin(tmp_path, NOISE, *at_step_3(code)) as job:
        report, said = watched(job, "--stall", 4)
    assert (report["verdict"], report["stall_seconds"]) == ("hung", 4)
    assert report["still_seconds"] >= 4
    assert (report["findings"][0]["suspect_ranks"], report["ranks"][1]["doing"]) == ([1], doing)
    assert said.count(f"Rank 1 is {doing}") <= 1


def test_no_rank_is_paused_and_a_stopped_one_stays_stopped(tmp_path):
    with standin(tmp_path, *at_step_3("os.kill(os.getpid(), 19)")) as job:
        dump_at_rest(job.pid)
        switches = [rank.num_ctx_switches() for rank in rank_processes(job)]
        report, _ = watched(job, "--stall", 3)
        assert [rank.num_ctx_switches() for rank in rank_processes(job)] == switches  # a pause would show
        assert rank_processes(job)[1].status() == "stopped"
    assert (report["verdict"], report["findings"][0]["suspect_ranks"]) == ("hung", [1])


def assert_is_not_hung_by(watcher, seconds):
    """The stall time has to pass: nothing marks the moment at which a watcher decides not to act."""
    with pytest.raises(subprocess.TimeoutExpired):
        watcher.process.wait(seconds)


def test_suspended_job_is_not_hung(tmp_path):
    with standin(tmp_path, *ENDLESS) as job:
        for rank in (ranks := rank_processes(job)):
            rank.suspend()
        with started([*HANGDOC, "watch", job.pid, "--stall", 2, "--kill"], tmp_path) as watcher:
            watcher.wait_for("the job is suspended")
            assert_is_not_hung_by(watcher, 5)
            for rank in ranks:
                rank.resume()
            watcher.wait_for("no longer suspended")
            job.wait_for(" done", job.log.count(" done") + 80)
            assert watcher.process.poll() is None


def test_time_in_which_the_watcher_was_suspended_does_not_count(tmp_path):
    with standin(tmp_path, *SLEEPS) as job, started([*HANGDOC, "watch", job.pid, "--stall", 6], tmp_path) as watcher:
        watcher.wait_for("no progress for")
        watcher.process.send_signal(signal.SIGSTOP)
        assert_is_not_hung_by(watcher, 4)
        watcher.process.send_signal(signal.SIGCONT)
        assert_is_not_hung_by(watcher, 5)
        watcher.finish(status=3)


def test_watcher_that_was_suspended_in_the_middle_of_a_look_reads_the_ranks_again(tmp_path):
    with standin(tmp_path, *ENDLESS) as job:
        with started([*HANGDOC, "watch", job.pid, "--stall", 2, "--kill"], tmp_path) as watcher:
            watcher.wait_for("Watching")
            # A rank is read in a thread of its own, for a few milliseconds.
            process, end = psutil.Process(watcher.pid), time.monotonic() + 60
            fewest = process.num_threads()
            while (threads := process.num_threads()) <= fewest:
                fewest = threads
                assert time.monotonic() < end
            watcher.process.send_signal(signal.SIGSTOP)
            assert_is_not_hung_by(watcher, 6.5)
            watcher.process.send_signal(signal.SIGCONT)
            assert_is_not_hung_by(watcher, 4)
            rank_processes(job)[1].suspend()
            watcher.finish(status=3)
        assert "Rank 1 is stopped by SIGSTOP, while ranks 0,2-3 wait" in watcher.log


def test_job_whose_output_nobody_reads_is_not_hung(tmp_path):
    prepare(tmp_path, *at_step_3("print('.' * 10**6)"))
    command = [sys.executable, tmp_path / "torchrun", 4, "train.py"]
    unread, output = os.pipe()
    with started(command, tmp_path, stdout=output) as job, open(unread, "rb") as pipe:
        os.close(output)
        with started([*HANGDOC, "watch", job.pid, "--stall", 2, "--kill"], tmp_path) as watcher:
            watcher.wait_for("blocked on standard output")  # also any rank that logs its step after that
            assert_is_not_hung_by(watcher, 4)
            assert pipe.read().count(b"step 5 done") == 4
            watcher.finish()


@pytest.mark.patient
def test_wait_on_the_device_is_hung_only_once_the_gpu_idles(tmp_path):
    with pretend_gpu(tmp_path) as gpu, standin(tmp_path, *at_step_3(gpu.WAIT, "True"), ready="on the GPU") as job:
        gpu.set_load(100, 60)
        assert json.loads(gpu.hangdoc("dump", job.pid, "--json"))["verdict"] == "inconclusive"
        with started([*HANGDOC, "watch", job.pid, "--stall", 3], tmp_path, gpu.env) as watcher:
            watcher.wait_for("progressing")
            assert_is_not_hung_by(watcher, 6)
            gpu.set_load(100, 0)
            watcher.finish(status=3)
            assert "Every rank is waiting on the GPU" in watcher.log and "(transport-stall, low" in watcher.log


@pytest.mark.patient
def test_driver_that_never_answers_costs_only_its_figures(tmp_path):
    with pretend_gpu(tmp_path) as gpu, standin(tmp_path, *at_step_3(gpu.WAIT, "True"), ready="on the GPU") as job:
        gpu.wedge()
        report = json.loads(hangdoc("dump", job.pid, "--json", env=os.environ | gpu.env).stdout)
    assert (report["verdict"], {rank["state"] for rank in report["ranks"]}) == ("inconclusive", {"device"})


def test_kill_comes_after_the_report_and_the_hook_and_spares_the_shell(tmp_path):
    stubborn = at_the_start("""
        import ctypes, signal, subprocess
        ctypes.CDLL(None).prctl(1, 0)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "999"], start_new_session=True)
    """)
    shell = ["sh", "-c", '"$@"; echo the shell goes on; read line', "sh"]
    with standin(tmp_path, stubborn, prefix=shell) as job:
        launcher = psutil.Process(job.pid).children()[0].pid
        hook = f"cat > piped; kill -0 {launcher} && cp report.txt seen; echo from the hook"
        done = hangdoc("watch", job.pid, "--kill", "--on-hang", hook, "--report", "report.txt", cwd=tmp_path)
        job.wait_for("the shell goes on")
        assert [each.pid for each in job.processes()] == [job.pid]
    assert done.returncode == 3
    assert (tmp_path / "piped").read_text() == (tmp_path / "seen").read_text() == done.stdout
    assert "from the hook" in done.stderr and "Ended the job (9 processes)" in done.stderr


def test_hook_that_fails_is_told_of(tmp_path):
    with standin(tmp_path) as job:
        report, said = watched(job, "--on-hang", 'grep -q \'"verdict": "hung"\' && exit 7')
    assert report["verdict"] == "hung" and "failed with exit status 7" in said


def test_report_file_and_kill_do_not_wait_for_a_blocked_output(tmp_path):
    unread, output = os.pipe()
    os.set_blocking(output, False)
    with pytest.raises(BlockingIOError):
        while True:
            os.write(output, bytes(4096))
    os.set_blocking(output, True)
    with standin(tmp_path) as job, open(unread, "rb") as pipe:
        command = [*HANGDOC, "watch", job.pid, "--kill", "--report", "report.txt"]
        with started(command, tmp_path, stdout=output, stderr=output) as watcher:
            os.close(output)
            wait_until(lambda: not job.processes(), 60)
            assert (tmp_path / "report.txt").read_bytes() in pipe.read()
            watcher.finish(status=3)


@pytest.mark.patient
def test_waits_for_ranks_follows_a_restart_and_ends_with_the_job(tmp_path):
    """A real torchrun, whose ranks fail once when they are told to."""
    Path(tmp_path / "attempt.py").write_text(
        "import os, time\nattempt = os.environ['TORCHELASTIC_RESTART_COUNT']\n"
        "while not os.path.exists(f'end-{attempt}'): time.sleep(0.05)\nraise SystemExit(attempt == '0')\n"
    )
    torchrun = [*launcher_command("torchrun", 2), "--max-restarts", 1, "attempt.py"]
    with started(["sh", "-c", 'read go; "$@"; read more', "sh", *torchrun], tmp_path) as job:
        with started([*HANGDOC, "watch", job.pid, "--kill"], tmp_path) as watcher:
            watcher.wait_for("Waiting for the job to start its ranks")
            job.process.stdin.write(b"\n")
            job.process.stdin.flush()
            for attempt in (0, 1):
                watcher.wait_for("Watching ranks 0-1 of attempt.py", attempt + 1)
                (tmp_path / f"end-{attempt}").touch()
            watcher.finish()
            assert "FINISHED" in watcher.log
        assert job.process.poll() is None


def test_lone_process_that_later_starts_ranks_is_followed(tmp_path):
    prepare(tmp_path)
    (tmp_path / "main.py").write_text(
        "import subprocess, sys\nprint('ready', flush=True)\ninput()\n"
        "subprocess.run([sys.executable, 'torchrun', '4', 'train.py'])\n"
    )
    with started([sys.executable, "main.py"], tmp_path) as job:
        job.wait_for("ready")
        with started([*HANGDOC, "watch", job.pid], tmp_path) as watcher:
            watcher.wait_for(f"Watching pid {job.pid}")
            job.process.stdin.write(b"\n")
            job.process.stdin.flush()
            watcher.finish(90, status=3)
    assert "Rank 2 skipped vision_tower" in watcher.log


def test_table_in_a_terminal_and_ctrl_c_ends_the_watcher_alone(tmp_path):
    with standin(tmp_path, *ENDLESS) as job, terminal(tmp_path) as screen:
        screen.enter(*HANGDOC, "watch", job.pid, "--kill")
        screen.wait_for("progressing at step")

        def steps():
            rows = [line.split() for line in screen.text.splitlines() if "train.py:" in line]
            return {row[0]: row[row.index(next(cell for cell in row if "train.py:" in cell)) - 1] for row in rows}

        first = wait_until(lambda: len(found := steps()) == 4 and found)
        wait_until(lambda: len(now := steps()) == 4 and all(int(now[rank]) > int(first[rank]) for rank in now))
        assert screen.text.count("NO PROGRESS") == 1
        screen.press("C-c")
        screen.wait_for("status 130")
        assert "Traceback" not in screen.text and "NO PROGRESS" not in screen.text
        job.wait_for(" done", job.log.count(" done") + 8)
