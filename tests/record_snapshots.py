"""Records fixtures/snapshots/ from the real jobs."""

import argparse
import tempfile
from pathlib import Path

from tests.support.jobs import SNAPSHOTS
from tests.support.scenarios import ON_NCCL, RECORDED, check, check_on_nccl, copy_jobs, diagnosed, running
from tests.support.scrub import scrubbed_snapshot

_FOLDERS = {"gloo": SNAPSHOTS, "nccl": SNAPSHOTS / "nccl"}
_SCENARIOS = {"gloo": RECORDED, "nccl": [scenario for scenario in ON_NCCL if scenario.recorded]}


def record(scenario, timing, is_checked):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        copy_jobs(folder)
        saved = folder / "saved.json"
        with running(scenario, folder, scenario.launchers[0], timing) as job:
            report = diagnosed(scenario, job, folder, "--save", saved)
        if is_checked:
            (check if timing == "gloo" else check_on_nccl)(scenario, report)
        _FOLDERS[timing].mkdir(exist_ok=True)
        (_FOLDERS[timing] / f"{scenario.name}.json").write_bytes(scrubbed_snapshot(saved.read_bytes(), folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--timing", choices=_FOLDERS, default="gloo", help="nccl runs them on the test bed")
    parser.add_argument("--unchecked", action="store_true", help="keep a snapshot whatever hangdoc makes of it")
    options = parser.parse_args()
    known = {scenario.name: scenario for scenario in _SCENARIOS[options.timing]}
    if unknown := set(options.names) - set(known):
        parser.error(f"not recorded with this timing: {', '.join(sorted(unknown))}")
    for name in options.names or known:
        print(name, flush=True)
        record(known[name], options.timing, not options.unchecked)


if __name__ == "__main__":
    main()
