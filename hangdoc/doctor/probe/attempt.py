"""One all-reduce, from starting its ranks to ending them."""

from __future__ import annotations

import fcntl
import re
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from hangdoc.collect.discovery.markers import FAMILIES
from hangdoc.collect.system import procfs
from hangdoc.doctor import children
from hangdoc.doctor.probe.errors import shown

Backend = Literal["nccl", "gloo"]
Outcome = Literal["works", "hangs", "error", "wrong-sum", "not-started"]

SCRIPT = Path(__file__).parents[1] / "jobs" / "all_reduce.py"
_START_SECONDS = 180.0  # torch, from a cold network file system
_POLL_SECONDS = 0.02
_LONGEST_LOG = 2**20
# By the first, the probe would pass for a job. By the others it would join a real one, or write over its files.
_NOT_PASSED_ON = re.compile(
    "|".join(family.rank for family in FAMILIES)
    + r"|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|NCCL_COMM_ID|NCCL_\w+_DUMP_FILE|TORCH_\w+_(TEMP|PIPE)_FILE"
)
_QUIET = {"NCCL_RAS_ENABLE": "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Setup:
    python: str
    backend: Backend
    ranks: int
    environment: Mapping[str, str]
    seconds: float


@dataclass
class Attempt:
    name: str
    variables: dict[str, str]
    outcome: Outcome
    error: str | None = None
    torch: str | None = None
    bytes_per_second: float | None = None
    longest_wait_seconds: float = 0.0
    transports: list[str] = field(default_factory=list)  # P2P, SHM and NET, as far as NCCL logged them
    unkillable: list[int] = field(default_factory=list)


class _Stage(msgspec.Struct):
    stage: str
    torch: str | None = None
    error: str | None = None
    bytes_per_second: float | None = None


def run(setup: Setup, name: str, variables: dict[str, str]) -> Attempt:
    attempt = Attempt(name, variables, "not-started")
    given = {key: value for key, value in setup.environment.items() if not _NOT_PASSED_ON.fullmatch(key)}
    with tempfile.TemporaryDirectory(prefix="hangdoc-probe-", ignore_cleanup_errors=True) as made:
        folder = Path(made)
        logging = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT", "NCCL_DEBUG_FILE": f"{folder}/%p.nccl"}
        environment = {**given, **_QUIET, **logging, **variables}
        ranks: list[subprocess.Popen[bytes]] = []
        with ExitStack() as running:
            # A rank ends when it gets this lock. A pipe would not do: a wrapper may not pass it on.
            fcntl.flock(running.enter_context(open(folder / "wanted", "wb")), fcntl.LOCK_EX)
            try:
                for rank in range(setup.ranks):
                    command = [setup.python, str(SCRIPT), setup.backend, str(rank), str(setup.ranks), made]
                    log = running.enter_context(open(folder / f"{rank}.log", "wb"))
                    ranks.append(running.enter_context(children.child(command, environment, log)))
                _follow(attempt, ranks, folder, setup.seconds)
            finally:
                for process in ranks:  # all at once: a GPU may not let go of one while its peer lives
                    children.kill(process)
        attempt.unkillable = [process.pid for process in ranks if process.returncode is None]
        logs = "".join(map(_text, folder.glob("*.nccl")))
    attempt.transports = sorted(set(re.findall(r" via (P2P|SHM|NET)\b", logs)))
    attempt.error = attempt.error and shown(attempt.error, setup.environment)
    return attempt


def _follow(attempt: Attempt, ranks: list[subprocess.Popen[bytes]], folder: Path, seconds: float) -> None:
    """The time is counted in polls, so that a suspended hangdoc does not take its own pause for a hang."""
    waited, progress = 0.0, 0
    while True:
        ended = [rank for rank, process in enumerate(ranks) if children.has_ended(process)]
        stages = [_stages(folder / f"{rank}.stages") for rank in range(len(ranks))]
        last = [each[-1] if each else _Stage("starting") for each in stages]
        is_ready = [bool(each) and each[0].stage == "ready" for each in stages]
        attempt.torch = stages[0][0].torch if stages[0] else None
        if any(each.stage == "wrong" for each in last):
            attempt.outcome = "wrong-sum"
            return
        if all(each.stage == "done" for each in last):
            attempt.outcome, attempt.bytes_per_second = "works", min(each.bytes_per_second or 0 for each in last)
            return
        if failed := [rank for rank, each in enumerate(last) if each.error] or ended:
            attempt.outcome = "error" if is_ready[failed[0]] else "not-started"
            attempt.error = last[failed[0]].error or _last_words(ranks[failed[0]], folder / f"{failed[0]}.log")
            return
        if (reached := min(map(len, stages))) > progress:
            waited, progress = 0.0, reached
        if all(is_ready):
            attempt.longest_wait_seconds = round(max(attempt.longest_wait_seconds, waited), 2)
            if waited >= seconds:
                attempt.outcome = "hangs"
                return
        elif waited >= _START_SECONDS:
            attempt.error = f"torch was not ready after {_START_SECONDS:.0f} s"
            return
        before = time.monotonic()
        time.sleep(_POLL_SECONDS)
        waited += min(time.monotonic() - before, 1.0)


def _text(path: Path) -> str:
    with suppress(OSError), open(path, errors="replace") as file:
        return file.read(_LONGEST_LOG)
    return ""


def _stages(path: Path) -> list[_Stage]:
    """The last line may be half written."""
    return [msgspec.json.decode(line, type=_Stage) for line in _text(path).split("\n")[:-1]]


def _last_words(process: subprocess.Popen[bytes], log: Path) -> str:
    status = stat.exit_status if (stat := procfs.read_stat(process.pid)) else 0
    how = f"by {procfs.signal_name(status & 0x7F)}" if status & 0x7F else f"with status {status >> 8}"
    return ": ".join([f"a rank ended {how}", *_text(log).strip().splitlines()[-1:]])
