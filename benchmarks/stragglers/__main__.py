"""Looks for 20 s at generated jobs with and without a slow rank, and scores hangdoc's findings.

The 90 jobs have 2 to 4 ranks and steps from 50 ms to 5 s, under plain collectives, DDP, FSDP2 and ZeRO. A slow rank
takes 30% longer, by sleep or by computing. The level jobs are even, noisy, take turns, log or save on rank 0, or are
pipelines; a third run beside two CPU hogs. The generator was written without sight of hangdoc, and the published
figures are of its first meeting with these jobs.

With steps of a second or more, no level job makes one rank last three times running. Where chance does, 20 s cannot
tell that from a straggler. A DataLoader's prefetching can hide a lag for a part of the look.

Run from the top of the checkout: python -m benchmarks.stragglers FOLDER
"""

import argparse
import json
import shutil
import subprocess
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.stragglers.plan import Plan, plans
from benchmarks.stragglers.running import pace, training
from tests import testbed
from tests.support.jobs import hangdoc

GROUPS = ("slow-gloo", "slow-nccl", "level")
COLUMNS = ("jobs", "right rank", "right rank and line", "wrong findings", "no report")
Json = dict[str, Any]


class NoReport(Exception):
    pass


def ask(*arguments: object, **options: Any) -> Json:
    done = hangdoc(*arguments, "--json", **options)
    if done.returncode not in (0, 3):
        raise NoReport(done.stderr)
    return json.loads(done.stdout)


def run(plan: Plan, place: Path) -> None:
    """The report is written last, so a job that was cut short runs again."""
    shutil.rmtree(place, ignore_errors=True)
    with training(plan, place / "job") as (job, truth):
        options = ("--all-ranks", "--seconds", 20, "--save", place / "snapshot.json")
        report = ask("dump", job.pid, *options, prefix=testbed.prefix(place / "job"))
        if job.process.poll() is not None:
            raise NoReport(f"the job ended:\n{job.log[-4000:]}")
    shutil.rmtree(place / "job" / "testbed", ignore_errors=True)
    kept = {**asdict(truth), "pace": pace(job.log, plan.rank), "plan": asdict(plan)}
    (place / "truth.json").write_text(json.dumps(kept, indent=1))
    (place / "report.json").write_text(json.dumps(report, indent=1))


def score(truth: Json, report: Json) -> tuple[list[str], str]:
    """The columns in which the job counts, and its outcome in words."""
    found = []
    for each in report["findings"]:
        location = each.get("location") or {}
        found.append(
            (each["id"], sorted(each["suspect_ranks"]), Path(location.get("file", "")).name, location.get("line"))
        )
    right = [bool(truth["ranks"]) and each[:2] == ("straggler", truth["ranks"]) for each in found]
    rank = right[:1] == [True] and report["verdict"] == "progressing"
    line = rank and found[0][2] == truth["script"] and found[0][3] in truth["lines"]
    columns = [name for name, holds in zip(COLUMNS[1:4], (rank, line, not all(right)), strict=True) if holds]
    outcome = "WRONG" if not all(right) else "right" if line or not truth["ranks"] else "LINE" if rank else "MISS"
    said = "; ".join(f"{name} {ranks} {file}:{number}" for name, ranks, file, number in found) or "no finding"
    wanted = f", planted {truth['ranks']} at {truth['lines']}" if truth["ranks"] else ""
    return columns, f"{outcome}: {report['verdict']}, {said}{wanted}, {truth['pace']} s a step"


def table(counts: dict[str, Counter[str]]) -> str:
    rows = [["", *COLUMNS], ["---"] * (len(COLUMNS) + 1)]
    for group in filter(counts.__contains__, GROUPS):
        rows.append([group, *("-" if group == "level" and "right" in n else str(counts[group][n]) for n in COLUMNS)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) + "\n\nOn a level job, any finding is a wrong one."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stragglers", description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="keeps each job, its truth, snapshot and report")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=GROUPS)
    parser.add_argument("--jobs", type=lambda text: set(map(int, text.split(","))), metavar="3,7", help="of 0 to 89")
    parser.add_argument("--score", action="store_true", help="score the seed's kept snapshots again; runs no job")
    options = parser.parse_args()

    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for number, plan in enumerate(plans(options.seed)):
        place = options.folder.absolute() / f"{options.seed}-{number:02}"
        kept = (place / "report.json").exists()
        chosen = options.only in (None, plan.group) and number in (options.jobs or {number})
        if not chosen or (options.score and not kept):
            continue
        try:
            if not kept:
                run(plan, place)
            truth, report = (json.loads((place / name).read_text()) for name in ("truth.json", "report.json"))
            columns, outcome = score(truth, ask("analyze", place / "snapshot.json") if options.score else report)
        except (NoReport, AssertionError, subprocess.TimeoutExpired) as why:  # a job that does not start asserts
            (place / "error.txt").write_text(str(why))
            columns, outcome = ["no report"], f"NO REPORT: see {place / 'error.txt'}"
        counts[plan.group].update(["jobs", *columns])
        print(f"{number:02} {plan}: {outcome}", flush=True)
    if not counts:
        parser.error(f"no such jobs of seed {options.seed}")
    print(f"\n{table(counts)}")


if __name__ == "__main__":
    main()
