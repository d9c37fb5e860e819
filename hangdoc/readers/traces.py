"""What the readers of stacks have in common."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from hangdoc.evidence import paths, redaction
from hangdoc.evidence.snapshot import Frame
from hangdoc.evidence.values import Value
from hangdoc.readers.cleanup import Line
from hangdoc.readers.titles import Title

MAX_FRAMES = 1000
_MAX_NAMED_RANKS = 1024
# A repository is often named after its package, and so are folders of other projects.
_CHECKOUT = re.compile(
    r"/(torch/(?:_|(?:distributed|nn|autograd|utils|cuda|optim|amp|multiprocessing|futures|fx|jit)/|serialization\.py).*"
    r"|sglang/(?:srt/|launch_server).*|megatron/(?!megatron/).*|(?:deepspeed|transformers|accelerate|pytorch_lightning|vllm)/"
    r"(?!(?:src|examples?|tests?|benchmarks?|scripts|deepspeed|transformers|accelerate|vllm)/).*)"
)
_NOT_FROM_A_PACKAGE = ("/", "~", ".", "…", "python/", "src/", "vllm/vllm/", "sglang/python/")
_AGENT = re.compile(r"hangdoc[/_]agent/\w+\.py$")
_SYMBOL = re.compile(r"[\w:~]{1,120}")
SCRIPT_TOPS = ("<module>", "_run_module_as_main")

# By the line above a stack: the traceback of a thread or of a multiprocessing child, of an exception that was caught,
# or logged as a warning, or raised on top of the one before, or passed on from elsewhere; or a dump's first thread.
Origin = Literal["thread", "process", "caught", "warned", "chained", "relayed", "new dump"]


@dataclass
class Trace:
    """One thread's stack."""

    format: str
    start: Line
    frames: list[Frame] = field(default_factory=list)  # innermost first, once it is read
    native: list[str] = field(default_factory=list)  # beneath the innermost Python frame
    sources: dict[Frame, str] = field(default_factory=dict)
    locals: dict[int, dict[str, Value]] = field(default_factory=dict)  # by the index of the frame
    name: str | None = None
    main: bool | None = None  # None where only its frames can tell
    active: bool | None = None
    pid: int | None = None
    address: str | None = None  # of the thread, where nothing else tells it
    parent: int | None = None  # its process's
    title: Title | None = None
    rank: int | None = None
    origin: Origin | None = None
    error: str | None = None  # the type of the exception that it ends in
    said: str = ""  # the first line of its message, as written. It must be redacted before it is kept.
    message: str = ""  # squeezed, with further lines; it never enters a snapshot

    @property
    def is_whole(self) -> bool:
        return bool(self.frames) and self.frames[-1].function in (*SCRIPT_TOPS, "_bootstrap", "_bootstrap_inner")

    def has(self, *functions: str) -> bool:
        return any(each.function in functions for each in self.frames)

    def add(self, found: Frame) -> None:
        if len(self.frames) < MAX_FRAMES and not _AGENT.search(found.file):
            self.frames.append(found)

    def add_native(self, symbol: str) -> None:
        """Without its arguments, which may be the job's data."""
        if len(self.native) < MAX_FRAMES and (found := _SYMBOL.match(symbol)) and not symbol.startswith("0x"):
            self.native.append(found[0])


@lru_cache(maxsize=4096)
def frame(function: str, file: str, line: int) -> Frame:
    file = redaction.path(file[:400].replace("\\", "/").replace("/./", "/"))
    short = paths.in_packages(file) or file
    if not paths.is_installed(file) and file.startswith(_NOT_FROM_A_PACKAGE) and (found := _CHECKOUT.search(file)):
        short = found[1]
    elif file == "distributed_c10d.py":  # PyCharm gives no folders, and people leave them out
        short = f"torch/distributed/{file}"
    return Frame(function[:200].rpartition(".")[2], file, line, short)


def rank_list(text: str) -> list[int]:
    """Of "0, 2-4"."""
    ranks: list[int] = []
    for first, last in re.findall(r"(\d{1,5})(?: ?[-~] ?(\d{1,5}))?", text):
        ranks += range(int(first), int(last or first) + 1)[: max(1, _MAX_NAMED_RANKS - len(ranks))]
    return ranks
