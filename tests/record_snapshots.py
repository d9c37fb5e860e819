"""Records fixtures/snapshots/ from the real jobs: python -m tests.record_snapshots [NAME...]"""

import sys
import tempfile
from pathlib import Path

from tests.support.jobs import SNAPSHOTS
from tests.support.scenarios import RECORDED, check, copy_jobs, diagnosed, running
from tests.support.scrub import scrubbed_snapshot


def record(scenario):
    with tempfile.TemporaryDirectory() as folder:
        copy_jobs(folder)
        saved = Path(folder, "saved.json")
        with running(scenario, folder, scenario.launchers[0]) as job:
            check(scenario, diagnosed(scenario, job, Path(folder), "--save", saved))
        (SNAPSHOTS / f"{scenario.name}.json").write_bytes(scrubbed_snapshot(saved.read_bytes(), folder))


if __name__ == "__main__":
    for scenario in RECORDED:
        if scenario.name in sys.argv[1:] or not sys.argv[1:]:
            print(scenario.name, flush=True)
            record(scenario)
