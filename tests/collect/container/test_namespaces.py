"""Real namespaces, mostly with the stand-in job. No container runtime is involved."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from hangdoc.diagnose.model.result import Edit
from hangdoc.evidence import fileformat
from hangdoc.supervise.output.patch.from_edits import make_patch
from tests.support import machine, seccomp
from tests.support.container import (
    ID,
    MOUNTED_AT,
    WORKSPACE,
    contained,
    entering,
    first_process,
    inside,
    with_a_mock_docker,
)
from tests.support.fixes import PATCH, apply_patch
from tests.support.jobs import BIN, dump_at_rest, dump_json, hangdoc, started, wait_until
from tests.support.scenarios.scenario import copy_jobs
from tests.support.standin import at_step_3, prepare

pytestmark = [pytest.mark.live, machine.needs_root]

SCRIPT = f"{WORKSPACE}/train.py"
GUILTY_LINE = "if images is not None:"
AS_A_STRANGER = [{"nobody": "54321"}.get(word, word) for word in machine.AS_NOBODY]


@pytest.fixture(scope="module")
def python():
    """Of another version than hangdoc's."""
    return os.path.realpath(machine.python("3.10" if sys.version_info[:2] == (3, 12) else "3.12"))


@contextmanager
def standin(folder, python, *changes):
    prepare(folder / "job", *changes)
    (packages := folder / "job" / "site-packages").mkdir()
    (folder / "job" / "deepspeed").rename(packages / "deepspeed")
    (packages / "deepspeed-0.1.2.dist-info").mkdir()
    env = {"PYTHONPATH": f"{WORKSPACE}/site-packages"}
    with contained(folder, python, [f"{WORKSPACE}/torchrun", 4, SCRIPT], env=env) as job:
        job.wait_for("step 2 done", 4, 30)
        yield job


def until_at_rest(take_a_snapshot, saved):
    def report():
        done = take_a_snapshot()
        assert done.returncode == 0, done.stderr
        found = json.loads(hangdoc("analyze", saved, "--json").stdout)
        return found if found["still_seconds"] is not None else None

    return wait_until(report, 90, "the job to rest")


def assert_diagnosed(report, snapshot):
    finding = report["findings"][0]
    assert (report["verdict"], finding["id"], finding["suspect_ranks"]) == ("hung", "zero3-divergent-module", [2])
    assert finding["location"]["file"] == SCRIPT and not os.path.lexists(WORKSPACE) and not os.path.lexists(MOUNTED_AT)
    assert all(rank["container"]["versions"] == {"deepspeed": "0.1.2"} for rank in report["ranks"])
    told = hangdoc("analyze", snapshot).stdout
    assert any(line.startswith("  > ") and line.endswith(GUILTY_LINE) for line in told.splitlines()), told
    return " ".join(told.split())


