"""Puts threads together into processes, and tells ranks from the processes around them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Literal

from hangdoc.readers import titles
from hangdoc.readers.captions import Caption
from hangdoc.readers.frame_lines import FAULTHANDLER, TRACEBACK
from hangdoc.readers.titles import Title
from hangdoc.readers.tracebacks import PYSTACK, TASK
from hangdoc.readers.traces import SCRIPT_TOPS, Trace

_LAUNCHER = re.compile(
    r"torch/distributed/(launcher/|elastic/agent/)|deepspeed/launcher/|accelerate/commands/launch\.py"
    r"|torch/_inductor/compile_worker/__main__|(.*/)?multiprocessing/resource_tracker\.py"
    r"|ray/(_private/(log_monitor|ray_process_reaper|runtime_env/agent/)|autoscaler/.*monitor\.py|dashboard/)"
)
_FRONT_END = re.compile(
    r"vllm/(entrypoints/(openai/api_server|cli/serve)|v1/engine/(core_client|async_llm|coordinator))\.py"
    r"|sglang/(launch_server|srt/(entrypoints/http_server|managers/((de)?tokenizer_manager|data_parallel_controller)))\.py"
)
# py-spy shortens SGLang's paths to the last folder or two.
_FRONT_ENDS = ("run_detokenizer_process", "run_data_parallel_controller_process", "launch_server")
_HAS_WORKERS = re.compile(r"vllm/(v1/)?executor/(multiproc|ray\w*)_executor\.py")
_TRAINS_OR_RUNS_IT = re.compile(r"transformers/trainer\.py|vllm/(v1/)?executor/uniproc_executor\.py")
# A forked process also has the frames of its parent, so these outweigh them.
_ENGINE_RANKS = ("worker_main", "worker_busy_loop", "run_worker_process", "run_scheduler_process")
_OF_RANKS = re.compile(r"torch/(distributed|nn|autograd|optim|utils/data)/|deepspeed/|megatron/|vllm/.*worker")
_OF_CHILDREN = re.compile(r"multiprocessing/(pool|managers)\.py$|futures/process\.py$|checkpoint\w*/(\w+/)?\w*async")
_FAULTHANDLER_DEPTH = 100


@dataclass
class Process:
    threads: list[Trace] = field(default_factory=list)
    rank: int | None = None
    file: int = 0
    caption: Caption | None = None
    local_rank: int | None = None  # by a caption, or by the file's name

    @cached_property
    def main(self) -> Trace:
        return next((each for each in self.threads if each.main), self.threads[0])

    @cached_property
    def _writer(self) -> tuple[Title | None, int | None]:
        return titles.of_writer(self.main.start)

    @property
    def pid(self) -> int | None:
        return self.main.pid or (self.caption.pid if self.caption else None) or self._writer[1]

    @property
    def title(self) -> Title | None:
        """One process may log the dump of another."""
        written = self._writer[0] if self._writer[1] in (None, self.main.pid or self._writer[1]) else None
        return self.main.title or written or (self.caption.title if self.caption else None)

    @property
    def is_launcher(self) -> bool:
        """Or another helper that is no rank."""
        frames = self.main.frames
        joins = any(each.function == "join" and each.file.endswith("torch/multiprocessing/spawn.py") for each in frames)
        drives_ray = (
            self.main.has("get_objects") and self.main.is_whole and not self.main.has("main_loop", "_bootstrap")
        )
        if drives_ray and not self.works_as_a_rank and self.main.start.rank is None:
            return True
        return joins or any(_LAUNCHER.match(each.short_file) for each in frames)

    @property
    def is_front_end(self) -> bool:
        """Of an inference engine. A core without workers runs the model itself."""
        role, files = self.title.role if self.title else None, [each.short_file for each in self.main.frames]
        if role == "worker" or self.main.has(*_ENGINE_RANKS) or self.main.start.rank is not None:
            return False
        if any(map(_HAS_WORKERS.match, files)):
            return True
        if any(map(_TRAINS_OR_RUNS_IT.match, files)):
            return False
        is_a_core = role == "core" or self.main.has("run_engine_core")
        return not is_a_core and (
            role == "front end" or self.main.has(*_FRONT_ENDS) or any(map(_FRONT_END.match, files))
        )

    @property
    def is_worker(self) -> bool:
        return self.main.has("_worker_loop") and not self.main.has("_next_data")

    @property
    def works_as_a_rank(self) -> bool:
        files = (frame.short_file for each in self.threads for frame in each.frames)
        return self.main.has(*_ENGINE_RANKS) or any(map(_OF_RANKS.match, files))

    @property
    def helper(self) -> Literal["thread", "child"] | None:
        """Whose traceback it is, if it shows that by itself. multiprocessing also starts ranks."""
        main = self.main
        if main.error is None:
            return None
        if main.origin == "thread" or (main.frames and main.frames[-1].function == "_bootstrap_inner"):
            return "thread"
        return "child" if main.origin == "process" and self._is_a_known_child else None

    @property
    def _is_a_known_child(self) -> bool:
        started = takewhile(lambda each: each.function != "_bootstrap", self.main.frames)
        return self.is_worker or any(_OF_CHILDREN.search(each.file) for each in [*started][-4:])

    def helpers_among(self, children: list[Process]) -> list[Process]:
        """Those that are no ranks: its children, or itself if it only started them."""
        if not (self.works_as_a_rank or self.rank is not None or self.title):
            started_ranks = any(each.works_as_a_rank and not each._is_a_known_child for each in children)
            if started_ranks or self._awaits_children:
                return [self] if started_ranks else []
        script = self.main.frames[-1].file.rpartition("/")[2]
        return [each for each in children if not each._is_a_rank_beside(script)]

    @property
    def _awaits_children(self) -> bool:
        return any(each.file.endswith(("multiprocessing/process.py", "subprocess.py")) for each in self.main.frames[:4])

    def _is_a_rank_beside(self, script: str) -> bool:
        """Lightning's rank 0 starts the other ranks, by running its own script again."""
        if self.rank is not None or self.title or self.main.has(*_ENGINE_RANKS):
            return True
        return self.main.frames[-1].file.rpartition("/")[2] == script and not self.main.has("_bootstrap")


