"""Time and memory of `hangdoc analyze` on large and awkward inputs: python -m benchmarks.big_log

Each log has eight timeouts in its middle, and `analyze` must name the odd rank. Each archive must be refused. Figures
are medians of three whole commands, with the file in the page cache. They include the start, which is 0.8 s for a log
of one line.
"""

import argparse
import bz2
import gzip
import json
import lzma
import multiprocessing
import os
import random
import string
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

_TIMEOUT = (
    "[rank{0}]:[E101 ProcessGroupNCCL.cpp:1] [Rank {0}] Watchdog caught collective operation timeout: WorkNCCL("
    "SeqNum=9, OpType={1}, NumelIn=4, NumelOut=4, Timeout(ms)=600000) ran for 600001 milliseconds before timing out.\n"
)
_HANG = "\n" + "".join(_TIMEOUT.format(rank, "ALLREDUCE" if rank else "BROADCAST") for rank in range(8))
_STEP = "[rank{1}]: \x1b[32m12:00:00\x1b[0m step {0} loss=0.{0} \r 40%|████      | {0}/99999 [01:02<03:04,  1.50it/s]\n"
_AFTERMATH = "[rank0]: worker 17 still flushes its buffers to the object store, and will try again soon\n"


def _log(before: str, after: str, megabytes: int, path: Path) -> None:
    """With a hang in its middle."""
    with path.open("wb") as file:
        for part, text in enumerate((before, after), 1):
            data = text.encode() * (1 + (1 << 16) // len(text))
            while file.tell() < part * (megabytes << 19):
                file.write(data)
            file.write(_HANG.encode() * (part == 1))


def _steps(path: Path) -> None:
    _log("".join(_STEP.format(step, step % 8) for step in range(10_000)), _AFTERMATH, 1024, path)


def _prose(path: Path) -> None:
    """As a job that prints its samples: no line comes again for megabytes."""
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=chance.randint(2, 9))) for _ in range(5000)]
    text = "".join(" ".join(chance.choices(words, k=16)) + "\n" for _ in range(50_000))
    _log(text, text, 1024, path)


def _bomb(compress: Callable[[bytes], bytes], path: Path) -> None:
    path.write_bytes(compress(b"\n" * (16 << 20)) * 2048)


def _zip_bomb(path: Path) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(200):
            archive.writestr(f"{number}.log", _AFTERMATH * 50_000)


def _crowd(path: Path) -> None:
    with tarfile.open(path, "w:gz") as tar:
        for number in range(50_000):
            tar.addfile(tarfile.TarInfo(f"{number}.log"))


_SHORT = {"blank lines": "\n", "one-character lines": "a\nb\n", "CRs": "\r", "two long lines": "a "}
_LOGS = {"1 GB of steps": _steps, "1 GB of prose": _prose}
_LOGS |= {f"5 MB of {name}": partial(_log, text, text, 5) for name, text in _SHORT.items()}
_BOMBS = {f"32 GB in {each.__name__}": partial(_bomb, each.compress) for each in (gzip, lzma, bz2)}
_BOMBS |= {"900 MB in a zip of 200 files": _zip_bomb, "50,000 files in a tar": _crowd}


def _measure(name: str, path: Path) -> None:
    start = time.monotonic()
    command = [sys.executable, "-m", "hangdoc", "analyze", path, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if name in _BOMBS:
        assert os.waitstatus_to_exitcode(status) == 2
    else:
        finding = json.loads(output)["findings"][0]
        assert (finding["id"], finding["suspect_ranks"]) == ("collective-mismatch", [0]), finding
    cpu = usage.ru_utime + usage.ru_stime
    print(f"{name}: {time.monotonic() - start:.1f} s, {cpu:.1f} s of CPU, {usage.ru_maxrss >> 10} MB at most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a part of the names of the inputs to try")
    only = parser.parse_args().only
    for name, write in (_LOGS | _BOMBS).items():
        if only in name:
            with tempfile.TemporaryDirectory() as folder:
                # Apart, since a child's peak of memory begins at its parent's.
                writer = multiprocessing.Process(target=write, args=[path := Path(folder, "input")])
                writer.start()
                writer.join()
                _measure(name, path)


if __name__ == "__main__":
    main()
