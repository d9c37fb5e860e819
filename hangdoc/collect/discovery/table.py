"""The machine's processes, with as much of each as discovery needs. No other argument or variable is kept."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from hangdoc.collect.discovery.markers import VARIABLES
from hangdoc.collect.system import deadline, procfs
from hangdoc.evidence.engine import TITLE

_READERS = 8
_SECONDS = 2.0
_PYTHONS = ("python", "pt_main_thread", "platform-python")
_LAUNCHERS = {
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "deepspeed",
    "ds",
    "deepspeed.launcher.launch",
    "deepspeed.launcher.runner",
    "accelerate",
    "accelerate-launch",
    "accelerate.commands.launch",
    "accelerate.commands.accelerate_cli",
}
_NATIVE_LAUNCHERS = re.compile(r"(mpirun|mpiexec|orterun|prterun)(\.\w+)?|srun|hydra_pmi_proxy")


@dataclass(eq=False)
class Process:
    pid: int
    stat: procfs.Stat
    program: str = ""  # the script or module for Python, else the executable
    is_python: bool = False
    is_spawned: bool = False  # by multiprocessing, in a fresh interpreter
    environment: dict[str, str] | None = None  # None where it could not be read
    title: str = ""  # of an inference engine's core or worker
    children: list[Process] = field(default_factory=list, repr=False)
    parent: Process | None = field(default=None, repr=False)

    @property
    def is_launcher(self) -> bool:
        return self.program in _LAUNCHERS if self.is_python else bool(_NATIVE_LAUNCHERS.fullmatch(self.program))

    @property
    def is_inside_an_engine(self) -> bool:
        """A core or a worker, or a helper such as one of several API servers. Only the topmost process has no title."""
        return bool(self.title) or ("::" in self.stat.name and not self.stat.name.startswith("ray::"))

    def ancestors(self) -> Iterator[Process]:
        if self.parent:
            yield self.parent
            yield from self.parent.ancestors()

    def descendants(self) -> Iterator[Process]:
        for child in self.children:
            yield child
            yield from child.descendants()


class Table:
    def __init__(self, processes: list[Process]) -> None:
        self.by_pid = {process.pid: process for process in processes}
        for process in processes:
            process.parent = self.by_pid.get(process.stat.parent)
            if process.parent:
                process.parent.children.append(process)


def scan() -> Table:
    processes = [Process(pid, stat) for pid in procfs.pids() if pid != os.getpid() and (stat := procfs.read_stat(pid))]
    for process in processes:  # so that a rank whose details cannot be read in time is not taken for dead
        process.is_python = process.stat.name.startswith(_PYTHONS)
    waiting = iter(processes)
    lock = threading.Lock()

    def read_on(_: int) -> None:
        while True:
            with lock:
                process = next(waiting, None)
            if process is None:
                return
            _describe(process)

    # Reading a command line can block for ever on a stuck process. That costs one reader, and that process's details.
    deadline.each(read_on, range(_READERS), _SECONDS)
    # Copies: an abandoned reader may yet write, and a rank that changes amid discovery would be lost.
    return Table([replace(process) for process in processes])


def lineage(pid: int) -> list[Process]:
    """A process and its ancestors, innermost first. This can block, as any read of a command line."""
    found = [Process(*each) for each in procfs.lineage(pid)]
    for process in found:
        _describe(process)
    return found


def _describe(process: Process) -> None:
    process.program = process.stat.name
    executable = os.path.basename(procfs.link(process.pid, "exe") or "")
    process.is_python = (executable or process.stat.name).startswith(_PYTHONS)
    arguments = procfs.arguments(process.pid)
    if not executable and os.path.basename(arguments[0]).startswith("python"):
        process.is_python = True
    if process.is_python:
        # A title that the job set in place of its command line may hold anything.
        is_title = " " in os.path.basename(arguments[0]) or "python" not in arguments[0]
        process.program = "python" if is_title else _python_program(arguments[1:])
        process.is_spawned = "--multiprocessing-fork" in arguments
        process.title = _engines_title(arguments[0])
    if process.program == "hangdoc":
        # `srun hangdoc run -- python ...` gives it a rank's variables. It is that rank's wrapper, as a script would be.
        process.is_python = False
    if (given := procfs.environment(process.pid)) is not None:
        process.environment = {name: value for name, value in given.items() if name in VARIABLES}


def title_of(pid: int) -> str:
    """As `Process.title`. The kernel's name shows for most processes that there is none, and cannot block."""
    stat = procfs.read_stat(pid)
    return _engines_title(procfs.arguments(pid)[0]) if stat and "::" in stat.name else ""


def _engines_title(text: str) -> str:
    return text.strip() if TITLE.fullmatch(text.strip()) else ""


def _python_program(arguments: list[str]) -> str:
    """The script or module, which is the one argument that may be shown."""
    remaining = iter(arguments)
    for argument in remaining:
        if argument in ("-W", "-X"):
            next(remaining, None)
        elif module := re.fullmatch(r"-[bBdEiIOPqsSuvx]*m(.*)", argument):
            return module[1] or next(remaining, "python")
        elif re.match(r"-[bBdEiIOPqsSuvx]*c|-$", argument):
            break
        elif not argument.startswith("-"):
            return os.path.basename(argument) or "python"
    return "python"