def of_one_writer(traces: list[tuple[Trace, Caption | None]]) -> list[Process]:
    """Each is given with the caption right above it."""
    processes: list[Process] = []
    has_main = False
    whole = {trace.format for trace, _ in traces if trace.has(*SCRIPT_TOPS)}
    for trace, caption in traces:
        if trace.main is None:
            trace.main = _is_main(trace, trace.format in whole)
        last = processes[-1] if processes else None
        if last is None or (caption and caption != last.caption) or _begins_another(trace, last, has_main):
            processes.append(Process(caption=caption))
            has_main = False
        processes[-1].threads.append(trace)
        has_main |= bool(trace.main)
    for process in processes:
        process.main.main = True
    return processes


def _is_main(trace: Trace, some_are_whole: bool) -> bool:
    outermost = trace.frames[-1].function if trace.frames else ""
    if outermost in ("_bootstrap", "_bootstrap_inner"):
        return trace.frames[-1].file.endswith("process.py")
    if outermost in SCRIPT_TOPS or (trace.format == FAULTHANDLER and len(trace.frames) >= _FAULTHANDLER_DEPTH):
        return True
    if trace.format in (PYSTACK, TASK):
        return trace.format == PYSTACK and not some_are_whole  # autograd's threads begin anywhere
    return trace.format == TRACEBACK or not trace.start.text.lstrip().startswith(("Thread", "Current", "-"))


def _begins_another(trace: Trace, process: Process, has_main: bool) -> bool:
    """py-spy prints a process's main thread first, and faulthandler, pystack and gdb print it last."""
    first, last = process.threads[0], process.threads[-1]
    if last.format != trace.format or trace.origin == "new dump" or trace.error or last.error:
        return True
    if trace.pid and trace.pid == first.pid:
        return has_main and bool(trace.main)
    return has_main and (bool(trace.main) or trace.format == FAULTHANDLER or not first.main)
