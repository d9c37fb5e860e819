"""The ways in which a loop lets one rank take fewer steps than another."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from hangdoc.diagnose.facts.alike import is_alike
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.frameworks.names import SAME_LENGTH
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.signatures.uneven_steps.lag import Lag, trains
from hangdoc.diagnose.source.call_path import Level, conditions
from hangdoc.diagnose.source.evaluate import integer
from hangdoc.diagnose.source.guards import Guard, exits
from hangdoc.diagnose.source.order import round_in
from hangdoc.diagnose.source.syntax import WAYS_OUT, Loop, called_name, find, holds, last_line

Kind = Literal["ran out", "skipped", "left"]


@dataclass
class Cause:
    kind: Kind
    level: Level
    node: ast.If | ast.ExceptHandler | Loop
    guard: Guard | None = None
    confirmed: bool = False  # by the values on the ranks that are gone


def length_expression(loop: Loop) -> ast.expr | None:
    """What gives the number of rounds."""
    if not isinstance(loop, ast.For):
        return None
    items = loop.iter
    while isinstance(items, ast.Call) and called_name(items) in SAME_LENGTH and items.args:
        items = items.args[0]
    if isinstance(items, ast.Call) and called_name(items) in ("range", "trange") and len(items.args) in (1, 2):
        return items.args[0] if len(items.args) == 1 else ast.BinOp(items.args[1], ast.Sub(), items.args[0])
    return ast.Call(ast.Name("len"), [items], [])


def length_on(case: Case, rank: RankState, level: Level, loop: Loop) -> int | None:
    expression = length_expression(loop)
    return integer(case.call_path(rank).value(expression, level)) if expression else None


def causes_of(case: Case, lag: Lag, level: Level, loop: Loop) -> list[Cause]:
    """All that the source allows and the lengths do not rule out."""
    found = list(_ran_out(case, lag, level, loop)) if lag.left else []
    inner = [each for each in case.call_path(lag.stepping[0]).levels if level in each.outwards() and not each.in_model]
    for each in inner:
        region: ast.AST = loop if each is level else each.scope.node
        found += [*_branches(case, lag, each, region), *_handlers(case, each, region)]
    return found


def likeliest(case: Case, lag: Lag, level: Level, loop: Loop, causes: list[Cause]) -> list[Cause]:
    """A skip shows only in the last round, when the rank has no step left for the others'."""
    causes = [cause for cause in causes if lag.left or cause.kind == "skipped"]
    if confirmed := [cause for cause in causes if cause.confirmed]:
        return confirmed[:1]
    own = case.call_path(lag.gone[0]).level_in(level.scope)
    length, now = length_on(case, lag.stepping[0], level, loop), round_in(loop, own or level)
    if lag.left and length is not None and now is not None:
        kind = "skipped" if now >= length - 1 else "left"
        return [cause for cause in causes if cause.kind == kind] or causes
    return causes


def _ran_out(case: Case, lag: Lag, level: Level, loop: Loop) -> Iterator[Cause]:
    ours = length_on(case, lag.stepping[0], level, loop)
    theirs = [length_on(case, rank, level, loop) for rank in lag.gone]
    if ours is not None and None not in theirs:
        if any(length is not None and length < ours for length in theirs):
            yield Cause("ran out", level, loop, confirmed=True)
        return
    bound = loop.test if isinstance(loop, ast.While) else length_expression(loop)
    is_a_length = isinstance(bound, ast.Call) and called_name(bound) == "len"
    is_a_number = isinstance(loop, ast.While) or (ours is not None and not is_a_length)
    if not (bound and is_a_number and is_alike(case, bound, level)):
        yield Cause("ran out", level, loop)


def _is_in_time(case: Case, level: Level, region: ast.AST, kind: Kind, line: int) -> bool:
    """A skip behind the last collective of a round costs the others nothing."""
    syncs = (last_line(call) for call in _calls(level, region) if case.syncs.through(call, level))
    return kind == "left" or line <= max([level.line, *syncs])


def _calls(level: Level, region: ast.AST) -> list[ast.Call]:
    return level.scope.calls_in(*getattr(region, "body", []))


def _way_out(level: Level, last: ast.stmt, region: ast.AST) -> Kind | None:
    """What a `continue`, `break` or `return` does to the loop of steps."""
    in_the_loop = isinstance(region, Loop)
    if isinstance(last, ast.Return):
        return "left" if in_the_loop else "skipped"
    if level.scope.loops_above(last)[:1] != [region] or not isinstance(last, ast.Continue | ast.Break):
        return None
    return "left" if isinstance(last, ast.Break) else "skipped"


def _branches(case: Case, lag: Lag, level: Level, region: ast.AST) -> Iterator[Cause]:
    within = set(ast.walk(region))
    leaving = [guard for node in level.scope.nodes(ast.If) if node in within for guard in exits(node)]
    steps = [call for call in _calls(level, region) if trains(case, level, call)]
    around = [guard for call in steps for guard in conditions(level.scope, call) if guard.kind == "branch"]
    for guard in dict.fromkeys(leaving + around):
        if not isinstance(guard.node, ast.If) or guard.node not in within:
            continue
        above = [each for each in conditions(level.scope, guard.node) if each.kind == "branch" and each.node in within]
        in_a_handler = any(isinstance(node, ast.ExceptHandler) for node in level.scope.above(guard.node))
        tests = [guard.test, *(each.test for each in above if guard.kind == "exit")]
        if in_a_handler or all(is_alike(case, test, level) for test in tests):
            continue
        kind = _way_out(level, guard.other_arm[-1], region) if guard.kind == "exit" else "skipped"
        in_time = kind and _is_in_time(case, level, region, kind, guard.line)
        if kind and in_time and not any(trains(case, level, each) for each in guard.other_arm):
            said = {_outcome(case, rank, level, guard) for rank in lag.gone}
            # A rank that left has kept the values of that round. One that skipped has others by now.
            if not (kind == "left" and said == {guard.runs_when}):
                yield Cause(kind, level, guard.node, guard, said == {not guard.runs_when})


def _outcome(case: Case, rank: RankState, level: Level, guard: Guard) -> bool | None:
    return case.rank_tests.outcome(guard.test, level, rank, case.call_path(rank).lookup_for(level))


def way_out_of(handler: ast.ExceptHandler) -> ast.stmt:
    """Also of one that goes on after some errors, and raises the rest."""
    return next(iter(find(WAYS_OUT, handler)), handler.body[-1])


def _handlers(case: Case, level: Level, region: ast.AST) -> Iterator[Cause]:
    within = set(ast.walk(region))
    for node in filter(within.__contains__, level.scope.nodes(ast.Try)):
        cuts_a_step = any(holds(each, level.line) or trains(case, level, each) for each in (*node.body, *node.orelse))
        for handler in node.handlers:
            last = way_out_of(handler)
            kind = _way_out(level, last, region) or ("skipped" if cuts_a_step else None)
            if kind and not isinstance(last, ast.Raise) and _is_in_time(case, level, region, kind, node.lineno):
                runs_dry = handler.type is not None and "StopIteration" in ast.unparse(handler.type)
                yield Cause("ran out" if runs_dry and kind == "left" else kind, level, handler)
