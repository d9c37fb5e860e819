"""What the readers of stacks have in common."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import lru_cache

from hangdoc.evidence import redaction
from hangdoc.evidence.snapshot import Frame
from hangdoc.evidence.values import Value
from hangdoc.readers.cleanup import Line

MAX_FRAMES = 1000
_MAX_NAMED_RANKS = 1024
_CHECKOUT = re.compile(r"/((?:torch|deepspeed|transformers|accelerate|pytorch_lightning)/(?!src/).*)")
_AGENT = re.compile(r"hangdoc[/_]agent/\w+\.py$")
_SYMBOL = re.compile(r"[\w:~]{1,120}")
_RANKS = r"\d{1,5}(?: ?(?:,|-|~|and|&) ?\d{1,5}){0,64}"
_CAPTION = re.compile(
    rf"\W{{0,40}}(?:(?:on|for|of|from|the|global|stack|trace|dump|py-spy|output) ){{0,5}}ranks?[ _=:#]{{0,3}}({_RANKS})"
    r"(?:\W{1,3}(?:s|stack|trace|traceback|dump|py-spy|output|process|is|are|stuck|hangs?|here|at|pid\W{1,2}\d{1,8})){0,5}"
    r"\W{0,40}",
    re.IGNORECASE,
)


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
    local_rank: int | None = None
    ranks: list[int] = field(default_factory=list)  # by a caption above it
    error: str | None = None  # the type of the exception that it ends in
    message: str = ""  # squeezed; it never enters a snapshot

    def add(self, found: Frame) -> None:
        if _AGENT.search(found.file):
            return
        if len(self.frames) < MAX_FRAMES:
            self.frames.append(found)

    def add_native(self, symbol: str) -> None:
        """Without its arguments, which may be the job's data."""
        if len(self.native) < MAX_FRAMES and (found := _SYMBOL.match(symbol)) and not symbol.startswith("0x"):
            self.native.append(found[0])


@lru_cache(maxsize=4096)
def frame(function: str, file: str, line: int) -> Frame:
    file = redaction.path(file[:400].replace("\\", "/").replace("/./", "/"))
    _, installed, short = file.rpartition("-packages/")
    if not installed and file.startswith("/") and (found := _CHECKOUT.search(file)):
        short = found[1]
    return Frame(function[:200].rpartition(".")[2], file, line, short)


def rank_list(text: str) -> list[int]:
    """Of "0, 2-4"."""
    ranks: list[int] = []
    for first, last in re.findall(r"(\d{1,5})(?: ?[-~] ?(\d{1,5}))?", text):
        ranks += range(int(first), int(last or first) + 1)[: max(1, _MAX_NAMED_RANKS - len(ranks))]
    return ranks


def caption(line: Line) -> list[int]:
    """The ranks in a heading that somebody typed above a stack."""
    text = line.raw if line.writer.startswith("rank") else line.text
    if len(text) >= 120 or text.startswith(" " * 6) or "rank" not in text.lower():  # that far in, it is a local
        return []
    found = _CAPTION.fullmatch(text)
    line.known |= bool(found)
    return rank_list(found[1]) if found else []
