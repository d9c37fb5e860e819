"""Real jobs under `run`, with ptrace denied: where their ranks first parted, and that recording changes nothing."""

import json
import re

import pytest

from tests.support import machine
from tests.support.agent import closed_to_ptrace
from tests.support.fixes import PATCH, apply_patch
from tests.support.jobs import HANGDOC, hangdoc, launcher_command, started
from tests.support.pages import first_divergences
from tests.support.scenarios import BY_NAME, copy_jobs, running
from tests.support.scenarios.scenario import Scenario

pytestmark = [pytest.mark.live, pytest.mark.patient, machine.needs_root]
PARTS = Scenario("", "swapped.py", 0, "", []).line


def run(folder, command, ranks=3, options=()):
    copy_jobs(folder)
    watcher = [
        *machine.WITHOUT_PTRACE,
        *HANGDOC,
        "run",
        "--report",
        "report.json",
        "--save",
        "saved.json",
        "--timeout",
        120,
    ]
    watcher += options
    whole = [*watcher, "--", *launcher_command("torchrun", ranks), *command.split()]
    with started(whole, folder, closed_to_ptrace(folder)) as job:
        status = job.process.wait(300)
    return status, json.loads((folder / "report.json").read_text()), job.log


def assert_names_the_swap(report, finding_id, when):
    (finding,) = report["findings"]
    assert (finding["id"], finding["confidence"], finding["suspect_ranks"]) == (finding_id, "high", [1])
    assert finding["location"]["line"] == PARTS
    assert finding["evidence"][:3] == [
        f"First divergence: {when}, call 3: rank 1 entered `adapters.code`; ranks 0,2 entered `adapters.text`; "
        f"swapped.py:{PARTS + 3}, swapped.py:{PARTS + 1}.",
        "The batch of rank 1: tokens Tensor[2, 16], listing Tensor[2, 16].",
        "The batch of ranks 0,2: tokens Tensor[2, 16].",
    ]
    return finding


def test_a_swap_that_stops_the_job_a_step_later(tmp_path):
    status, report, log = run(tmp_path, "swapped.py --at 2 --prefetch 0 --reuse 0")
    assert log.count("loss 2") == 3 and (status, report["verdict"]) == (124, "hung"), log
    finding = assert_names_the_swap(report, "zero3-divergent-module", "step 2")
    assert (finding["step"], sorted(finding["modules"])) == (2, ["adapters.code", "adapters.text"])
    assert first_divergences(tmp_path / "saved.json", tmp_path) == {
        "pass 3 (step 2)": ["path 1", "path 2"],
        "call 3": ["adapters.text", "adapters.code"],
    }


def test_a_swap_that_crashes_keeps_the_jobs_status(tmp_path):
    status, report, log = run(tmp_path, "swapped.py --at 2 --prefetch 0 --reuse 0 --wide 1")
    assert (status, report["verdict"], report["job_exit_status"]) == (1, "failed", 1), log
    assert_names_the_swap(report, "zero3-divergent-module", "step 2")
    assert "First divergence: step 2" in log
    assert json.loads(hangdoc("analyze", tmp_path / "saved.json", "--json").stdout)["findings"] == report["findings"]


def test_a_swap_that_trains_on_the_wrong_weights_to_the_end(tmp_path):
    status, report, log = run(tmp_path, "swapped.py --at 2 --strategy fsdp2")
    assert (status, report["verdict"]) == (0, "finished"), log
    assert_names_the_swap(report, "fsdp-divergent-module", "forward pass 3")


def test_a_crash_over_sizes_in_plain_collectives(tmp_path):
    status, report, log = run(tmp_path, "crossed.py --way size")
    (finding,) = report["findings"]
    assert (status, finding["id"], finding["suspect_ranks"]) == (1, "collective-mismatch", [1]), log
    assert finding["location"]["line"] == Scenario("", "crossed.py", 0, "", [], marker="gathers").line
    marked = first_divergences(tmp_path / "saved.json", tmp_path)
    assert marked == {"call 4": ["all_gather of 4", "all_gather of 4,000"]}


@pytest.mark.exhaustive
def test_a_save_on_rank_0_that_crashes_over_sizes(tmp_path):
    command = "own_loop.py --flaw shards --strategy fsdp2"
    status, report, log = run(tmp_path, command, ranks=2, options=["--report", PATCH])
    (finding,) = report["findings"]
    assert (status, finding["id"], finding["suspect_ranks"]) == (1, "rank-conditional-collective", [0]), log
    assert finding["location"]["line"] == BY_NAME["own-shards"].line
    apply_patch(tmp_path)
    with running(BY_NAME["own-shards"], tmp_path) as job:
        job.finish(120)


def test_a_wait_inside_ddp_is_proven_by_the_flight_recorder(tmp_path):
    status, report, log = run(tmp_path, "optional_head.py --strategy ddp", ranks=2)
    assert (status, report["ended_by"], report["findings"][0]["id"]) == (124, "hang", "unused-parameters"), log


@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
def test_losses_and_graphs_are_the_same_without_the_agent(strategy, tmp_path):
    logs = []
    for options in ([], ["--no-agent"]):
        status, report, log = run(tmp_path, f"compiled.py --strategy {strategy}", ranks=2, options=options)
        assert (status, report["findings"]) == (0, []), log
        logs.append(sorted(re.findall(r"rank \d: (?:loss|compiler) .*", log)))
    assert logs[0] == logs[1] and len(logs[0]) == 2 * (3 + 1)
