import json
import signal

import pytest

from tests.support.jobs import HANGDOC, hangdoc, started
from tests.support.standin import HANGS, rank_processes, standin

pytestmark = pytest.mark.live
EACH_STEP = "        text = Tensor()\n"


def at_step_3(code):
    return [(HANGS, "False"), (EACH_STEP, f"        if (rank, step) == (1, 3):\n            {code}\n{EACH_STEP}")]


def test_hang_is_reported_and_the_job_is_left_alone(tmp_path):
    with standin(tmp_path) as job:
        done = hangdoc("watch", rank_processes(job)[0].pid, "--save", tmp_path / "saved.json")
        assert [rank.status() for rank in rank_processes(job)] == ["sleeping"] * 4
    assert done.returncode == 3
    assert "Rank 2 skipped vision_tower" in done.stdout
    assert "10 min" in done.stderr
    assert hangdoc("analyze", tmp_path / "saved.json").stdout == done.stdout


def test_stall_time_decides_where_nothing_is_proven(tmp_path):
    with standin(tmp_path, *at_step_3("import time; time.sleep(999)")) as job:
        done = hangdoc("watch", job.pid, "--stall", 6, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["stall_seconds"]) == (3, 6)
    assert report["still_seconds"] >= 6
    assert [(finding["id"], finding["suspect_ranks"]) for finding in report["findings"]] == [("unknown", [1])]


def test_rank_that_computes_past_the_stall_time_is_not_hung(tmp_path):
    one_long_call = "import re, signal; signal.signal(signal.SIGALRM, lambda *_: 1 / 0); signal.alarm(8)"
    compute = (
        f"{one_long_call}\n            try: re.match('(a*)*b', 'a' * 99)\n            except ZeroDivisionError: pass"
    )
    with standin(tmp_path, *at_step_3(compute)) as job:
        done = hangdoc("watch", job.pid, "--stall", 2, "--json")
        job.finish()
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (0, "finished")


def test_one_stopped_rank_runs_into_the_stall_time_and_stays_stopped(tmp_path):
    with standin(tmp_path, *at_step_3("os.kill(os.getpid(), 19)")) as job:
        done = hangdoc("watch", job.pid, "--stall", 6, "--json")
        assert rank_processes(job)[1].status() == "stopped"
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["suspect_ranks"]) == (3, [1])


def test_ctrl_c_ends_the_watcher_alone(tmp_path):
    with standin(tmp_path, *at_step_3("import time; time.sleep(999)")) as job:
        with started([*HANGDOC, "watch", job.pid], tmp_path) as watcher:
            watcher.wait_for("Watching ranks 0-3 of train.py")
            watcher.process.send_signal(signal.SIGINT)
            assert watcher.process.wait(30) == 130
            assert "Traceback" not in watcher.log
        assert [rank.status() for rank in rank_processes(job)] == ["sleeping"] * 4
