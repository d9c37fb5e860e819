"""Who is with whom, and where their stacks part."""

from __future__ import annotations

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Group, ShownFrame
from hangdoc.diagnose.source.index import CodeIndex
from hangdoc.evidence.snapshot import Frame


def group_ranks(ranks: list[RankState], code: CodeIndex) -> list[Group]:
    """Largest group first."""
    by_stack: dict[tuple[Frame, ...], Group] = {}
    for rank in ranks:
        if rank.readable:
            stack = tuple(rank.frames)
            if stack not in by_stack:
                by_stack[stack] = Group([], rank.thread, [_shown(frame, code) for frame in stack])
            by_stack[stack].ids.append(rank.id)
    if len(by_stack) > 1:
        shared = _shared_depth(list(by_stack))
        for group in by_stack.values():
            group.parts_at = max(0, len(group.frames) - 1 - shared)
    return sorted(by_stack.values(), key=lambda group: -len(group.ids))


def _shown(frame: Frame, code: CodeIndex) -> ShownFrame:
    return ShownFrame(frame, frameworks.origin(frame), frameworks.package(frame), code.line(frame.file, frame.line))


def _shared_depth(stacks: list[tuple[Frame, ...]]) -> int:
    depth = 0
    for frames in zip(*map(reversed, stacks), strict=False):
        if len(set(frames)) > 1:
            break
        depth += 1
    return depth
