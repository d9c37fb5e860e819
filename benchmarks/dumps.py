"""Whether `analyze` finds, in what real tools write of the scenarios' jobs, the id and ranks of a live look.

The dumps are kept in FOLDER, and only those that it lacks are taken.
"""

import argparse
import shutil
import subprocess
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.errors import CannotLook
from hangdoc.supervise.analyze import load
from tests.support.jobs import BIN
from tests.support.scenarios import SCENARIOS, copy_jobs
from tests.support.warm import forked

PY_SPY = {"py-spy": [], "py-spy-locals": ["--locals"]}
OWN = ("faulthandler", "traceback", "pickles")
OUTCOMES = ("first", "same ranks", "later", "abstains", "other")
# A rank that is stopped or dead, or keeps the GIL, writes no dump. Some others need a launcher of their own.
KEEP_THE_GIL = ("host-prepare", "host-delegate", "lookalike-compute")
CHOSEN = [
    each
    for each in SCENARIOS
    if not callable(each.launchers[0])
    and not each.missing
    and each.finding != "rank-stopped"
    and each.name not in KEEP_THE_GIL
]
STARTING = threading.Lock()


def stacks(pids, options):
    commands = ([BIN / "py-spy", "dump", "--pid", str(pid), *options] for pid in pids)
    return [subprocess.run(command, capture_output=True).stdout for command in commands]


@contextmanager
def stuck(scenario, **env):
    with tempfile.TemporaryDirectory() as name, ExitStack() as running:
        copy_jobs(folder := Path(name))
        command = ["leaves_dumps.py", *scenario.command.split()]
        with STARTING:
            job = running.enter_context(forked(command, scenario.ranks, folder, "trainers", env))
        if scenario.ready:
            scenario.ready(job, folder)
        else:
            job.wait_for(scenario.last_logged, scenario.ranks, 60)
        yield job, folder


def take_timeouts(scenario, target):
    with stuck(scenario, TIMEOUT_SECONDS="8") as (job, _):
        job.wait_for("Traceback", 1, 15)
        time.sleep(2)  # for the other ranks that time out
        (target / "timeouts").mkdir()
        shutil.copy(job.log_file, target / "timeouts" / "job.log")


def take_dumps(scenario, target):
    with stuck(scenario, TORCH_FR_BUFFER_SIZE="2000") as (job, folder):
        pids = [each.pid for each in sorted(psutil.Process(job.pid).children(), key=lambda each: each.pid)]
        before = None
        for _ in range(6):  # a busy rank never comes to rest
            time.sleep(1)
            if before == (before := stacks(pids, [])):
                break
        for tool, options in PY_SPY.items():
            (folder / tool).mkdir()
            for rank, text in enumerate(stacks(pids, options)):
                (folder / tool / f"rank{rank}.txt").write_bytes(text)
        (folder / "dump-now").touch()
        job.wait_for("dumped\n", len(pids), 20)
        for tool in (*PY_SPY, *OWN):
            shutil.copytree(folder / tool, target / tool)


def outcome(scenario, folder):
    try:
        findings = diagnose(load([str(folder)], [])).findings
    except CannotLook:
        findings = []
    found = [(each.id, each.suspect_ids) for each in findings]
    right = scenario.finding, list(map(str, scenario.suspects))
    if found[:1] == [right]:
        return "first", findings
    if right in found:
        return "later", findings
    if not found or found[0][0] == "unknown":
        return "abstains", findings
    return "same ranks" if found[0][1] == right[1] else "other", findings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no job after so long")
    parser.add_argument("--misses", action="store_true", help="list them")
    options = parser.parse_args()
    end = time.monotonic() + options.seconds

    def take(scenario):
        target = options.folder / scenario.name
        try:
            for way, tool in ((take_dumps, "py-spy"), (take_timeouts, "timeouts")):
                if not (target / tool).exists() and time.monotonic() < end:
                    way(scenario, target)
        except AssertionError as error:
            print(f"Not taken of {scenario.name}: {str(error).splitlines()[0]}")

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(take, CHOSEN))
    print("In brackets, those whose first finding is `medium`.")
    print("| dump | jobs |", " | ".join(OUTCOMES), "|")
    for tool in (*PY_SPY, *OWN, "timeouts"):
        taken = [each for each in CHOSEN if (options.folder / each.name / tool).exists()]
        counts, sure = Counter(), Counter()
        for scenario in taken:
            kind, findings = outcome(scenario, options.folder / scenario.name / tool)
            counts[kind] += 1
            sure[kind] += bool(findings) and findings[0].confidence == "medium"
            if options.misses and kind != "first":
                found = "; ".join(f"{each.id} {','.join(each.suspect_ids)} {each.confidence}" for each in findings)
                print(f"  {tool} {kind}: {scenario.name} is {scenario.finding} {scenario.suspects}, not {found}")
        print(f"| {tool} | {len(taken)} |", " | ".join(f"{counts[each]} ({sure[each]})" for each in OUTCOMES), "|")


if __name__ == "__main__":
    main()
