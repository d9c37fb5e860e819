"""Ranks that have left transformers' generate() while others still need them for the next token."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.frameworks.hugging_face import AFTER_FIRST_TOKEN
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.source.index import CodeIndex
from hangdoc.evidence import paths
from hangdoc.evidence.snapshot import Frame

_ASKS_FOR_THE_RANK = re.compile(r"rank|is_main|process_zero|process_index", re.IGNORECASE)


@dataclass
class UnsyncedGeneration:
    inside: list[RankState]
    left: list[RankState]
    caller: Frame | None  # the user's line that leads to generate()

    @property
    def proven(self) -> bool:
        """A rank that merely waits on its GPU may be about to call generate() again, and serve the others."""
        return all(rank.state == "collective" for rank in self.left)


def find_unsynced_generation(ranks: list[RankState], code: CodeIndex) -> UnsyncedGeneration | None:
    inside = [rank for rank in ranks if Role.GENERATE in rank.roles]
    left = [rank for rank in ranks if Role.GENERATE not in rank.roles]
    if not inside or not left or not all(map(_needs_peers_for_a_later_token, inside)):
        return None
    callers = _callers(inside[0])
    if any(_depends_on_the_rank(frame, code) for frame in callers):
        return None  # the others never called it
    return UnsyncedGeneration(inside, left, callers[0] if callers else None)


def _needs_peers_for_a_later_token(rank: RankState) -> bool:
    """Under ZeRO-3 no rank gets a first token alone, so one that has it shows that the others were here too."""
    loop = [
        found
        for frame, found in zip(rank.frames, rank.variables, strict=True)
        if frameworks.role(frame) is Role.GENERATE
    ]
    synced = any(found["synced_gpus"].scalar for found in loop if "synced_gpus" in found)
    has_a_token = any(AFTER_FIRST_TOKEN & found.keys() for found in loop)
    in_zero3 = Role.ZERO3_FETCH in rank.roles or Role.ZERO3_NEW_PASS in rank.roles or bool(rank.rank.zero3)
    return in_zero3 and has_a_token and not synced


def _callers(rank: RankState) -> list[Frame]:
    outermost = max(index for index, frame in enumerate(rank.frames) if frameworks.role(frame) is Role.GENERATE)
    callers = [frame for frame in rank.frames[outermost:] if frameworks.is_user_code(frame)]
    return [frame for frame in callers if not paths.is_installed(frame.file)] or callers


def _depends_on_the_rank(frame: Frame, code: CodeIndex) -> bool:
    scope = code.scope(frame.file, frame.line)
    return scope is not None and any(
        isinstance(node, ast.If) and _ASKS_FOR_THE_RANK.search(ast.unparse(node.test))
        for node in scope.statements_around(frame.line)
    )
