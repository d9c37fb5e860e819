"""Whether `analyze` finds each scenario's cause in what real tools write of its job.

The dumps are kept in FOLDER/TIMING/SCENARIO/TOOL/, and only those that it lacks are taken, one job at a time.

The published figures are of 137 jobs on the test bed and 127 on gloo, of which 130 and 122 left a log. A cause is
`first` with the scenario's id and ranks. It is `in the list` with nobody or at least its ranks, behind no finding above
`low` that blames only innocent ranks. `ranks only` is `unknown` first, with exactly its ranks. A first cause that is
true but too general counts as wrong, such as `collective-mismatch` where a live look says why the calls differ.

Under NCCL's timing the ranks often rest on one line, past the calls that differed, so stacks alone give `unknown`. A
log or a recorder shows that a rank is absent, and seldom why.
"""

import argparse
import fcntl
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatch
from pathlib import Path

from tests.support.dumps import KEPT, OUTCOMES, TOOLS, analyzed, contains, keep, outcome, take, write
from tests.support.scenarios import ON_NCCL, SCENARIOS

JOBS = {"nccl": ON_NCCL, "gloo": SCENARIOS}
ROWS = {**{tool: [tool] for tool in TOOLS}, "all": TOOLS}
TIMEOUTS = (5, 15)  # the second for a job whose start is too slow for the first


def in_turns(jobs):
    """So that a short run has each signature under each timing."""
    seen = Counter()

    def turn(job):
        timing, scenario = job
        seen[timing, scenario.finding] += 1
        return seen[timing, scenario.finding]

    return sorted(jobs, key=turn)


@contextmanager
def holding(lock):
    with lock.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def take_the_missing(jobs, options):
    end = time.monotonic() + options.seconds
    for timing, scenario in in_turns(jobs):
        target = options.folder / timing / scenario.name
        for timeout in TIMEOUTS:
            if target.exists() or time.monotonic() >= end:
                break
            try:
                with holding(options.lock) if options.lock else nullcontext():
                    files = take(scenario, timing, timeout)
                write(files, target)
            except AssertionError as error:
                print(f"Not taken of {scenario.name} on {timing}: {str(error).splitlines()[0]}", flush=True)


def score(timing, row, scenarios, options):
    counts, wrong = Counter(), 0
    for scenario in scenarios:
        folders = [path for tool in ROWS[row] if (path := options.folder / timing / scenario.name / tool).exists()]
        if not folders:
            continue
        findings = analyzed(*folders)
        counts[kind := outcome(scenario, findings)] += 1
        is_wrong = bool(findings) and findings[0].confidence != "low" and not contains(findings[0], scenario)
        wrong += is_wrong
        if options.misses and (kind in OUTCOMES[2:] or is_wrong):
            found = "; ".join(f"{each.id} {','.join(each.suspect_ids)} {each.confidence}" for each in findings)
            truth = f"{scenario.finding} {scenario.suspects}"
            print(f"{timing}/{scenario.name}/{row} {kind}: is {truth}, got {found or 'nothing'}")
    return [timing, row, counts.total(), *(counts[each] for each in OUTCOMES), wrong]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no job after so long; 0 only scores")
    parser.add_argument("--lock", type=Path, help="a file to flock during each job, to take turns with other work")
    parser.add_argument("--misses", action="store_true", help="list those without the cause, and wrong first findings")
    parser.add_argument("--tool", nargs="+", choices=ROWS, default=ROWS, help="score only these")
    parser.add_argument("--timing", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--name", nargs="+", default=["*"], help="scenarios, as patterns such as 'head-*'")
    parser.add_argument("--keep", action="store_true", help="take only those of fixtures/dumps/, and write them there")
    options = parser.parse_args()
    chosen = {
        timing: [each for each in JOBS[timing] if any(fnmatch(each.name, pattern) for pattern in options.name)]
        for timing in options.timing
    }
    if options.keep:
        chosen = {timing: [each for each in chosen[timing] if each.name in KEPT[timing]] for timing in chosen}
    jobs = [(timing, each) for timing in chosen for each in chosen[timing]]
    take_the_missing(jobs, options)
    for timing, scenario in jobs:
        if options.keep and (taken := options.folder / timing / scenario.name).exists():
            keep(timing, scenario.name, taken)
    rows = [score(timing, row, chosen[timing], options) for timing in chosen for row in options.tool]
    heading = ["timing", "dump", "jobs", *OUTCOMES, "wrong first, above `low`"]
    for cells in (heading, ["---"] * len(heading), *rows):
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
