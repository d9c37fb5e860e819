"""The finding where a hook has set a Trainer's flag on some ranks alone."""

from __future__ import annotations

import ast

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import named, sentence, verb
from hangdoc.diagnose.facts.hooks import Setter, Steering, is_fixed
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.chain import chain_start
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.fixes.lifting import imported
from hangdoc.diagnose.model.result import DecidingValue, Edit, Finding, Fix, Link
from hangdoc.diagnose.model.traits import Tier
from hangdoc.diagnose.source.call_path import Level, conditions
from hangdoc.diagnose.source.rank_tests import first_rank_decorators
from hangdoc.diagnose.source.syntax import Loop, last_line
from hangdoc.evidence.ranges import name_ranks

_WHY = "Each rank has its own Trainer, which does not tell the others of its flags. All must take the same path."


def finding(id: str, case: Case, found: Steering) -> Finding:
    setter, ranks = found.setters[0], found.set_on
    flag, hook = ast.unparse(setter.target), setter.way[-1].level.scope.name
    ids = draft.ids(ranks) or list(map(str, case.dead))
    is_set = any(rank.rank.trainer and found.flag in rank.rank.trainer.flags for rank in ranks)
    summary = (
        f"Only {named(ranks)} {verb(ranks, 'was', 'were')} told to {found.purpose}, by {flag} in {hook}()."
        if is_set
        else f"{sentence(name_ranks(ids))} left training early. {hook}() can set {flag} on one rank alone."
    )
    is_sure = found.is_seen and len(found.setters) == 1
    result = draft.new_finding(id, "high" if is_sure else "medium", summary, _WHY, case, ranks)
    deed, guard = setter.parted_at(case) or (setter, None)
    draft.point_at(
        result, case, deed.level.scope.location(guard.line if guard else deed.node.lineno), last_line(deed.node)
    )
    result.related_locations = [each.level.scope.location(each.node.lineno) for each in found.setters]
    if is_set:
        result.values = [DecidingValue(flag, [(draft.ids(ranks), "True"), (draft.ids(found.others), "False")])]
    if ranks:
        last = draft.at_their_activities(case, ranks)
    else:
        last = Link(name_ranks(ids), f"{verb(ids, 'has', 'have')} exited")
        result.explanation += " If its log ends in an error, or the system killed it, that is the cause instead."
    result.suspect_ids, result.chain = ids, [*chain_start(case, ids), last]
    if found.setters[1:]:
        result.explanation += f" {len(found.setters)} lines can set it, and nothing shows which did."
    result.fixes, result.tier = [_fix(case, found)], Tier.BRANCH if found.is_seen else None
    return result


def _fix(case: Case, found: Steering) -> Fix:
    title = f"Let the ranks agree: when one is to {found.purpose}, all do."
    cost = "One tiny collective each time that line runs."
    written = [_agreement(case, found, setter) for setter in found.setters]
    if all(written):
        written += [_agreement(case, found, setter) for setter in found.beside]
        unique = {(edit.file, edit.line, *edit.lines): edit for each in written for edit in each}
        return Fix(
            title, "Every rank must have this hook, and call it equally often.", cost, edits.merged([*unique.values()])
        )
    lines = [*filter(None, [found.hooks.needs]), _line(found, found.setters[0].target.value, found.flag)]
    return Fix(title, "Run the hook on every rank, and end it with:", cost, example=lines)


def _line(found: Steering, holder: ast.expr, name: str) -> str:
    flag = f"{ast.unparse(holder)}.{name}"
    return f"{flag} = {found.hooks.on_any_rank.format(holder=ast.unparse(holder), flag=flag)}"


def _agreement(case: Case, found: Steering, setter: Setter) -> list[Edit]:
    holder: ast.expr | None = setter.target.value
    for deed in setter.way[:-1]:
        holder = holder and deed.level.in_callers_terms(holder)
    level, node = setter.way[-1].level, setter.way[-1].node
    scope = level.scope
    on_every_rank = all(
        any(hook.file == scope.file and case.code.scope(hook.file, hook.line) is scope for hook in trainer.hooks)
        for rank in case.readable
        if (trainer := rank.rank.trainer)
    )
    if holder is None or not on_every_rank or first_rank_decorators(scope):
        return []
    lines, statement = (
        [_line(found, holder, setter.target.attr)],
        _reached_by_all(case, level, scope.statement_of(node)),
    )
    returns = [each for each in scope.parents if isinstance(each, ast.Return)]
    early = [each for each in returns if each.lineno <= last_line(statement) and not _is_for_all(case, level, each)]
    if not early:
        places = [edits.insert_after(case.code, scope, statement, lines)]
    else:  # then each way out has to ask, once
        last = scope.node.body[-1]
        ways_out = [each for each in returns if each.lineno >= min(first.lineno for first in early)]
        if not all((case.code.line(scope.file, each.lineno) or "")[: each.col_offset].isspace() for each in ways_out):
            return []
        places = [edits.insert_before(case.code, scope, each, lines) for each in ways_out]
        places += [] if last in returns else [edits.insert_after(case.code, scope, last, lines)]
    return [*(imported(case.code, scope, found.hooks.needs) if found.hooks.needs else ()), *places]


def _is_for_all(case: Case, level: Level, statement: ast.stmt) -> bool:
    plain = all(isinstance(each, ast.If | ast.With) for each in list(level.scope.above(statement))[:-1])
    return plain and all(is_fixed(case, guard.test, level) for guard in conditions(level.scope, statement))


def _reached_by_all(case: Case, level: Level, statement: ast.stmt) -> ast.stmt:
    """The innermost statement around it that all ranks get to, but for a `return`. Not an `elif`."""
    scope = level.scope
    for each in (statement, *scope.above(statement)):
        if isinstance(each, ast.stmt) and each is not scope.node:
            text = case.code.line(scope.file, each.lineno) or ""
            begins = text[: each.col_offset].isspace() and not text.lstrip().startswith("elif")
            repeats = any(isinstance(outer, Loop | ast.Try) for outer in scope.above(each))
            guards = (guard for guard in conditions(scope, each) if guard.kind == "branch")
            if begins and not repeats and all(is_fixed(case, guard.test, level) for guard in guards):
                return each
    return scope.node.body[-1]
