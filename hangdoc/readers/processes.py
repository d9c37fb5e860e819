"""Puts threads together into processes, and names them. A rank's number is taken only from what states it."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

from hangdoc.readers.tracebacks import FAULTHANDLER, TRACEBACK
from hangdoc.readers.traces import Trace

_LAUNCHER = re.compile(
    r"torch/distributed/(launcher/|elastic/agent/)|deepspeed/launcher/|accelerate/commands/launch\.py"
    r"|torch/_inductor/compile_worker/__main__|(.*/)?multiprocessing/resource_tracker\.py"
)
_SCRIPT_TOPS = ("<module>", "_run_module_as_main")


@dataclass
class Process:
    threads: list[Trace] = field(default_factory=list)
    rank: int | None = None
    file: int = 0

    @property
    def main(self) -> Trace:
        return next((each for each in self.threads if each.main), self.threads[0])

    @property
    def is_launcher(self) -> bool:
        """Or another helper that is no rank."""
        frames = self.main.frames
        joins = any(each.function == "join" and each.file.endswith("torch/multiprocessing/spawn.py") for each in frames)
        return joins or any(_LAUNCHER.match(each.short_file) for each in frames)

    @property
    def is_worker(self) -> bool:
        return any(each.function == "_worker_loop" for each in self.main.frames)


def of_one_writer(traces: list[Trace]) -> list[Process]:
    """py-spy prints a process's main thread first, and faulthandler and gdb print it last."""
    processes: list[Process] = []
    has_main = False
    for trace in sorted(traces, key=lambda trace: trace.start.number):
        outermost = trace.frames[-1].function if trace.frames else ""
        if trace.main is None:
            is_alone = trace.format == TRACEBACK or not trace.start.text.lstrip().startswith(("Thread", "Current", "-"))
            trace.main = outermost in _SCRIPT_TOPS or (is_alone and outermost not in ("_bootstrap", "_bootstrap_inner"))
        last = processes[-1].threads[-1] if processes else None
        ends_with_main = trace.format == FAULTHANDLER or (last is not None and not processes[-1].threads[0].main)
        if last is None or last.format != trace.format or (has_main and (trace.main or ends_with_main)):
            processes.append(Process())
            has_main = False
        processes[-1].threads.append(trace)
        has_main |= bool(trace.main)
    for process in processes:
        process.main.main = True
    return processes


def number(processes: list[Process]) -> None:
    """A local rank, or a launcher's label, is the rank only if no other process has the same."""

    def claim(process: Process) -> int | None:
        return process.main.start.label if process.main.local_rank is None else process.main.local_rank

    owners = {(claim(each), each.main.pid or (each.main.start.writer, each.file)) for each in processes}
    if max(Counter(claimed for claimed, _ in owners if claimed is not None).values(), default=0) == 1:
        for process in processes:
            process.rank = claim(process) if process.rank is None else process.rank
