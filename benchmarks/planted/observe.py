"""Decides whether a job hangs as planted, from its journals, its processes and py-spy. It never asks hangdoc."""

import json
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.planted.generate import Job
from tests.support.jobs import BIN, Running

QUIET_SECONDS = 1.0
PATIENCE_SECONDS = 60
# A job that has been idle for this long in the wrong place will stay there.
ASTRAY_SECONDS = 8
IDLE_CPU_SECONDS = 0.05


class NotAsPlanted(Exception):
    """The job crashed, finished, or came to rest before its fault."""


@dataclass
class Observer:
    job: Job
    running: Running
    folder: Path

    def journal(self, rank: int) -> list[str]:
        file = self.folder / f"events-{rank}.log"
        return file.read_text().split() if file.exists() else []

    def journals(self) -> list[list[str]]:
        return [self.journal(rank) for rank in range(self.job.truth.world)]

    def pid(self, rank: int) -> int:
        return int(self.journal(rank)[0])

    def await_the_step(self) -> None:
        end = time.monotonic() + PATIENCE_SECONDS
        while any(each.count("step") <= (self.job.truth.step or 0) for each in self.journals()):
            self.check_alive()
            if time.monotonic() > end:
                raise NotAsPlanted("it never reached the step")
            time.sleep(0.02)

    def await_the_hang(self) -> None:
        end = time.monotonic() + PATIENCE_SECONDS
        journals, cpu, since = self.journals(), 0.0, time.monotonic()
        while time.monotonic() < end:
            time.sleep(0.1)
            self.check_alive()
            now, (used, runnable) = time.monotonic(), self._activity()
            if self.journals() != journals or abs(used - cpu) > IDLE_CPU_SECONDS or runnable:
                journals, cpu, since = self.journals(), used, now
            elif now - since >= QUIET_SECONDS and self._struck():
                return
            elif now - since >= ASTRAY_SECONDS and not self.job.stage.busy:
                raise NotAsPlanted("it came to rest elsewhere")
        raise NotAsPlanted("it never came to rest at the fault")

    def check_alive(self) -> None:
        if (status := self.running.process.poll()) is not None:
            last = [line for line in self.running.log.splitlines() if line.strip()][-1:]
            raise NotAsPlanted(f"it crashed: {''.join(last)[:200]}" if status else "it finished")

    def _family(self, rank: int) -> list[psutil.Process]:
        """A rank's process and its descendants, if it has started and is still there."""
        with suppress(psutil.Error, IndexError):
            top = psutil.Process(self.pid(rank))
            if top.status() != psutil.STATUS_ZOMBIE:
                return [top, *top.children(recursive=True)]
        return []

    def _activity(self) -> tuple[float, bool]:
        """CPU seconds of the ranks that ought to be idle, and whether one only lacks a free core."""
        used, runnable = 0.0, False
        working = self.job.truth.suspects if self.job.stage.busy else []
        for rank in set(range(self.job.truth.world)) - set(working):
            for process in self._family(rank):
                with suppress(psutil.Error):
                    used += sum(process.cpu_times()[:2])
                    runnable |= process.status() == psutil.STATUS_RUNNING
        return used, runnable

    def _struck(self) -> bool:
        truth, stage = self.job.truth, self.job.stage
        ranks = set(range(truth.world))
        suspects = ranks & set(truth.suspects)
        expected = suspects if stage.at_exit else ranks - suspects if stage.intrusion == "kill" else ranks
        if {rank for rank in ranks if self._family(rank)} != expected:
            return False
        # A rank that waits for its batch, or has none left, has not entered the step.
        entered = truth.step is not None and truth.kind not in ("dataloader-stall", "uneven-steps")
        if any(self.journal(rank).count("step") < (truth.step or 0) + entered for rank in suspects):
            return False
        return not stage.rests_in or all(
            any(stage.rests_in in _functions(process.pid) for process in self._family(rank)) for rank in suspects
        )


def _functions(pid: int) -> set[str]:
    command = [str(BIN / "py-spy"), "dump", "--nonblocking", "--json", "--pid", str(pid)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    threads = json.loads(done.stdout) if done.returncode == 0 else []
    return {frame["name"].rpartition(".")[2] for thread in threads for frame in thread["frames"]}
