"""Stand-in jobs that wait for a stand-in server. Real torch jobs do so in test_scenarios.py."""

import json
import os
import re
import shlex
import signal
import sys

import psutil
import pytest

from tests.support import servers
from tests.support.jobs import HANGDOC, JOBS, dump_at_rest, hangdoc, started, wait_until
from tests.support.servers import asking, chain_of, client, marked_line, reward_server
from tests.support.standin import at_step_3, rank_processes, standin, under_run

pytestmark = [pytest.mark.live, pytest.mark.light]


@pytest.mark.parametrize(
    ("kind", "how", "marker", "says"),
    [
        ("asyncio", "by_a_pool", "awaits", "awaits something that has not come"),
        ("unix", "without_the_newline", "reads", r"at @reward-\d+\n.* waits for more of the request"),
        ("engine", "by_asyncio", "stuck", r"child process \d+ .* waits for `model_lock`"),
    ],
)
def test_stuck_server_is_named_despite_its_heartbeat_and_its_polling(kind, how, marker, says, tmp_path):
    with reward_server(tmp_path, kind, "stuck") as server, client(tmp_path, how) as job:
        report = dump_at_rest(job.pid)
    (finding,) = report["findings"]
    assert (report["verdict"], finding["id"]) == ("waiting", "blocking-io")
    assert f"server {server.pid} " in finding["summary"] and re.search(says, chain_of(report))
    assert finding["location"]["line"] == marked_line(JOBS / "reward_server.py", marker)


def test_stopped_server_that_has_not_accepted_the_connection(tmp_path):
    with reward_server(tmp_path, "single", "steps") as server:
        os.kill(server.pid, signal.SIGSTOP)
        with client(tmp_path, "by_urllib") as job:
            (finding,) = dump_at_rest(job.pid)["findings"]
        assert psutil.Process(server.pid).status() == psutil.STATUS_STOPPED
    assert f"kill -CONT {server.pid}" in finding["fixes"][0]["detail"]
    assert "has not accepted this connection" in finding["evidence"][0]


def test_job_outlives_the_stall_time_while_its_server_computes(tmp_path):
    """The server has a rank's variables. As a job of its own, with its main thread at rest, it would count as hung."""
    servers.copy_to(tmp_path)
    server = f"env RANK=0 WORLD_SIZE=2 {shlex.join(servers.command('unix', 'computes', 10))}"
    script = ["sh", "-c", f'(until [ -e wanted ]; do sleep 0.05; done; exec {server}) & "$@"', "sh"]
    code = """
        import pathlib, reward_client, time
        pathlib.Path("wanted").touch()
        while not (os.path.exists("address") and os.path.getsize("address")):
            time.sleep(0.05)
        reward_client.ask("by_unix")
    """
    with under_run(tmp_path, *at_step_3(code), options=["--stall", 5], wrapper=script) as job:
        job.finish(60)


def test_server_that_inherits_the_variables_of_its_pod_is_no_second_job(tmp_path):
    servers.copy_to(tmp_path)
    pod = {"RANK": "0", "WORLD_SIZE": "2"}
    server = shlex.join(servers.command("threads", "stuck"))
    with standin(tmp_path, prefix=["env", "-u", "RANK", "sh", "-c", f'RANK=0 {server} & "$@"', "sh"], env=pod) as job:
        job.wait_for("serving")
        assert "There are 2 jobs" in hangdoc("dump", job.pid).stderr
        report = dump_at_rest(job.pid, prefix=["env", *map("=".join, pod.items())])
    assert (report["verdict"], [rank["rank"] for rank in report["ranks"]]) == ("hung", [0, 1, 2, 3])


@pytest.mark.parametrize(("rest", "says"), [("", "left behind"), ("; wait $server", "still waited")])
def test_stuck_server_that_the_script_started_does_not_hold_its_pipe_open(rest, says, tmp_path):
    servers.copy_to(tmp_path)
    server = shlex.join(servers.command("threads", "stuck"))
    script = f'{server} & server=$!; sleep 999 & until [ -s address ]; do sleep 0.05; done; "$@"{rest}'
    piped = ["bash", "-c", 'set -o pipefail; "$@" 2>&1 | tee', "-"]
    options = ["--stall", 4, "--report", "report.json"]
    with under_run(
        tmp_path, *asking("by_urllib"), options=options, prefix=piped, wrapper=["sh", "-c", script, "sh"]
    ) as job:
        job.finish(60, status=124)
        assert job.processes() == []
    report = json.loads((tmp_path / "report.json").read_text())
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1, 2, 3]
    assert "(reward_server.py) waits for `model_lock`" in chain_of(report) and says in job.log


def test_server_that_was_started_apart_outlives_the_job(tmp_path):
    with reward_server(tmp_path, "threads", "stuck") as server:
        with under_run(tmp_path, *asking("by_urllib"), options=["--stall", 4]) as job:
            job.finish(60, status=124)
        assert f"server {server.pid} " in job.log and server.process.poll() is None


@pytest.mark.parametrize("is_named", [False, True])
def test_watch_ends_a_server_that_a_rank_started_unless_it_is_named(is_named, tmp_path):
    servers.copy_to(tmp_path)
    code = f"""
        import multiprocessing, reward_client, subprocess
        manager = multiprocessing.Manager()
        subprocess.Popen({servers.command("unix", "stuck")}, stdout=subprocess.PIPE).stdout.readline()
        reward_client.ask("by_unix")
    """
    with standin(tmp_path, *at_step_3(code)) as job:
        (server,) = wait_until(lambda: [each for each in job.processes() if "reward_server.py" in each.cmdline()])
        done = hangdoc("watch", job.pid, "--stall", 4, "--kill", *["--also", server.pid] * is_named)
        assert done.returncode == 3, done.stderr
        wait_until(lambda: job.process.poll() is not None)
        assert job.processes() == [server] * is_named
    assert ("Left running" in done.stderr) == is_named


def test_also_counts_the_work_of_a_process_that_no_socket_leads_to(tmp_path):
    (tmp_path / "render.py").write_text("import time\nfor frame in range(10**4):\n    time.sleep(0.2)\n")
    polls = at_step_3("import time\nprint('polling')\nwhile not os.path.exists('frames'):\n    time.sleep(0.1)")
    with started([sys.executable, "render.py"], tmp_path) as other, standin(tmp_path, *polls) as job:
        job.wait_for("polling")
        report = dump_at_rest(job.pid, "--also", other.pid)
        assert report["verdict"] == "waiting"
        assert f"server {other.pid} (render.py) is at work" in chain_of(report)
        assert "server" not in chain_of(dump_at_rest(job.pid))
        for wrong, complaint in ((job.pid, "the job itself"), (rank_processes(job)[2].pid, "a rank or the launcher")):
            done = hangdoc("dump", job.pid, "--also", wrong)
            assert done.returncode == 2 and complaint in done.stderr


def test_also_with_a_process_that_has_gone_starts_nothing(tmp_path):
    with started(["true"], tmp_path) as gone:
        gone.finish()
    with started([*HANGDOC, "run", "--also", gone.pid, "--", "touch", "ran"], tmp_path) as job:
        job.finish(status=125)
    assert "there is no such process" in job.log and not (tmp_path / "ran").exists()
