"""Every rank is in a collective, but not in the same one."""

from __future__ import annotations

import ast
from dataclasses import replace
from functools import partial

from hangdoc.diagnose.core import match
from hangdoc.diagnose.core.divergence import outvoted, sides_of
from hangdoc.diagnose.facts import alike, hooks
from hangdoc.diagnose.facts.calls import in_a_transfer, op_of
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import doing, named, resting_place, sentence, verb
from hangdoc.diagnose.facts.held_up import all_held
from hangdoc.diagnose.facts.history.calls import first_mismatch
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.findings import draft, steering
from hangdoc.diagnose.findings.chain import chain_start
from hangdoc.diagnose.frameworks import runs_a_trainer
from hangdoc.diagnose.model.ops import WORLD, Op
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Confidence, Finding, Fix, Link
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.diagnose.signatures.collective_mismatch import (
    circle,
    conditions,
    groups,
    metrics,
    own_data,
    recorded,
    threads,
)
from hangdoc.diagnose.signatures.collective_mismatch.conditions import Branching
from hangdoc.diagnose.signatures.collective_mismatch.fixes import ID, SAME_CALLS, SAME_SIZES, WHY
from hangdoc.diagnose.signatures.collective_mismatch.logged import suggest
from hangdoc.diagnose.source.syntax import last_line
from hangdoc.evidence.ranges import name_ranks

__all__ = ["ID", "TRAITS", "check", "suggest"]

TRAITS = Traits(Tier.CALL, is_default=True, reads_calls=True, reads_histories=True)
# On the CPU, torch 2.13 can crash under this setting.
TO_COMPARE = "To have PyTorch name the first collective that differs, restart with: TORCH_DISTRIBUTED_DEBUG=DETAIL"
_MAX_SITES = 4
_EMPTY_HANDED = Fix(
    "Make the all_to_all on every rank of its group, also on one that has nothing to send.",
    "Pass empty tensors, with split sizes of 0. The others may still have something for it.",
    "None: the other ranks were only waiting.",
)

Side = tuple[Op, list[RankState]]
_differences = partial(match.differences, by_name=True)


def check(case: Case) -> Finding | None:
    at_rest = all_held(case)
    if at_rest and (steered := hooks.steering(case)) and steered.purpose != "stop" and not steered.is_by_rank(case):
        return steering.finding(ID, case, steered)
    if at_rest and (metric := hooks.lone_metric(case)):
        return metrics.finding(case, metric)
    by_the_graph = case.layout.is_divided and (not case.runs_ahead or any(rank.ran_on_to for rank in case.ranks))
    finding = (_across_groups if by_the_graph else _at_rest)(case) if at_rest else None
    mismatch = first_mismatch(case) if at_rest or case.snapshot.exit_status else None
    if at_rest and not (finding or mismatch) and (graph := wait_graph(case)).deadlocks:
        # The groups' status shows it, without the calls' lines.
        mismatch = next(iter(graph.mismatches.values()), None)
        finding = None if mismatch else circle.finding(ID, case)
    if mismatch and finding:
        finding.first_divergence = [recorded.told(case, mismatch)]
    elif mismatch:
        # The recorders do not see what C++ issues, and a rank that failed for another reason may call one more.
        finding = Finding(ID, "medium", "", WHY, step=case.step)
        recorded.fill(finding, case, mismatch)
        finding.fixes = [SAME_SIZES if recorded.differs_in_size_alone(case, mismatch) else SAME_CALLS]
        if case.has_ended and (branch := next(conditions.in_the_records(case, mismatch), None)):
            if len(finding.suspect_ids) in (0, len(case.ranks)) and not branch.guard.other_arm:
                finding.suspect_ids = draft.ids(branch.through)
            draft.point_at(finding, case, branch.level.scope.location(branch.call.lineno))
            _add_branch(finding, case, branch)
    if finding and (of_threads := threads.finding(case)):
        of_threads.suspect_ids = finding.suspect_ids
        return of_threads
    return finding or (groups.unmade(case) if at_rest else None)


def _across_groups(case: Case) -> Finding | None:
    """Calls on different groups may differ. Only ranks that wait for each other are compared."""
    if not wait_graph(case).knots:
        return None
    knot = wait_graph(case).knots[0]
    blocked = [rank for rank in case.readable if rank.state == "collective" and not in_a_transfer(rank)]
    sides = _sides(_smallest_group_at_odds(blocked, {id for each in wait_graph(case).knots for id in each}))
    involved = [rank for _, ranks in sides for rank in ranks]
    tells_it_all = len({call.members for call, _ in sides}) == 1 or {*knot} <= {*draft.ids(involved)}
    if not sides[1:] or not tells_it_all:
        return circle.finding(ID, case)
    branch = next(conditions.on_the_stack(case, involved), None)
    explained = branch is not None or not any(rank.phase for rank in involved)
    finding = _finding(case, "high" if explained and case.all_at_their_ops else "medium", sides, branch)
    finding.chain[:0] = chain_start(case, draft.ids(involved))
    return finding