@pytest.mark.light
def test_from_outside(tmp_path, python):
    tmp_path.chmod(0o777)
    as_its_owner = ["env", "-C", tmp_path, *machine.AS_NOBODY]  # the folders above are closed to it
    with standin(tmp_path, python) as job:
        report = dump_at_rest(job.pid, "--save", "hang.json", prefix=as_its_owner)
        # By a link, in a file that only the container has under that name.
        snapshot = fileformat.decode((tmp_path / "hang.json").read_bytes())
        patch = make_patch([Edit(SCRIPT, 14, 1, ["        if images:"])], snapshot, is_live=True)
        pids = sorted(rank.pid for rank in first_process(job).children())
        own = [int(re.search(r"NSpid:.*\t(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) for pid in pids]
    told = assert_diagnosed(report, tmp_path / "hang.json")
    assert (patch.folder, patch.in_container) == (MOUNTED_AT, True), patch.refusal
    (tmp_path / "job" / PATCH).write_bytes(patch.diff)
    apply_patch(tmp_path / "job")
    assert GUILTY_LINE not in (tmp_path / "job" / "train.py").read_text()
    pairs = [(rank["pid"], rank["container"]["pid"]) for rank in report["ranks"]]
    assert sorted(pairs) == list(zip(pids, own, strict=True)) and not set(pids) & set(own)
    assert "rank 2 is {} ({})".format(*pairs[2]) in told and f"Docker container {ID[:12]}" in told


@pytest.mark.light
def test_from_inside_by_the_one_file(tmp_path, python):
    with standin(tmp_path, python) as job:
        assert hangdoc("portable", tmp_path / "job" / "one.py").returncode == 0
        (tmp_path / "job" / "base64.py").write_text("raise SystemExit('a module of the job was run')")
        assert inside(job, "id", "-u").stdout == b"1000\n"
        assert b"No module named 'hangdoc'" in inside(job, python, "-c", "import hangdoc").stderr
        command = [python, f"{WORKSPACE}/one.py", "--save", f"{WORKSPACE}/hang.json"]
        report = until_at_rest(lambda: inside(job, *command), saved := tmp_path / "job" / "hang.json")

        (tmp_path / "job" / "refusing").mkdir()
        shutil.copy(seccomp.__file__, tmp_path / "job" / "refusing")
        refused = inside(job, python, f"{WORKSPACE}/refusing/seccomp.py", "EACCES", *command)
    assert "Its PIDs are the container's" in assert_diagnosed(report, saved)
    assert [rank["container"]["host_pid"] for rank in report["ranks"]] == [None] * 4
    assert (refused.returncode, refused.stdout) == (2, b"")
    assert f"docker exec -i --privileged -u 0 {ID[:12]} {python} -I -S - 1 " in refused.stderr.decode()


@pytest.mark.light
def test_the_printed_line_gets_in(tmp_path, python):
    with standin(tmp_path, python) as job:
        refused = hangdoc("dump", first_process(job).pid, prefix=AS_A_STRANGER)
        assert refused.returncode == 2
        (line,) = [line for line in refused.stderr.splitlines() if "docker exec" in line]
        assert "-u 1000:1000" in line or "--privileged" in line  # the latter under Yama
        env = {**os.environ, "PATH": f"{BIN}{os.pathsep}{with_a_mock_docker(job, tmp_path)}"}
        done = subprocess.run(line, shell=True, env=env, capture_output=True, text=True, timeout=90)
    assert done.returncode == 3 and GUILTY_LINE in done.stdout, done.stderr


@pytest.mark.light
def test_waits_are_followed_by_the_hosts_numbers(tmp_path, python):
    """Threads and children are named in the rank's memory by the container's."""
    waits = """
        import subprocess, threading
        bystander = subprocess.Popen(["sleep", "1000"])
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        print("waiting", flush=True)
        subprocess.Popen(["cat"], stdin=subprocess.PIPE).wait()
    """
    with standin(tmp_path, python, *at_step_3(waits)) as job:
        job.wait_for("waiting")
        dump_at_rest(job.pid, "--save", tmp_path / "hang.json")
        rank = json.loads((tmp_path / "hang.json").read_text())["snapshot"]["ranks"][1]
        process = psutil.Process(rank["pid"])
        threads = rank["host_waits"]["processes"][0]["threads"]
        assert {thread["id"] for thread in threads} == {thread.id for thread in process.threads()}
        awaited = [thread["awaits_child"] for thread in threads if thread.get("main")]
        assert awaited == [child.pid for child in process.children() if child.name() == "cat"]


@pytest.mark.light
def test_the_containers_pid_leads_to_a_job_that_was_started_by_exec(tmp_path, python):
    prepare(tmp_path / "job")
    with contained(tmp_path, python, ["-c", "print('idle', flush=True); input()"]) as container:
        container.wait_for("idle")
        command = [*entering(container), "DEMO_TRACER=-1", python, f"{WORKSPACE}/torchrun", 4, SCRIPT]
        with started(command, tmp_path) as job:
            job.wait_for("step 2 done", 4, 30)
            report = dump_at_rest(first_process(container).pid)
    assert report["findings"][0]["suspect_ranks"] == [2]


# The sender is a thread, since a server process would be followed as a companion.
DOWNLOAD = """
import ctypes, socket, threading, time
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)  # for Yama
server = socket.create_server(("127.0.0.1", 0))
client = socket.create_connection(server.getsockname())
def send(connection):
    while True:
        connection.sendall(bytes(1000))
        time.sleep(0.05)
threading.Thread(target=send, args=server.accept()[:1]).start()
print("downloading", flush=True)
client.recv(10**7, socket.MSG_WAITALL)
"""


@pytest.mark.light
@pytest.mark.parametrize("prefix", [[], machine.AS_NOBODY], ids=["root", "owner"])
def test_a_download_in_the_containers_own_network_is_seen(tmp_path, python, prefix):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "fetch.py").write_text(DOWNLOAD)
    with contained(tmp_path, python, ["fetch.py"]) as job:
        job.wait_for("downloading")
        report = dump_json(first_process(job).pid, prefix=prefix)
    assert "downloading" in report["ranks"][0]["doing"]


@pytest.mark.patient
def test_a_real_job_from_both_sides(tmp_path):
    """py-spy gets no native frames from outside, but DDP's wait shows in the Flight Recorder."""
    copy_jobs(tmp_path / "job")
    assert hangdoc("portable", tmp_path / "job" / "one.py").returncode == 0
    # The network is its own, so any port is free.
    command = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", 29511, "optional_head.py"]
    with contained(tmp_path, sys.executable, command, shared=[sys.prefix]) as job:
        job.wait_for("step 3\n", 2)
        reports = [dump_at_rest(job.pid, "--save", outer := tmp_path / "hang.json")]
        collecting = [sys.executable, "-S", f"{WORKSPACE}/one.py", "--save", f"{WORKSPACE}/hang.json"]
        reports.append(until_at_rest(lambda: inside(job, *collecting), inner := tmp_path / "job" / "hang.json"))
    for report, saved in zip(reports, (outer, inner), strict=True):
        finding, told = report["findings"][0], hangdoc("analyze", saved).stdout
        assert (report["verdict"], finding["id"], finding["suspect_ranks"]) == ("hung", "unused-parameters", [1])
        assert report["ranks"][0]["container"]["versions"]["torch"] == importlib.metadata.version("torch")
        assert "if caption is not None:" in told and "hangdoc portable" not in told
