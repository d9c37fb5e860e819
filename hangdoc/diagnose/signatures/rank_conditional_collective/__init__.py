"""A collective sits under a condition on the rank."""

from __future__ import annotations

import ast

from hangdoc.diagnose.facts import alike, hooks
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, named, sentence, verb
from hangdoc.diagnose.facts.held_up import all_held
from hangdoc.diagnose.findings import draft, steering
from hangdoc.diagnose.findings.chain import chain_start
from hangdoc.diagnose.model.result import Confidence, Finding
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.diagnose.signatures.rank_conditional_collective import fixes, gates, own_group
from hangdoc.diagnose.signatures.rank_conditional_collective.gates import Gate
from hangdoc.diagnose.signatures.rank_conditional_collective.logged import ID, suggest
from hangdoc.diagnose.source.call_path import conditions
from hangdoc.diagnose.source.order import a_round_earlier, lead
from hangdoc.diagnose.source.syntax import last_line, names_in

__all__ = ["ID", "TRAITS", "check", "suggest"]

TRAITS = Traits(Tier.BRANCH, reads_calls=True, reads_histories=True)


def check(case: Case) -> Finding | None:
    if case.has_ended:
        return next((_finding(case, gate) for gate in gates.in_the_records(case)), None)
    if not all_held(case):
        return None
    gate = next(gates.on_the_stack(case), None) or gates.of_a_metric(case)
    if not gate and (steered := hooks.steering(case)):
        if steered.purpose != "stop" and steered.is_by_rank(case):
            return steering.finding(ID, case, steered)
        if steered.is_seen:
            return None
    gate = gate or next((gate for gate in gates.in_the_source(case) if _fits_the_stacks(case, gate)), None)
    return _finding(case, gate) if gate else None


def _fits_the_stacks(case: Case, gate: Gate) -> bool:
    """An extra call leaves those who made it behind. On a GPU all may come to rest at one line."""
    inside, outside = case.call_path(gate.inside[0]), case.call_path(gate.outside[0])
    if case.runs_ahead:
        return _was_taken(case, gate) is not False
    ids = set(draft.ids(gate.inside))
    together = any(set(group.ids) == ids for group in case.groups) and not lead(inside, outside).ahead
    return together or (len(case.groups) == 1 and lead(outside, inside).ahead)


def _was_taken(case: Case, gate: Gate) -> bool | None:
    """In the last round that went by it. A rank that waits for its GPU only now and then may be many rounds on."""
    rank, level, scope = gate.inside[0], gate.level, gate.level.scope
    resting = next((own for outer in level.outwards() if (own := case.call_path(rank).level_in(outer.scope))), None)
    is_before_it = resting is not None and resting.scope is scope and resting.line < gate.guard.line
    lookup = a_round_earlier(level) if is_before_it else level.lookup
    said = {
        (guard.runs_when, case.rank_tests.outcome(guard.test, level, rank, lookup))
        for guard in conditions(scope, gate.call)
    }
    if all(outcome == wanted for wanted, outcome in said):
        return True
    waits_in_each_round = resting is not None and not resting.guards and (resting.loops or resting.is_called_in_a_loop)
    return False if waits_in_each_round and any(outcome is (not wanted) for wanted, outcome in said) else None


def _confidence(case: Case, gate: Gate) -> Confidence:
    if not gate.passed:
        return "high" if gate.certain or case.all_at_their_ops else "medium"
    depends_on_the_round = any(
        gate.level.changes(name) for guard in conditions(gate.level.scope, gate.call) for name in names_in(guard.test)
    )
    return "low" if case.runs_ahead and depends_on_the_round and not _was_taken(case, gate) else "medium"


def _finding(case: Case, gate: Gate) -> Finding:
    guard, scope, inside = gate.guard, gate.level.scope, gate.inside
    callee = f"{ast.unparse(gate.call.func)}()"
    calls = "can have called" if gate.passed else verb(inside, "calls", "call")
    finding = draft.new_finding(
        ID,
        _confidence(case, gate),
        f"Only {named(inside)} {calls} {callee}, which needs {named(gate.outside)} too.",
        "The call is under a condition on the rank, and it is or contains a collective, which every rank must join.",
        case,
        inside,
    )
    draft.point_at(finding, case, scope.location(guard.line), last_line(gate.call))
    finding.related_locations = [scope.location(gate.call.lineno)]
    if not guard.is_decorator:
        finding.values = alike.deciding_values(case, guard, gate.level, inside, gate.outside)
    if case.has_ended:
        finding.explanation += " It was paired with the other ranks' next call, which is of another kind or size."
    else:
        waits = f"{verb(inside, 'waits', 'wait')} for them, {activities(case, inside)}"
        finding.chain = [*chain_start(case, draft.ids(inside)), draft.link(inside, waits)]
    if gate.passed:
        finding.explanation += (
            f" {sentence(named(inside))} {verb(inside, 'is', 'are')} past it by now, so only the source shows this."
            " If the job always stops just after that call, it is the cause."
        )
    finding.evidence = [f"The condition at line {guard.line} keeps {named(gate.outside)} from the call."]
    if among_themselves := own_group.fix(case, gate):
        finding.fixes = [among_themselves]
    else:
        finding.fixes = [*filter(None, [own_group.if_they_are_a_stage(case, gate)]), *fixes.for_gate(case, gate)]
    return finding
