"""Who gets a job's memory from its agent: the `run` that started it, and whoever could read it anyway."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from hangdoc.agent import wire
from hangdoc.collect.discovery.markers import VARIABLES
from tests.support import machine
from tests.support.agent import closed_to_ptrace, with_agent
from tests.support.jobs import HANGDOC, dump_at_rest, hangdoc, is_alive, started, wait_until
from tests.support.standin import prepare, rank_processes, under_run

pytestmark = [pytest.mark.live, pytest.mark.light, machine.needs_root]
RUN = [*HANGDOC, "run", "--no-kill", "--"]
SECRET = "hunter2-of-the-job"
VISITOR = """
import json, os, socket, sys

answers = []
for address, request, *file in json.loads(sys.argv[1]):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect("\\0" + address)
        socket.send_fds(connection, [request.encode()], [os.open(*file)] if file else [])
        text, descriptors, _, _ = socket.recv_fds(connection, 1 << 16, 4)
        answers.append([text.decode(), len(descriptors)])
print(json.dumps(answers))
"""


def visit(*requests, prefix=machine.WITHOUT_PTRACE):
    """As any program of the user's could. Each request is an address, a text, and perhaps a file and flags to open."""
    return json.loads(subprocess.check_output([*prefix, sys.executable, "-c", VISITOR, json.dumps(requests)]))


def gist(report):
    finding = report["findings"][0]
    return report["verdict"], finding["id"], finding["suspect_ranks"], finding["location"], finding["values"]


def deputies(job):
    found = []
    for each in job.processes():
        with suppress(psutil.Error):
            found += [each] * (each.cmdline()[3:4] == ["deputy"])
    return found


