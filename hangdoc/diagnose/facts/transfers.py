"""The send or receive that a rank waits for, from its frames or else from the user's source."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from hangdoc.diagnose.facts.calls import op_of
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.frameworks.names import RECEIVES, SENDS, STARTS_A_REQUEST
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.source.call_path import Level, conditions, value_given
from hangdoc.diagnose.source.syncs import is_torchs
from hangdoc.diagnose.source.syntax import argument, called_name


@dataclass(eq=False)
class Transfer:
    rank: RankState
    sends: bool
    peer: int | None  # None: from any rank, or not known
    level: Level | None
    call: ast.Call | None
    tag: int | None = None
    returned: bool = False  # on a GPU, where the rank rests in a later wait


def is_transfer(call: ast.expr | None) -> bool:
    return isinstance(call, ast.Call) and called_name(call) in SENDS | RECEIVES and is_torchs(call)


def peer_of(call: ast.Call) -> ast.expr | None:
    return argument(call, "dst" if called_name(call) in SENDS else "src", 1)


def transfer_of(case: Case, rank: RankState) -> Transfer | None:
    levels = case.call_path(rank).levels
    level = levels[-1] if levels else None
    if rank.state == "collective" and rank.operation in ("send", "recv"):
        call = level.call if level and is_transfer(level.call) else None
        return Transfer(rank, rank.operation == "send", op_of(rank).peer, level, call, op_of(rank).tag)
    if level and rank.state == "collective" and rank.operation is None and (call := _awaited_request(level)):
        return _from_source(case, rank, level, call)
    for level in reversed(levels) if rank.state == "device" else ():
        if call := _first_of_the_round(case, rank, level):
            found = _from_source(case, rank, level, call)
            found.returned = True
            return found
    return None


def _from_source(case: Case, rank: RankState, level: Level, call: ast.Call) -> Transfer:
    named = peer_of(call)
    peer = case.rank_tests.number(named, level, rank) if named else None
    return Transfer(rank, called_name(call) in SENDS, peer, level, call)


def _awaited_request(level: Level) -> ast.Call | None:
    """`request.wait()`, where that is the only request which the function has left open."""
    waited = (call.func for call in level.scope.calls_at(level.line) if called_name(call) == "wait")
    request = next((each.value for each in waited if isinstance(each, ast.Attribute)), None)
    if isinstance(request, ast.Name):
        stores = [store for store in level.scope.stores(request.id) if store.lineno < level.line]
        request = value_given(level.scope, stores[-1]) if stores else None
    if not isinstance(request, ast.Call) or not is_transfer(request):
        return None
    block = level.scope.block_of(level.scope.statement_of(request))
    started = (call for call in level.scope.calls if block[0].lineno <= call.lineno <= level.line)
    is_over = {
        call.func.value
        for call in level.scope.calls
        if isinstance(call.func, ast.Attribute) and call.func.attr == "wait"
    }
    others = (call for call in started if call is not request and call not in is_over)
    return None if any(called_name(call) in STARTS_A_REQUEST for call in others) else request


def _first_of_the_round(case: Case, rank: RankState, level: Level) -> ast.Call | None:
    start = level.loops[-1].lineno if level.loops else 0
    for call in level.scope.calls:
        if start < call.lineno <= level.line and is_transfer(call):
            guards = conditions(level.scope, call)
            said = [case.rank_tests.outcome(guard.test, level, rank, level.lookup) for guard in guards]
            if None in said:
                return None
            if said == [guard.runs_when for guard in guards]:
                return call
    return None
