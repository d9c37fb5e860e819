"""Puts each GPU rank back at the call that holds it up, where it would have blocked on the CPU."""

from __future__ import annotations

import ast
from dataclasses import replace
from itertools import takewhile

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.core import match
from hangdoc.diagnose.facts.activity import put_at
from hangdoc.diagnose.facts.case import Case, Rewound, once_per_case
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.frameworks import runs_a_schedule
from hangdoc.diagnose.frameworks.hugging_face import RUNS_A_STEP
from hangdoc.diagnose.frameworks.pytorch import RUNS_BACKWARD
from hangdoc.diagnose.model.ops import WORLD, Op
from hangdoc.diagnose.model.rank import RankState, Variables
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.source.call_path import CallPath, Level
from hangdoc.diagnose.source.order import a_round_earlier, counter_of
from hangdoc.diagnose.source.syncs import BACKWARD, may_have_run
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
        ops |= {id: op for id, facts in graph.ranks.items() for op in facts.ended if op.key == slip.first.key}
    return Rewound(case, [(rank.id in ops and _rewound(case, rank, ops[rank.id])) or rank for rank in case.ranks])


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
    to_backward = _to_a_schedule(rank) or _to_backward(case, rank)
    return to_backward and frames + to_backward


def _to_a_schedule(rank: RankState) -> list[Frame]:
    """In a pipeline it is the schedule that calls backward(), between two of its transfers."""
    frames = next((op.frames for op in rank.record.on_device if any(map(runs_a_schedule, op.frames))), ())
    outermost = max((index for index, frame in enumerate(frames) if runs_a_schedule(frame)), default=None)
    return [] if outermost is None else [RUNS_BACKWARD, *frames[outermost:]]


def _to_backward(case: Case, rank: RankState) -> list[Frame]:
    """The one call of backward() that the rank can have made last."""
    roles = list(map(frameworks.role, rank.frames))
    if Role.AUTOGRAD in roles:
        return rank.frames[roles.index(Role.AUTOGRAD) :]
    for index, role in enumerate(roles):
        if role in (Role.TRAINER_STEP, Role.FRAMEWORK_STEP):
            return [RUNS_BACKWARD, *[RUNS_A_STEP] * (role is Role.TRAINER_STEP), *rank.frames[index:]]
        level = case.call_path(rank).by_depth.get(len(roles) - 1 - index)
        if level and (found := _backward_calls(case, level)):
            return (
                []
                if found[1:]
                else [RUNS_BACKWARD, *_down_to(*found[0], level, rank.frames[index]), *rank.frames[index + 1 :]]
            )
    return []


def _backward_calls(case: Case, level: Level) -> list[tuple[ast.Call, Level]]:
    made = [call for call in level.scope.calls if may_have_run(call, level)]
    return [(call, at) for call, at in case.syncs.reached(made, level) if case.syncs.direct(call, at) == BACKWARD]


def _down_to(call: ast.Call, level: Level, on_stack: Level, frame: Frame) -> list[Frame]:
    if level is on_stack or level.caller is None or level.entered_by is None:
        return [Frame(frame.function, frame.file, call.lineno, frame.short_file)]
    own = Frame(level.scope.name, level.scope.file, call.lineno, level.scope.file.rpartition("/")[2])
    return [own, *_down_to(level.entered_by, level.caller, on_stack, frame)]


def _variables(case: Case, rank: RankState, frames: list[Frame], op: Op) -> list[Variables]:
    """Of the functions that it is still in. What a loop changes is kept only if the rank is still in that round."""
    path, kept = case.call_path(rank), list[Variables]()
    shared = list(
        takewhile(
            lambda pair: pair[0].file == pair[1].file and pair[0].function == pair[1].function,
            zip(frames[::-1], rank.frames[::-1], strict=False),
        )
    )
    parts_at = next((depth for depth, (then, now) in enumerate(shared) if then.line != now.line), len(shared) - 1)
    level = path.by_depth.get(parts_at)
    has_lapped = bool(shared) and _has_lapped(rank, op, parts_at, *shared[parts_at])
    is_near = (_has_not_repeated(rank, op) and not has_lapped) or _waits_in_each_round(path, level)
    for depth, variables in enumerate(rank.variables[::-1][: parts_at + 1]):
        own, (then, now) = path.by_depth.get(depth), shared[depth]
        if is_near and not (own and own.loops and now.line < then.line):
            kept.append(variables)
            continue
        steady = {name: value for name, value in variables.items() if own and not own.changes(name)}
        counter = counter_of(own.loops[-1]) if is_near and own else None
        earlier = a_round_earlier(own)(counter) if own and counter else None
        kept.append(steady | ({counter: earlier} if counter and earlier else {}))
    return [*([{}] * (len(frames) - len(kept))), *kept[::-1]]


def _waits_in_each_round(path: CallPath, level: Level | None) -> bool:
    """Then it is at most one round on."""
    if level is None or not level.loops:
        return False
    within = (each for each in path.levels if level in each.outwards() and not each.in_model)
    guards = (
        guard for each in within for guard in each.guards if each is not level or guard.line > level.loops[-1].lineno
    )
    return all(guard.kind != "branch" for guard in guards)


def _has_lapped(rank: RankState, op: Op, depth: int, then: Frame, now: Frame) -> bool:
    """It has since made a call from further up in that function, and is past the op's line again."""
    ops = rank.record.ops
    later = (each.frames[-1 - depth] for each in ops[ops.index(op) + 1 if op in ops else 0 :] if each.frames[depth:])
    return now.line >= then.line and any(each.function == then.function and each.line < then.line for each in later)


def _has_not_repeated(rank: RankState, op: Op) -> bool:
    """In a later round it would have made a like call again."""
    ops = [each for each in (*rank.record.ended, *rank.record.ops) if each.queue == op.queue]
    count = rank.record.counts.get(op.queue or "")
    if op not in ops or (count and count.issued - count.completed > len(rank.record.ops)):
        return False
    again = (
        each for each in ops[ops.index(op) + 1 :] if (each.operation, each.elements) == (op.operation, op.elements)
    )
    return not any(each.frames in ((), op.frames) for each in again)
