"""Records fixtures/snapshots/ from the real jobs: python -m tests.record_snapshots [NAME...]"""

import re
import sys
import tempfile
from pathlib import Path

from hangdoc.evidence import fileformat
from tests.support.jobs import SNAPSHOTS
from tests.support.scenarios import RECORDED, check, copy_jobs, diagnosed, running


def scrubbed(data, folder):
    """Without this machine's names and paths, and without the source of libraries."""
    text = data.decode().replace(folder, "/job")
    text = re.sub(r'"/[^"]*?/(lib/python3\.\d+/)', r'"/env/\1', text)
    text = re.sub(r'"/[^"]*?/site-packages/warm_server', '"/env/site-packages/warm_server', text)
    snapshot = fileformat.decode(text.encode())
    snapshot.sources = {file: source for file, source in snapshot.sources.items() if file.startswith("/job/")}
    for rank in snapshot.ranks:
        rank.host = "node01"
    return fileformat.encode(snapshot)


def record(scenario):
    with tempfile.TemporaryDirectory() as folder:
        copy_jobs(folder)
        saved = Path(folder, "saved.json")
        with running(scenario, folder, scenario.launchers[0]) as job:
            check(scenario, diagnosed(scenario, job, Path(folder), "--save", saved))
        (SNAPSHOTS / f"{scenario.name}.json").write_bytes(scrubbed(saved.read_bytes(), folder))


if __name__ == "__main__":
    for scenario in RECORDED:
        if scenario.name in sys.argv[1:] or not sys.argv[1:]:
            print(scenario.name, flush=True)
            record(scenario)
