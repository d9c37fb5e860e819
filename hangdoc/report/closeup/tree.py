"""All stacks as one tree, with the source of each frame and what each rank holds in it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.model.rank import RankState, Variables
from hangdoc.diagnose.model.result import DecidingValue, Diagnosis, Location, ShownFrame
from hangdoc.diagnose.source.evaluate import show
from hangdoc.evidence.snapshot import Frame
from hangdoc.evidence.values import Value
from hangdoc.report.closeup.views import Branch, Cohort, Stop

_LINES_BEFORE, _LINES_AFTER = 8, 4
_MOST_VARIABLES = 60
_MOST_READ = 2000
_NOT_SEEN = "not seen"
_CODE = {"module", "function", "method", "builtin_function_or_method", "type"}


@dataclass
class _Stack:
    frames: list[ShownFrame]  # outermost first
    cohorts: list[Cohort]
    ranks: list[RankState]  # those with evidence of their own
    has_a_suspect: bool


def merge(case: Case, diagnosis: Diagnosis, cohorts: list[Cohort], suspects: set[str]) -> list[Branch]:
    groups, blamed = diagnosis.groups, next((finding.location for finding in diagnosis.findings), None)
    by_id = {rank.id: rank for rank in case.readable}
    stacks: dict[int, _Stack] = {}
    for cohort in cohorts:
        if (index := cohort.group) is not None:
            stack = stacks.setdefault(index, _Stack(groups[index].frames[::-1], [], [], False))
            stack.cohorts.append(cohort)
            stack.ranks += [by_id[id] for id in cohort.ids if id in by_id]
            stack.has_a_suspect |= not suspects.isdisjoint(cohort.ids)
    return _Merger(case, suspects, blamed).branches(list(stacks.values()), 0)


@dataclass
class _Merger:
    case: Case
    suspects: set[str]
    blamed: Location | None

    def branches(self, stacks: list[_Stack], depth: int) -> list[Branch]:
        ways: dict[Frame, list[_Stack]] = {}
        for stack in sorted(stacks, key=lambda stack: not stack.has_a_suspect):
            ways.setdefault(stack.frames[depth].frame, []).append(stack)
        return [self._branch(together, stacks, depth) for together in ways.values()]

    def _branch(self, stacks: list[_Stack], before: list[_Stack], depth: int) -> Branch:
        """`before` are all that came this far. Some may be in the same call, on another line."""
        branch = Branch([cohort for stack in stacks for cohort in stack.cohorts])
        while True:
            branch.stops.append(self._stop(stacks[0].frames[depth], before, depth))
            before, depth = stacks, depth + 1
            deeper = [stack for stack in stacks if len(stack.frames) > depth]
            if len(deeper) < len(stacks) or len({stack.frames[depth].frame for stack in deeper}) > 1:
                break
        branch.resting = [cohort for stack in stacks if len(stack.frames) == depth for cohort in stack.cohorts]
        branch.branches = self.branches(deeper, depth)
        return branch

    def _stop(self, shown: ShownFrame, stacks: list[_Stack], depth: int) -> Stop:
        frame = shown.frame
        in_the_call = [
            rank
            for stack in stacks
            if self._in_one_function(frame, stack.frames[depth].frame)
            for rank in stack.ranks
            if rank.variables[-1 - depth]
        ]
        in_the_call.sort(key=lambda rank: rank.id not in self.suspects)
        # Plain ids: a value is said only of the rank on which it was read, not of its crowd.
        held = {str(rank.id): dict(_flattened(rank.variables[-1 - depth])) for rank in in_the_call[:_MOST_READ]}
        variables = [
            self._compared(name, held) for name in dict.fromkeys(name for own in held.values() for name in own)
        ]
        variables.sort(key=lambda variable: len(variable.values) == 1)
        more = max(0, len(variables) - _MOST_VARIABLES)
        is_blamed = self.blamed is not None and self._in_one_function(frame, self.blamed)
        return Stop(shown, self._excerpt(frame), variables[:_MOST_VARIABLES], list(held), more, is_blamed)

    def _in_one_function(self, one: Frame, other: Frame | Location) -> bool:
        """Not by name alone: a file has many a `forward`."""
        if (one.file, one.function) != (other.file, other.function):
            return False
        scopes = [self.case.code.scope(one.file, line) for line in (one.line, other.line)]
        return one.line == other.line or one.function == "<module>" or (scopes[0] is scopes[1] is not None)

    def _compared(self, name: str, held: dict[str, dict[str, str]]) -> DecidingValue:
        """The suspects' values first, then the commonest."""
        by_value: dict[str, list[str]] = {}
        for id, own in held.items():
            by_value.setdefault(own.get(name, _NOT_SEEN), []).append(id)
        values = sorted(by_value.items(), key=lambda item: (item[1][0] not in self.suspects, -len(item[1])))
        return DecidingValue(name, [(ids, value) for value, ids in values])

    def _excerpt(self, frame: Frame) -> list[tuple[int, str]]:
        """Only of the frame's own function. What was kept of its neighbours would be a patchwork."""
        code = self.case.code
        if (scope := code.scope(frame.file, frame.line)) is None:
            return code.excerpt(frame.file, frame.line, frame.line)
        near = code.excerpt(frame.file, frame.line - _LINES_BEFORE, frame.line + _LINES_AFTER)
        return [(number, text) for number, text in near if code.scope(frame.file, number) is scope]


def _flattened(variables: Variables, holder: str = "", kind: str = "") -> Iterator[tuple[str, str]]:
    for key, value in variables.items():
        name = _expression(holder, kind, key)
        # A model's parts and a script's imports would crowd out the data.
        if not (holder and value.kind == "module") and value.type not in _CODE:
            yield name, _shown(value)
        yield from _flattened(value.items or {}, name, value.kind)


def _expression(holder: str, kind: str, key: str) -> str:
    if not holder:
        return key
    return f'{holder}["{key}"]' if kind == "mapping" else f"{holder}[{key}]" if key.isdecimal() else f"{holder}.{key}"


def _shown(value: Value) -> str:
    if value.kind == "tensor" and value.dtype:
        return f"{show(value)} {value.dtype}"
    if value.kind == "str" and value.scalar is None:
        return "a string"
    if value.members:
        return f"{value.type} of {len(value.members)}"
    return repr(value.scalar) if isinstance(value.scalar, float) else show(value)