def _at_rest(case: Case) -> Finding | None:
    if any(wait.op.is_transfer and wait.may_end for wait in wait_graph(case).waits.values()) and not case.runs_ahead:
        return None  # a send and its receive are both there
    blocked = [rank for rank in case.readable if rank.state == "collective"]
    sides = _sides(_smallest_group_at_odds(blocked))
    differ = any(_differences(sides[0][0], call) for call, _ in sides[1:])
    involved = [rank for _, ranks in sides for rank in ranks]
    branch = next(conditions.on_the_stack(case, involved), None) if sides[1:] else None
    if case.layout.is_divided and len({call.members for call, _ in sides}) != 1:
        # On GPUs, where a rank may have queued one group's call and rest in another's.
        differ = False
    if case.runs_ahead and not (branch and differ):
        # Ranks can stop in different places behind one collective, so the places alone say nothing.
        branch = next(conditions.in_the_source(case), None) or next(
            conditions.on_the_stack(case, case.readable, True), None
        )
        return _finding(case, "medium", _sides(case.readable), branch) if branch else None
    if not differ or len(blocked) < len(case.readable):
        return None
    # A framework's calls differ from the user's after many a fault whose own evidence could not be read.
    explained = branch is not None or not any(rank.phase for rank in involved)
    proven = explained and (case.all_at_their_ops or case.runs_ahead)
    return _finding(case, "high" if proven else "medium", sides, branch)


def _smallest_group_at_odds(ranks: list[RankState], within: set[str] | None = None) -> list[RankState]:
    """Ranks that wait for its members in a larger group have done nothing wrong."""
    calls = {rank.id: op_of(rank) for rank in ranks}
    compared = [rank for rank in ranks if within is None or rank.id in within]
    for call in sorted(
        {calls[rank.id] for rank in compared},
        key=lambda call: (call.members is None, len(call.members or ()), str(call)),
    ):
        members = [rank for rank in compared if call.includes(rank.rank.rank)]
        if any(_differences(call, calls[rank.id]) for rank in members):
            # On that very line, the ranks outside the group show which arguments are the usual ones.
            places = set(map(resting_place, members))
            # But they may be past a call of a group of their own, and then show nothing of the order.
            is_one_call = len(places) == 1 and len({calls[rank.id].members for rank in members}) == 1
            usual = {calls[rank.id] for rank in members} if is_one_call else set()
            beside = (rank for rank in ranks if calls[rank.id] in usual and resting_place(rank) in places)
            return members + [rank for rank in beside if not call.includes(rank.rank.rank)]
    return []


def _sides(ranks: list[RankState]) -> list[Side]:
    """Largest first."""
    sides = sides_of(ranks, lambda rank: (replace(op_of(rank), peer=None), resting_place(rank)))
    return [(op_of(side[0]), side) for side in sides]


def _odd_ones(case: Case, sides: list[Side], branch: Branching | None) -> tuple[list[RankState], bool]:
    """And whether the evidence chose them."""
    if branch:
        if changed := conditions.newcomers(case, branch):
            return changed, True
        if len(branch.through) != len(branch.others):
            return min(branch.through, branch.others, key=len), True
    if odd := _unlike_other_groups(case, sides):
        return odd, True
    if branch and not branch.guard.other_arm:
        return branch.through, False
    fewer = outvoted(sides, lambda side: side[1]) or sides
    return [rank for _, ranks in fewer for rank in ranks], len(fewer) < len(sides)


def _unlike_other_groups(case: Case, sides: list[Side]) -> list[RankState]:
    """Along one axis every group makes the same calls, so the others' record of this one shows the usual."""
    op, ranks = sides[0]
    if op.queue is None or len(sides[0][1]) != len(sides[-1][1]) or not (axis := _axis_of(case, ranks[0], op)):
        return []
    made = ((rank, each) for rank in case.ranks for each in (*rank.record.ended, *rank.record.ops))
    alike = (pair for pair in made if pair[1].queue != op.queue and pair[1].key[1:] == op.key[1:])
    usual = {each.operation for rank, each in alike if _axis_of(case, rank, each) == axis}
    odd = [side for side in sides if side[0].operation not in usual]
    return [rank for _, ranks in odd for rank in ranks] if len(usual) == 1 and len(odd) < len(sides) else []