@pytest.fixture(scope="module")
def hung(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hung")
    env = {**closed_to_ptrace(folder), "API_KEY": SECRET}
    with under_run(folder, options=["--no-kill"], prefix=machine.WITHOUT_PTRACE, env=env) as job:
        yield job


def test_a_visitor_without_ptrace_gets_no_memory_and_no_secret(hung):
    rank = rank_processes(hung)[0].pid
    agent, run, memory = wire.name_of(rank), wire.address_of_run(hung.pid), f"/proc/{rank}/mem"
    for address, hello in ((agent, "hello"), (run, f"hello {rank}")):
        wrong = [(), ("/proc/self/mem", os.O_RDONLY), ("/dev/zero", os.O_RDONLY), (memory, os.O_PATH)]
        assert [count for _, count in visit(*((address, hello, *proof) for proof in wrong))] == [0] * len(wrong)
        assert visit((address, hello, memory, os.O_RDONLY), prefix=())[0][1] >= 1
    refused = ["read syscall", "read io", "read fdinfo/0", "list fd", "link cwd", "link fd/0"]
    assert visit(*((agent, request) for request in refused)) == [["-", 0]] * len(refused)
    (environment, _), (maps, _) = visit((agent, "read environ"), (agent, "read maps"))
    assert "RANK=0" in environment and SECRET not in environment
    assert "/libc.so" in maps and "r-xp" not in maps
    assert SECRET in visit((agent, "read environ", memory, os.O_RDONLY), prefix=())[0][0]
    assert wire.SHOWN_VARIABLES == VARIABLES


def test_the_process_that_holds_the_memory_is_closed_and_is_not_above_the_job(tmp_path):
    command = [*machine.WITHOUT_PTRACE, *RUN, "sh", "-c", f"echo $$ ${wire.RUN_VARIABLE}; read line"]
    with started(command, tmp_path) as job:
        job.wait_for("\n")
        shell, *_, reader = job.log.split()  # the one whom Yama is told to let in, with all beneath it
        assert psutil.Process(int(reader)) not in psutil.Process(int(shell)).parents()
        attempt = [*machine.WITHOUT_PTRACE, "head", "-c0"]
        subprocess.run([*attempt, f"/proc/{shell}/mem"], check=True)
        wait_until(lambda: b"denied" in subprocess.run([*attempt, f"/proc/{reader}/mem"], capture_output=True).stderr)


def test_watch_beside_run_gives_what_ptrace_gives(hung, tmp_path):
    expected = gist(dump_at_rest(hung.pid, "--no-agent"))
    command = [*machine.WITHOUT_PTRACE, *HANGDOC, "watch", hung.pid, "--report", "report.json", "--save", "saved.json"]
    with started(command, tmp_path) as watch:
        wait_until(lambda: deputies(hung))[0].kill()  # it gets another
        watch.finish(60, status=3)
    assert gist(json.loads((tmp_path / "report.json").read_text())) == expected
    assert SECRET not in (tmp_path / "saved.json").read_text()
    wait_until(lambda: not deputies(hung))


def test_ranks_that_each_have_a_run_of_their_own(tmp_path):
    """As under `srun hangdoc run`."""
    prepare(tmp_path)
    launcher = (tmp_path / "torchrun").read_text()
    assert "[sys.executable, " in launcher
    (tmp_path / "torchrun").write_text(launcher.replace("[sys.executable, ", f"[*{RUN!r}, sys.executable, "))
    with started([sys.executable, tmp_path / "torchrun", 4, tmp_path / "train.py"], tmp_path) as job:
        job.wait_for("step 2 done", 4, 60)
        report = dump_at_rest(job.pid, prefix=machine.WITHOUT_PTRACE)
        assert gist(report) == gist(dump_at_rest(job.pid, "--no-agent"))
    assert [(rank["id"], rank["source"]) for rank in report["ranks"]] == [(id, "agent") for id in "0123"]


@pytest.mark.parametrize("way", ["folder", "line"])
def test_a_job_that_chose_the_agent_lends_to_its_user_under_run_too(way, tmp_path):
    line = "import hangdoc.agent; hangdoc.agent.install()" if way == "line" else "pass"
    script = f"import os, signal; {line}; print(os.getpid(), flush=True); signal.pause()"
    env = with_agent(tmp_path, RANK="0") if way == "folder" else {}
    with started([*RUN, sys.executable, "-c", script], tmp_path, env) as job:
        job.wait_for("\n")
        assert visit((wire.name_of(int(job.log.split()[0])), "hello"))[0][1] == 1


def test_whoever_takes_the_name_of_a_run_that_was_killed_is_not_greeted(tmp_path):
    script = f"echo ready; read line; {sys.executable} -c 'import sys; sys._hangdoc_agent; print(\"loaded\")'"
    with started([*RUN, "sh", "-c", script], tmp_path) as job, socket.socket(socket.AF_UNIX) as successor:
        job.wait_for("ready")
        name = wire.address_of_run(job.pid)
        ours = [job.pid, *(each.pid for each in psutil.Process(job.pid).children() if each.name() != "sh")]
        os.kill(job.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, ours)) and f"@{name}" not in Path("/proc/net/unix").read_text())
        successor.bind(f"\0{name}")
        successor.listen()
        os.write(job.process.stdin.fileno(), b"\n")
        job.wait_for("loaded", despite_its_end=True)
        successor.settimeout(10)
        with successor.accept()[0] as connection:
            assert socket.recv_fds(connection, 99, 2)[:2] == (b"", [])


def test_a_job_in_a_pid_namespace_of_its_own_still_greets_its_run():
    script = "import sys; print(sys._hangdoc_agent.is_announced)"
    command = [*RUN, "unshare", "--pid", "--fork", "--mount-proc", sys.executable, "-c", script]
    assert subprocess.check_output(command, text=True) == "True\n"


def test_the_one_file_asks_run_too(hung, tmp_path):
    assert hangdoc("portable", tmp_path / "look.py").returncode == 0
    command = [*machine.WITHOUT_PTRACE, sys.executable, "-I", "-S", "look.py", str(hung.pid), "--save", "saved.json"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=60)
    report = json.loads(hangdoc("analyze", tmp_path / "saved.json", "--json").stdout)
    assert report["findings"][0]["suspect_ranks"] == [2] and report["findings"][0]["values"]


def test_a_dump_beside_run_as_a_user_who_is_not_root(tmp_path):
    with under_run(tmp_path, options=["--no-kill"], prefix=machine.AS_NOBODY, env=closed_to_ptrace(tmp_path)) as job:
        report = dump_at_rest(job.pid, prefix=machine.AS_NOBODY)
    assert {rank["source"] for rank in report["ranks"]} == {"agent"} and report["findings"][0]["suspect_ranks"] == [2]
