"""Puts each GPU rank back at the call that holds it up, where it would have blocked on the CPU."""

from __future__ import annotations

import ast
from dataclasses import replace

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.core import match
from hangdoc.diagnose.facts.activity import put_at
from hangdoc.diagnose.facts.case import Case, Rewound, once_per_case
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.frameworks.pytorch import RUNS_BACKWARD
from hangdoc.diagnose.model.ops import WORLD, Op
from hangdoc.diagnose.model.rank import RankState, Variables
from hangdoc.diagnose.source.call_path import Level
from hangdoc.diagnose.source.index import holds
from hangdoc.diagnose.source.syncs import BACKWARD
from hangdoc.evidence.snapshot import Frame


@once_per_case
def at_their_calls(case: Case) -> Case:
    graph = wait_graph(case)
    ops = {id: wait.op for id, wait in graph.waits.items() if wait.op.on_device}
    if not ops:
        return case
    # A wrong call may have been paired and ended. Those who made it are then out of step, and hang later.
    made = ((id, op) for id, facts in graph.ranks.items() for op in (*facts.ended, *facts.ops) if op.is_recorded)
    if (slip := next(match.mismatches(made, by_name=True), None)) and any(
        op.queue == slip.first.queue for op in ops.values()
    ):
        ops |= {id: op for id, facts in graph.ranks.items() for op in facts.ended if _is_one(op, slip.first)}
    return Rewound(case, [(rank.id in ops and _rewound(case, rank, ops[rank.id])) or rank for rank in case.ranks])


def _is_one(op: Op, other: Op) -> bool:
    return (op.queue, op.sequence) == (other.queue, other.sequence)


def _rewound(case: Case, rank: RankState, op: Op) -> RankState | None:
    frames = _frames_of(case, rank, op)
    if not frames:
        return None
    team = case.layout.teams_by_queue[op.queue or ""]
    numbers = (case.by_id[id].rank.rank for id in case.layout.members(team))
    members = None if op.group == WORLD else tuple(sorted(number for number in numbers if number is not None))
    then = replace(rank, state="collective", operation=op.operation, asleep=True, ran_on_to=rank)
    then.op = replace(op, members=members)
    put_at(then, frames, _variables(case, rank, frames, op))
    return then


def _frames_of(case: Case, rank: RankState, op: Op) -> list[Frame]:
    frames = list(op.frames)
    if not op.is_recorded:
        is_the_last = len(rank.record.on_device) == 1 and rank.state == "collective"
        return rank.frames if is_the_last else []
    if frames[-1:] == rank.frames[-1:] or (frames and frames[-1].function == rank.frames[-1].function):
        return frames
    # Autograd's own thread made the call, so the record lacks the way to backward().
    to_backward = _to_backward(case, rank)
    return to_backward and frames + to_backward


def _to_backward(case: Case, rank: RankState) -> list[Frame]:
    """The one call of backward() that the rank can have made last."""
    inside = [
        index for index, frame in enumerate(rank.frames) if frameworks.role(frame) is frameworks.role(RUNS_BACKWARD)
    ]
    if inside:
        return rank.frames[inside[0] :]
    for depth, level in reversed(case.call_path(rank).by_depth.items()):
        earlier = [
            call
            for call in level.scope.calls
            if call.lineno <= level.line or any(holds(loop, call.lineno) for loop in level.loops)
        ]
        found = [
            (call, at) for call, at in case.syncs.reached(earlier, level) if case.syncs.direct(call, at) == BACKWARD
        ]
        if len(found) == 1:
            outer = rank.frames[len(rank.frames) - depth :]
            return [RUNS_BACKWARD, *_down_to(*found[0], level, rank.frames[-1 - depth]), *outer]
        if found:
            break
    return []


def _down_to(call: ast.Call, level: Level, on_stack: Level, frame: Frame) -> list[Frame]:
    if level is on_stack or level.caller is None or level.entered_by is None:
        return [Frame(frame.function, frame.file, call.lineno, frame.short_file)]
    own = Frame(level.scope.name, level.scope.file, call.lineno, level.scope.file.rpartition("/")[2])
    return [own, *_down_to(level.entered_by, level.caller, on_stack, frame)]


def _variables(case: Case, rank: RankState, frames: list[Frame], op: Op) -> list[Variables]:
    """Of the functions that it is still in. What a loop changes is kept only if the rank is still in that round."""
    kept: list[Variables] = []
    is_in_that_round = _is_in_that_round(rank, op)
    for depth, (then, now) in enumerate(zip(frames[::-1], rank.frames[::-1], strict=False)):
        if (then.file, then.function) != (now.file, now.function):
            break
        variables, level = rank.variables[-1 - depth], case.call_path(rank).by_depth.get(depth)
        has_come_round = now.line < then.line and level is not None and bool(level.loops)
        if not is_in_that_round or has_come_round:
            variables = {name: value for name, value in variables.items() if level and not level.changes(name)}
        kept.append(variables)
        if then.line != now.line:
            break
    return [*([{}] * (len(frames) - len(kept))), *kept[::-1]]


def _is_in_that_round(rank: RankState, op: Op) -> bool:
    """In a later one it would have made a like call again."""
    ops = [*rank.record.ended, *rank.record.on_device]
    later = [each for each in ops[ops.index(op) + 1 :] if each.on_device] if op in ops else ops
    is_whole = all(count.issued - count.completed <= len(rank.record.ops) for count in rank.record.counts.values())
    again = (
        each for each in later if (each.queue, each.operation, each.elements) == (op.queue, op.operation, op.elements)
    )
    return is_whole and not any(each.frames in ((), op.frames) for each in again)