def _axis_of(case: Case, rank: RankState, op: Op) -> str | None:
    return case.layout.axis_through(rank, case.layout.members(case.layout.teams_by_queue[op.queue or ""]))


def _finding(case: Case, confidence: Confidence, sides: list[Side], branch: Branching | None) -> Finding:
    odd, chosen = _odd_ones(case, sides, branch)
    odd = [rank for rank in case.readable if rank in odd]
    shown = {name for call, _ in sides for other, _ in sides for name in _differences(call, other)}
    sides = sorted(sides, key=lambda side: side[1][0] not in odd)
    if shown:
        other = next((side for side in sides[1:] if _differences(sides[0][0], side[0])), sides[-1])
        told = [
            f"{named(ranks)} {verb(ranks, 'is', 'are')} {_told(case, call, ranks, shown)}"
            for call, ranks in (sides[0], other)
        ]
        summary = f"{sentence(told[0])}, and {told[1]}."
    else:
        assert branch
        callee = ast.unparse(branch.call.func)
        summary = (
            f"{sentence(named(branch.through))} took a branch with {callee}(), and {named(branch.others)} did not."
        )
    finding = draft.new_finding(ID, confidence if chosen else "medium", summary, WHY, case, odd)
    with_code = (ranks[0] for _, ranks in sides if ranks[0].user_frames)
    places = [rank.user_frames[0][0] for rank in sorted(with_code, key=_only_starts_a_trainer)]
    draft.locate(finding, case, places)
    finding.chain = [_link(case, side, shown) for side in reversed(sides[:_MAX_SITES])]
    if not chosen:
        finding.explanation += " Nothing shows which side is right."
    is_one_call = len(set(places)) == 1 and len({tuple(ranks[0].frames) for _, ranks in sides}) == 1
    finding.fixes = [SAME_SIZES] if shown and shown <= {"elements", "dtype"} and is_one_call else [SAME_CALLS]
    if branch:
        _add_branch(finding, case, branch)
    elif "group" in shown:
        groups.add_cause(finding, [call for call, _ in sides], len(set(places)) == 1)
    return finding


def _only_starts_a_trainer(rank: RankState) -> bool:
    return any(map(runs_a_trainer, rank.frames[: rank.frames.index(rank.user_frames[0][0])]))


def _told(case: Case, call: Op, ranks: list[RankState], shown: set[str]) -> str:
    text = doing(case.snapshot, ranks[0], names_the_peer=len({op_of(rank).peer for rank in ranks}) == 1)
    if "operation" in shown:
        return text
    if not text.startswith("in ") and call.operation:  # a framework's, whose size would read as that of its work
        text += f", in {call.operation}"
    if shown & {"elements", "dtype"} and call.elements is not None:
        text += f" of {call.elements:,} {call.dtype or 'element'}{'s' * (call.elements != 1)}"
    if "root" in shown and call.root is not None:
        text += f" with root {call.root}"
    if "group" in shown and call.group:
        text += (
            " on the world" if call.group == WORLD else f" on group {call.group[:8]} ({name_ranks(call.members or ())})"
        )
    return text


def _link(case: Case, side: Side, shown: set[str]) -> Link:
    call, ranks = side
    return draft.link(ranks, f"{verb(ranks, 'is', 'are')} {_told(case, call, ranks, shown)}")


def _add_branch(finding: Finding, case: Case, branch: Branching) -> None:
    guard, scope = branch.guard, branch.level.scope
    where = f"The ranks took different paths at {ast.unparse(guard.test)}, in line {guard.line}."
    finding.evidence.append(where)
    finding.related_locations.append(scope.location(guard.line))
    if finding.location is None or case.runs_ahead:
        draft.point_at(finding, case, scope.location(branch.call.lineno))
    place = finding.location
    if place and place.file == scope.file and 0 < place.line - guard.line < _MAX_SITES:
        finding.excerpt = case.code.excerpt(scope.file, guard.line, max(place.line, last_line(guard.test)))
    finding.values = alike.deciding_values(case, guard, branch.level, branch.through, branch.others)
    if "all_to_all" in (rank.operation for rank in branch.through) and not case.syncs.of(guard.other_arm, branch.level):
        draft.point_at(finding, case, scope.location(guard.line))
        finding.fixes.insert(0, _EMPTY_HANDED)
    else:
        finding.fixes[:0] = own_data.fixes(case, branch)
