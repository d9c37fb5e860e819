"""Stand-in jobs that the kernel keeps hangdoc out of, read through their agents."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from hangdoc.agent import wire
from hangdoc.collect.system import activity, agents, procfs
from hangdoc.supervise import agent_folder
from tests.support import machine
from tests.support.agent import NOT_DUMPABLE, closed_to_ptrace, first_on_the_path, with_agent
from tests.support.jobs import HANGDOC, hangdoc, started, wait_until
from tests.support.standin import ENDLESS, at_step_3, at_the_start, rank_processes, standin, under_run

pytestmark = [pytest.mark.live, pytest.mark.light, machine.needs_root]
DIVERGENT = "zero3-divergent-module"
# PyDLL keeps the GIL, and any signal that reached this thread would end the pause.
HOLDS_THE_GIL = at_step_3("import ctypes; print('holding', flush=True)\nctypes.PyDLL(None).pause()")
STOPS = at_step_3("import signal; print('holding', flush=True)\nos.kill(os.getpid(), signal.SIGSTOP)")
REPORTS = ["--report", "report.json"]


def blind_run(folder, *changes, options=(), prefix=machine.WITHOUT_PTRACE, env=None, **more):
    env = {**closed_to_ptrace(folder), **(env or {})}
    return under_run(folder, *changes, options=[*REPORTS, *options], prefix=prefix, env=env, **more)


def report_after(job, folder, status=124):
    assert job.process.wait(60) == status, job.log
    return json.loads((folder / "report.json").read_text())


def blind_dump(job, *options, prefix=machine.WITHOUT_PTRACE):
    """The first report that has stacks of a job at rest."""

    def at_rest():
        done = hangdoc("dump", job.pid, "--all-ranks", "--json", *options, prefix=prefix)
        assert done.stdout, done.stderr
        return (report := json.loads(done.stdout))["still_seconds"] and report

    return wait_until(at_rest, 60)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def gist(report):
    finding = report["findings"][0]
    return finding["id"], finding["suspect_ranks"], finding["modules"], finding["location"]["line"], finding["values"]


def sources(report):
    return {rank["source"] for rank in report["ranks"]}


@pytest.fixture(scope="module")
def by_py_spy(tmp_path_factory):
    with standin(tmp_path_factory.mktemp("plain")) as job:
        report = blind_dump(job, prefix=())
    assert sources(report) == {"py-spy"} and report["findings"][0]["values"]
    return gist(report)


@pytest.mark.parametrize("version", machine.JOB_PYTHONS)
def test_run_gives_what_py_spy_gives(version, by_py_spy, tmp_path):
    with blind_run(tmp_path, python=machine.python(version)) as job:
        report = report_after(job, tmp_path)
    assert (sources(report), gist(report), report["notes"]) == ({"agent"}, by_py_spy, [])


def test_the_denial_is_real_and_dump_uses_the_agents(by_py_spy, tmp_path):
    with blind_run(tmp_path, options=["--no-kill"]) as job:
        rank = rank_processes(job)[0].pid
        attempt = subprocess.run([*machine.WITHOUT_PTRACE, "head", "-c0", f"/proc/{rank}/mem"], capture_output=True)
        assert b"Permission denied" in attempt.stderr
        assert hangdoc("dump", job.pid, "--no-agent", prefix=machine.WITHOUT_PTRACE).returncode == 2
        assert gist(blind_dump(job)) == by_py_spy


def test_as_a_user_who_is_not_root(by_py_spy, tmp_path):
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    options, env = ["--report", "open/report.json"], closed_to_ptrace(tmp_path)
    with under_run(tmp_path, options=options, prefix=machine.AS_NOBODY, env=env) as job:
        report = report_after(job, tmp_path / "open")
    assert (sources(report), gist(report)) == ({"agent"}, by_py_spy)


def test_a_folder_that_was_written_out(by_py_spy, tmp_path):
    line = hangdoc("agent", tmp_path / "a b").stdout
    (tmp_path / "start").write_text(f'{line}exec "$@"\n')
    prefix = [*machine.WITHOUT_PTRACE, "sh", "start"]
    with standin(tmp_path, prefix=prefix, env=closed_to_ptrace(tmp_path), python=machine.python("3.9")) as job:
        report = blind_dump(job)
    assert (sources(report), gist(report)) == ({"agent"}, by_py_spy)


def test_one_line_in_the_script(by_py_spy, tmp_path):
    line = ("import os\n", f"import os; import hangdoc.agent; hangdoc.agent.install(); {NOT_DUMPABLE}")
    with standin(tmp_path, line, prefix=machine.WITHOUT_PTRACE) as job:
        report = blind_dump(job)
    assert (sources(report), gist(report)) == ({"agent"}, by_py_spy)


def test_a_stopped_rank_is_read_all_the_same(tmp_path):
    with blind_run(tmp_path, *STOPS, options=["--stall", 5]) as job:
        finding = report_after(job, tmp_path)["findings"][0]
    assert (finding["id"], finding["suspect_ranks"]) == ("rank-stopped", [1])
    assert "SIGSTOP" in (tmp_path / "train.py").read_text().splitlines()[finding["location"]["line"] - 1]


def holders_line(report, folder):
    (group,) = (group for group in report["groups"] if group["ranks"] == [1])
    return (folder / "train.py").read_text().splitlines()[group["frames"][0]["line"] - 1]


def test_a_native_call_that_holds_the_gil_under_run(tmp_path):
    with blind_run(tmp_path, *HOLDS_THE_GIL, options=["--stall", 5]) as job:
        assert "pause()" in holders_line(report_after(job, tmp_path), tmp_path)


@pytest.mark.parametrize("trouble", [HOLDS_THE_GIL, STOPS], ids=["gil", "stopped"])
def test_a_dump_reads_a_rank_that_cannot_answer_and_sends_it_no_signal(trouble, tmp_path):
    handlers = at_the_start("""
        import faulthandler, signal
        faulthandler.enable()
        faulthandler.dump_traceback_later(600)
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, lambda number, _: print("got", number, flush=True))
    """)
    with blind_run(tmp_path, *trouble, handlers) as job:
        job.wait_for("holding")
        assert re.search(r"pause\(\)|SIGSTOP", holders_line(blind_dump(job), tmp_path))
        assert "got" not in job.log and "step 3 done" not in job.log


def test_run_says_at_the_start_that_the_agent_did_not_load(tmp_path):
    with under_run(tmp_path, *ENDLESS, wrapper=["env", "-u", "PYTHONPATH"]) as job:
        job.wait_for("The agent did not load in ranks 0-3.", seconds=30)


def test_no_agent_leaves_the_environment_alone():
    script = "import os, sys; print(hasattr(sys, '_hangdoc_agent'), 'HANGDOC_RUN' in os.environ)"
    assert hangdoc("run", "--no-agent", "--", sys.executable, "-c", script).stdout == "False False\n"
    assert hangdoc("run", "--", sys.executable, "-c", script).stdout == "True True\n"


@pytest.mark.parametrize("version", machine.JOB_PYTHONS)
def test_it_is_light_silent_and_keeps_a_sitecustomize(version, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 1\n")
    script = """if 1:
        import signal, sitecustomize, sys, threading
        heavy = {"socket", "json", "logging", "inspect", "subprocess", "hangdoc"} & sys.modules.keys()
        handlers = [signal.getsignal(number) for number in range(1, 32)]
        print(sitecustomize.MINE, heavy, sys.path, threading.enumerate()[1:], handlers, signal.getitimer(0))
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []), sys.gettrace(), sys.getprofile())
    """
    env = {**os.environ, **first_on_the_path(tmp_path), "RANK": "0"}
    command = [machine.python(version), "-W", "error", "-c", script]
    plain = subprocess.run(command, env=env, capture_output=True, text=True)
    watched = hangdoc("run", "--", *command, env=env)
    assert (watched.stdout, watched.stderr) == (plain.stdout, "") and plain.stdout.startswith("1 ")


@pytest.mark.parametrize("order", ["own hidden", "own apart hidden", "apart own hidden"])
@pytest.mark.parametrize("watcher", [[], [*HANGDOC, "run", "--"]], ids=["alone", "run"])
def test_written_into_a_folder_that_has_the_jobs_own_modules(order, watcher, tmp_path):
    files = {"own/library.py": "", "hidden/sitecustomize.py": "import library; MINE = 1; print('ran')"}
    write(tmp_path, files)
    for name in ("own", "apart"):
        agent_folder.write(tmp_path / name)
    script = """if 1:
        import sitecustomize, sys
        agent, part = sys.modules["_hangdoc_agent"], sys.modules["_hangdoc_agent.process"]
        print(sitecustomize.MINE, part.__file__.startswith(agent.__path__[0]), sys.path.count(sys.argv[1]))
    """
    path = f"PYTHONPATH={os.pathsep.join(str(tmp_path / name) for name in order.split())}"
    inner = ["sh", "-c", f'{path.replace("=", "=${PYTHONPATH:+$PYTHONPATH:}")} exec "$@"', "sh"]
    with started([*watcher, *inner, sys.executable, "-c", script, tmp_path / "own"], tmp_path) as job:
        job.finish(30)
    assert job.log == "ran\n1 True 1\n"


def asked(pid, request, user=None):
    """As any program could."""
    script = f"""if 1:
        import socket, sys
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect("\\0{wire.name_of(pid)}")
            try:
                connection.sendall({request!r})
                sys.stdout.buffer.write(connection.recv(99))
            except ConnectionError:
                pass
    """
    return subprocess.run([*(user or []), sys.executable, "-c", script], capture_output=True, check=True).stdout


def test_the_channel_answers_its_own_user_and_its_own_requests(tmp_path):
    with standin(tmp_path, env=with_agent(tmp_path)) as job:
        pid = rank_processes(job)[0].pid
        assert asked(pid, b"hello", machine.AS_NOBODY) == b""
        for request in (b"read ../1/environ", b"read mem", b"read cwd/train.py", b"print(1)", b"\xff\0 \xff"):
            assert asked(pid, request) == wire.FAILED
        assert asked(pid, b"link cwd") == wire.DONE + bytes(tmp_path)


def test_what_the_agent_does_for_another_hangdoc_is_not_the_jobs_work(tmp_path):
    script = "import signal; print('ready', flush=True); signal.pause()"
    with started([sys.executable, "-c", script], tmp_path, with_agent(tmp_path, RANK="0")) as job:
        job.wait_for("ready\n")
        wait_until(lambda: psutil.Process(job.pid).status() == psutil.STATUS_SLEEPING)
        before = activity.spent_beneath(job.pid)[1]
        assert asked(job.pid, b"read maps").startswith(wire.DONE) and agents.known(job.pid) is None
        assert activity.spent_beneath(job.pid)[1] == before
        assert list(activity.read(job.pid, procfs.read_stat(job.pid)).threads) == [job.pid]


CHILDREN = """
import multiprocessing, os, sys

