"""Time and memory for a job of 10,000 and of 100,000 ranks, made of a recorded job's ranks.

The ranks are on hosts of 8, and one is odd. Times are medians of 3 whole processes. Each host's hashes are given, since
real hosts work them out side by side. The exception is the file of every rank's whole evidence (994 MB), whose ranks
differ in times, counts, thread ids and values, as real ones do. hangdoc writes such a file only if the ranks are not
alike. Most of its time goes to each rank's hash.

Run from the top of the checkout: python -m benchmarks.scale
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.evidence import fileformat
from hangdoc.report import terminal
from tests.support.jobs import BIN
from tests.support.many import RecordedHosts, as_real_ranks, with_odd_ranks

SIZES, EACH, RUNS = (10_000, 100_000), 8, 3
ODD = 7777


def hosts_of(ranks: int) -> RecordedHosts:
    return with_odd_ranks("speech", ranks // EACH, lambda rank: rank == ODD)


def look(ranks: int) -> None:
    """All that `dump` does on the login node. Making up the hosts' answers is counted too."""
    print(terminal.render(diagnose(hosts_of(ranks).look())))


def measured(*command: object) -> tuple[float, float]:
    """Seconds and megabytes of a whole process, which must name the odd rank."""
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output)
        usage = os.wait4(process.pid, 0)[2]
        seconds, process.returncode = time.perf_counter() - began, 0
        output.seek(0)
        text = output.read()
    assert f"Rank {ODD} skipped" in text and ("--json" not in command or json.loads(text)), text[:2000]
    return seconds, usage.ru_maxrss * 1024 / 1e6


def save(ranks: int, folder: Path) -> None:
    (folder / f"saved-{ranks}").write_bytes(fileformat.encode(hosts_of(ranks).look()))
    (folder / f"whole-{ranks}").write_bytes(fileformat.encode(as_real_ranks(hosts_of(ranks).whole())))


def main() -> None:
    own = [sys.executable, "-m", "benchmarks.scale"]
    with tempfile.TemporaryDirectory() as folder:
        for ranks in SIZES:
            subprocess.run([*own, "save", str(ranks), folder], check=True)  # a child would inherit our peak memory
        commands = {
            "`dump`, from the hosts' answers to the report": [*own, "look", "{}"],
            "`analyze` of what that saves": [BIN / "hangdoc", "analyze", f"{folder}/saved-{{}}"],
            "The same, with `--json`": [BIN / "hangdoc", "analyze", "--json", f"{folder}/saved-{{}}"],
            "`analyze` of every rank's whole evidence": [BIN / "hangdoc", "analyze", f"{folder}/whole-{{}}"],
        }
        print({path.name: f"{path.stat().st_size / 1e6:.1f} MB" for path in Path(folder).iterdir()})
        print("| | 10,000 ranks | 100,000 ranks | ratio | peak memory |\n| --- | --- | --- | --- | --- |")
        for name, command in commands.items():
            runs = [[measured(*(str(word).format(ranks) for word in command)) for _ in range(RUNS)] for ranks in SIZES]
            few, many = (statistics.median(seconds for seconds, _ in each) for each in runs)
            peak = max(megabytes for _, megabytes in runs[-1])
            print(f"| {name} | {few:.2f} s | {many:.2f} s | {many / few:.1f} | {peak:.0f} MB |", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["look", ranks]:
            look(int(ranks))
        case ["save", ranks, folder]:
            save(int(ranks), Path(folder))
        case _:
            main()
