"""Healthy jobs that wait are left alone, and a job that dies of its hang keeps its diagnosis."""

import json
import sys

import pytest

from tests.support import machine
from tests.support.jobs import HANGDOC, launcher_command, started
from tests.support.scenarios import copy_jobs
from tests.support.standin import at_step_3, under_run
from tests.support.warm import forked

pytestmark = pytest.mark.live
RUN = [*HANGDOC, "run", "--report", "report.json"]
POLLS = "import time\nwhile not os.path.exists('go'): time.sleep(0.05)"
# Nothing marks the moment at which hangdoc decides not to act, so this lasts for three stall times.
WORK = "import time\nend = time.monotonic() + 9\nwhile time.monotonic() < end: sorted(range(10**5))\nopen('go', 'w')\n"
HIDDEN_SERVER = f"""
import ctypes, socket
ctypes.CDLL(None).prctl(4, 0)  # not dumpable
server = socket.socket(socket.AF_UNIX)
server.bind("server.socket")
server.listen()
client = server.accept()
{WORK}"""
ASKS = "import socket\nclient = socket.socket(socket.AF_UNIX)\nclient.connect('server.socket')\nclient.recv(1)"
IN_A_THREAD = f"import threading\nthreading.Thread(target=exec, args=({WORK!r}, {{}})).start()\n{POLLS}"


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


@pytest.mark.patient
@pytest.mark.parametrize(
    ("code", "beside"), [(POLLS, WORK), (ASKS, HIDDEN_SERVER), (IN_A_THREAD, "")], ids=["sibling", "server", "thread"]
)
def test_work_that_the_wait_may_lead_to_is_progress(code, beside, tmp_path):
    (tmp_path / "beside.py").write_text(beside)
    ready = "until [ -e server.socket ]; do sleep 0.1; done;" * ("socket" in beside)
    script = ["sh", "-c", f'{sys.executable} beside.py & {ready} "$@"', "sh"]
    prefix = machine.WITHOUT_PTRACE * machine.IS_ROOT  # or the server could not hide
    with under_run(tmp_path, *at_step_3(code), options=["--stall", 3], wrapper=script, prefix=prefix) as job:
        job.finish(60)
    assert "HUNG" not in job.log


@pytest.mark.light
def test_idle_server_with_the_variables_of_srun_is_never_hung(tmp_path):
    given = {"SLURM_PROCID": "0", "SLURM_NTASKS": "1", "SLURM_STEP_ID": "0", "SLURM_JOB_ID": "7", "SLURM_LOCALID": "0"}
    serves = "import socket\nserver = socket.create_server(('127.0.0.1', 0))\nprint('up', flush=True)\nserver.accept()"
    with started([sys.executable, "-c", serves], tmp_path, given) as server:
        server.wait_for("up")
        with started([*HANGDOC, "dump", server.pid, "--save", "saved.json"], tmp_path) as dump:
            dump.finish()
    saved = json.loads((tmp_path / "saved.json").read_text())
    for sample in saved["snapshot"]["ranks"][0]["samples"][:1]:
        sample["time"] -= 3600
    (tmp_path / "saved.json").write_text(json.dumps(saved))
    with started([*HANGDOC, "analyze", "saved.json"], tmp_path) as later:
        later.finish()
    assert "WAITING" in later.log and "no progress for at least 60 min" in later.log


@pytest.mark.patient
@pytest.mark.parametrize(("way", "told"), [("bare", "has not come"), ("poll", "The job runs on")], ids=["sync", "poll"])
def test_job_that_waits_on_purpose_is_told_of_and_finishes(way, told, tmp_path):
    """Its timeout makes the stall time 20 s."""
    copy_jobs(tmp_path)
    command = [*RUN, "--", *launcher_command("torchrun", 2), "on_purpose.py", "--way", way, "--timeout", 40]
    with started(command, tmp_path) as job:
        job.wait_for(told)
        (tmp_path / "go").touch()
        job.finish()
    assert report_in(tmp_path)["verdict"] == "finished"


@pytest.mark.patient
def test_run_keeps_the_diagnosis_of_a_job_that_its_timeout_ends(tmp_path):
    copy_jobs(tmp_path)
    command = [*RUN, "--", *launcher_command("torchrun", 2), "on_purpose.py", "--way", "stuck", "--timeout", 30]
    with started(command, tmp_path) as job:
        job.finish(status=1)
    report = report_in(tmp_path)
    assert (report["verdict"], report["ended_by"], report["findings"][0]["suspect_ranks"]) == ("hung", "job", [0])
    assert job.log.index("HUNG") < job.log.index("Timed out waiting") < job.log.rindex("HUNG")
    assert "moving again" not in job.log


@pytest.mark.patient
def test_watch_calls_a_job_hung_that_times_out_on_a_rank_at_work(tmp_path):
    copy_jobs(tmp_path)
    with forked(["on_purpose.py", "--way", "compute", "--timeout", 25], 2, tmp_path, "torch") as job:
        job.wait_for("step 3", 2)
        with started([*HANGDOC, "watch", job.pid, "--report", "report.json"], tmp_path) as watcher:
            watcher.finish(status=3)
    report = report_in(tmp_path)
    assert "collective timeout of 25 s" in report["reason"] and "moving again" not in watcher.log
    assert (report["findings"][0]["id"], report["findings"][0]["suspect_ranks"]) == ("busy-rank", [0])