def child(way):
    print(way, os.getpid(), flush=True)
    multiprocessing.Event().wait()

if __name__ == "__main__":
    for way in ("fork", "spawn", "forkserver"):
        multiprocessing.get_context(way).Process(target=child, args=(way,)).start()
"""


def test_each_child_has_an_agent_of_its_own(tmp_path):
    (tmp_path / "job.py").write_text(CHILDREN)
    with started([sys.executable, "job.py"], tmp_path, with_agent(tmp_path, RANK="0")) as job:
        job.wait_for("\n", 3)
        for pid in (int(line.split()[1]) for line in job.log.splitlines()):
            assert asked(pid, b"hello").endswith(b" memory")
            held = [os.readlink(file) for file in Path(f"/proc/{pid}/fd").iterdir()]
            assert [file for file in held if file.endswith("/mem")] == [f"/proc/{pid}/mem"]


def test_a_job_that_closes_every_descriptor_keeps_what_it_opens_next(tmp_path):
    script = """if 1:
        import os
        os.closerange(3, 1024)
        files = [os.open("own", os.O_WRONLY | os.O_CREAT) for _ in range(300)]
        print("ready", flush=True)
        input()
        if os.fork() == 0:
            print(sum(os.write(file, b"") + 1 for file in files), flush=True)
            os._exit(0)
        os.wait()
    """
    with started([sys.executable, "-c", script], tmp_path, with_agent(tmp_path, RANK="0")) as job:
        job.wait_for("ready")
        with socket.socket(socket.AF_UNIX) as connection, suppress(ConnectionError):
            connection.connect(f"\0{wire.name_of(job.pid)}")
            connection.sendall(b"hello")
            assert socket.recv_fds(connection, 99, 2)[1] == []
        job.process.communicate(b"\n")
    assert job.log == "ready\n300\n" and (tmp_path / "own").read_bytes() == b""


@pytest.mark.parametrize(
    "script",
    [
        "thread = threading.Thread(target=lambda: os.fork() and os.wait()); thread.start(); thread.join()",
        "time.sleep(0.1); os.dup2(os.open('/dev/null', 0), 3); assert os.open('/dev/null', 0) == 4",
        "subprocess.run('true', preexec_fn=lambda: len(os.listdir('/proc/self/task')) == 1 or os._exit(1), check=True)",
    ],
    ids=["fork-from-a-thread", "descriptor-numbers", "preexec"],
)
def test_a_rank_can_do_what_it_could_without(script, tmp_path):
    command = [sys.executable, "-c", f"import os, subprocess, sys, threading, time; sys._hangdoc_agent; {script}"]
    with started(command, tmp_path, with_agent(tmp_path, RANK="0")) as job:
        job.finish(30)


def test_what_a_signal_handler_raises_inside_the_recorder_reaches_the_job(tmp_path):
    (tmp_path / "torch/distributed").mkdir(parents=True)
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/distributed/distributed_c10d.py").write_text("""if 1:
        import os, signal
        class GroupMember:
            WORLD = property(lambda self: signal.raise_signal(signal.SIGTERM))  # only the recorder asks for it
        GroupMember = GroupMember()
        def _rank_not_in_group(group): pass
        def barrier(): _rank_not_in_group(None)
    """)
    script = """if 1:
        import signal, torch.distributed.distributed_c10d as c10d
        signal.signal(signal.SIGTERM, lambda *_: int("preempted"))
        c10d.barrier()
    """
    done = hangdoc("run", "--", sys.executable, "-c", script, cwd=tmp_path)
    assert done.returncode == 1 and done.stderr.endswith("'preempted'\n")


@pytest.mark.parametrize("mount", ["-o ro", "-o size=4k"])
def test_temporary_folders_that_are_read_only_or_full(mount, by_py_spy, tmp_path):
    (tmp_path / "temporary").mkdir()
    steps = [f"mount -t tmpfs {mount} none {at}; head -c 9999 /dev/zero >{at}/x" for at in ("/dev/shm", "temporary")]
    prefix = ["unshare", "--mount", "sh", "-c", f'{"; ".join(steps)}; exec "$@"', "sh", *machine.WITHOUT_PTRACE]
    with blind_run(tmp_path, prefix=prefix, env={"TMPDIR": str(tmp_path / "temporary")}) as job:
        assert gist(report_after(job, tmp_path)) == by_py_spy


def test_the_job_runs_on_and_forks_after_hangdoc_is_killed(tmp_path):
    forks = ("        text = Tensor()\n", "        os.fork() or os._exit(0); os.wait(); text = Tensor()\n")
    with under_run(tmp_path, *ENDLESS, forks) as job:
        ours = [each for each in psutil.Process(job.pid).children() if each.cmdline()[: len(HANGDOC)] == HANGDOC]
        for pid in (job.pid, *(each.pid for each in ours)):
            os.kill(pid, signal.SIGKILL)
        job.wait_for(" done", job.log.count(" done") + 40, despite_its_end=True)
        assert "Traceback" not in job.log


def test_frameworks_whose_internals_are_unknown(tmp_path):
    files = {
        "torch/__init__.py": "",
        "torch/_dynamo/eval_frame.py": "",
        "torch/distributed/fsdp/fully_sharded_data_parallel.py": "",
        "torch/distributed/distributed_c10d.py": """if 1:
            def _rank_not_in_group(*groups, other=None): return "answer"
            def all_reduce(): return _rank_not_in_group(1, 2, other=3)
        """,
    }
    write(tmp_path, files)
    script = """if 1:
        import torch.distributed.distributed_c10d as c10d, torch.distributed.fsdp.fully_sharded_data_parallel
        print(c10d.all_reduce(), c10d.all_reduce(), type(c10d.__loader__).__name__)
        import torch._dynamo.eval_frame
    """
    done = hangdoc("run", "--", sys.executable, "-c", script, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "answer answer SourceFileLoader\n", "")
