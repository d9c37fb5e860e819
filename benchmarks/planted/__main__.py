"""Plants faults at random in generated training jobs, and scores hangdoc's first finding on each.

Each job has a random fault, rank, step, world size (2 to 4), framework and names. It runs for real, and gets one `dump`
by py-spy once it hangs; one that finishes is drawn again. A finding is right if it comes first, with the planted id and
just the planted ranks. `transport-stall` is not planted, and a fault that comes from outside has no line. The generator
was written apart from the signatures, but all seeds share its templates.

Run from the top of the checkout: python -m benchmarks.planted
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.planted.faults import KINDS
from benchmarks.planted.generate import Job, Truth, draw, kinds_in_turn
from benchmarks.planted.observe import NotAsPlanted
from benchmarks.planted.running import hung, write
from benchmarks.planted.scoring import Score, planted, table
from tests.support.jobs import hangdoc

ATTEMPTS = 20


def ask(name: str, truth: Truth, *arguments: object) -> Score:
    try:
        done = hangdoc(*arguments, "--json")
    except subprocess.TimeoutExpired:
        return Score(name, truth, [], "no report in time")
    if done.returncode not in (0, 3):
        return Score(name, truth, [], f"an error: {done.stderr.strip().splitlines()[-1:]}")
    return Score(name, truth, json.loads(done.stdout)["findings"])


def run_one(job: Job, folder: Path, dump: bool) -> Score:
    """Leaves the job's files, the truth and the snapshot in the folder, if it hangs as planted."""
    with tempfile.TemporaryDirectory() as scratch:
        snapshot = Path(scratch, "snapshot.json")
        with hung(job) as pid:
            arguments = ("dump", pid, "--all-ranks", "--no-agent", "--save", snapshot)
            score = ask(folder.name, job.truth, *arguments) if dump else Score(folder.name, job.truth, [])
        write(job.files, folder / "job")
        write({"truth.json": json.dumps(asdict(job.truth))}, folder)
        if snapshot.exists():
            (folder / snapshot.name).write_bytes(snapshot.read_bytes())
    return score


def run_all(seed: int, kinds: list[str], folder: Path, dump: bool) -> tuple[list[Score], int]:
    """The scores, and how many draws were replaced. A replacement has the same kind, so that no kind thins out."""
    scores, replaced = [], 0
    for number, kind in enumerate(kinds):
        for attempt in range(ATTEMPTS):
            job = draw(seed, number, kind, attempt)
            try:
                scores.append(score := run_one(job, folder / f"{number:03}", dump))
            except NotAsPlanted as why:
                replaced += 1
                print(f"{number:03} replaced: {planted(job.truth)}: {why}", file=sys.stderr)
            else:
                outcome = "hangs" if not dump else "right" if score.right else "MISS"
                print(f"{number:03} {outcome}: {planted(job.truth)}", file=sys.stderr)
                break
        else:
            sys.exit(f"None of {ATTEMPTS} jobs of the kind {kind} hung as planted.")
    return scores, replaced


def rescore(folder: Path, only: str | None) -> list[Score]:
    kept = {file.parent: Truth(**json.loads(file.read_text())) for file in sorted(folder.glob("*/truth.json"))}
    return [
        ask(place.name, truth, "analyze", place / "snapshot.json")
        for place, truth in kept.items()
        if only in (None, truth.kind)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planted", description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--only", choices=KINDS, metavar="KIND", help="plant, or score again, only this id")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep each job's files, truth and snapshot")
    parser.add_argument("--rescore", type=Path, metavar="DIR", help="score kept snapshots again; runs no job")
    parser.add_argument("--no-dump", action="store_true", help="only check that the jobs hang as planted")
    options = parser.parse_args()

    if options.rescore:
        if not (scores := rescore(options.rescore, options.only)):
            parser.error(f"{options.rescore} holds no such jobs; make them with --keep")
        print(table(scores))
        return
    if options.keep and any(options.keep.glob("*/truth.json")):
        parser.error(f"{options.keep} holds the jobs of another run")
    kinds = [options.only] * options.jobs if options.only else kinds_in_turn(options.seed, options.jobs)
    with tempfile.TemporaryDirectory() as scratch:
        scores, replaced = run_all(options.seed, kinds, options.keep or Path(scratch), not options.no_dump)
    if not options.no_dump:
        print(table(scores), end="\n\n")
    print(f"Seed {options.seed}: {len(scores)} jobs hung as planted; {replaced} draws did not, and were replaced.")


if __name__ == "__main__":
    main()
