"""One rank at a chore that the others are not at. Scripts leave chores to rank 0."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoc.diagnose.core.roots import At, Root
from hangdoc.diagnose.facts import clues
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import are, in_order, verb
from hangdoc.diagnose.facts.logged_ops import is_named
from hangdoc.diagnose.facts.parting import Parting, parting_at
from hangdoc.diagnose.facts.roots import absent, just_stops, without_a_stack
from hangdoc.diagnose.facts.sides import Side, is_a_barrier, told
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.facts.workload import parallelism
from hangdoc.diagnose.findings.hints import Hints
from hangdoc.diagnose.model.ops import WORLD, Op
from hangdoc.diagnose.model.result import Fix, Hint, Support
from hangdoc.diagnose.model.traits import Tier
from hangdoc.evidence.ranges import name_ranks

ID = "rank-conditional-collective"
_OF_THE_CALLERS = Fix(
    "Make the group of just the ranks that call it.",
    "Every rank must still call new_group(), with the same list.",
    "None.",
    example=["group = torch.distributed.new_group(ranks=[...])"],
)
_hint = Hints(
    ID,
    "Saving, evaluating and logging often make collective calls, which never return if only one rank makes them.",
    [Fix("Make the call on every rank.", "Keep only the writing or printing under the test of the rank.", "None.")],
)


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    logs = case.logs
    yield from _in_a_groups_first_call(case, root)
    if parting := parting_at(case, root):
        for side in parting.sides[:2]:
            if len(side.ranks) == 1 and side.ranks[0].rank.rank in (0, None):
                yield from _alone(case, parting, side)
        why = f"The call of {name_ranks(parting.sides[0].ids)} may be under a test of the rank."
        if len(parting.sides[0].ids) == 1:
            hint = _hint.of_a_parting(case, parting, Support.POSSIBLE, why, parting.sides[0].ids)
            hint.finding.tier = None if parting.sides[0].ids == ["0"] else Tier.CALL
            yield hint
    elif without_a_stack(case, root):
        yield from _of_a_wait(case, root)
    elif just_stops(case) and logs.ends_in("saving", "finished", "evaluating", "exiting"):
        is_sharded = parallelism(case) in ("zero2", "zero3", "fsdp")
        if is_sharded and not logs.was_cut_off_at_work:
            yield _hint(case, Support.HINTED, "The log stops in a save, which here needs every rank.")


def _in_a_groups_first_call(case: Case, root: Root) -> Iterator[Hint]:
    """Long after the start, and while a member is elsewhere."""
    waits = wait_graph(case).waits
    first = next((wait for wait in waits.values() if wait.op.sequence == 1 and _is_of_a_part(wait.op)), None)
    counts = (count for rank in case.ranks for count in rank.record.counts.values())
    if not first or not (case.logs.events("step") or any(count.issued > 1 for count in counts)):
        return
    if root.at is At.TRANSPORT or (root.at is At.ABSENT and not without_a_stack(case, root)):
        return
    callers = [id for id, wait in waits.items() if wait.op == first.op]
    idle = in_order(first.on) if first.op.is_recorded else []
    none = f", and {name_ranks(idle)} {verb(idle, 'is a member that has', 'are members that have')} made none"
    summary = f"{are(callers)} in {told(case, first.op)}, the first call of a group{none * bool(idle)}."
    is_elsewhere = bool(idle) and all(id in waits for id in idle)
    hint = _hint(
        case, Support.SHOWN if is_elsewhere else Support.POSSIBLE if idle else Support.HINTED, summary, callers
    )
    hint.finding.explanation = "A group's call needs every member, also one that the code never meant to take part."
    hint.finding.fixes.insert(0, _OF_THE_CALLERS)
    hint.finding.at_most("low")  # the members may also be held up on their way to it
    yield hint


def _is_of_a_part(op: Op) -> bool:
    return not op.is_transfer and (op.is_recorded or (op.queue != WORLD and is_named(op.queue)))


def _alone(case: Case, parting: Parting, side: Side) -> Iterator[Hint]:
    others = [each for each in parting.sides if each is not side]
    chore, is_first, why = side.chore, side.ranks[0].rank.rank == 0, ""
    if chore and all(each.chore != chore for each in others):
        # Out of batches, a rank goes on to log or evaluate too. Only its number tells it from rank 0 at a chore.
        if is_first or chore == "saving" or not any(each.trains for each in others):
            why = f"Only {name_ranks(side.ids)} is {chore}."
    elif is_first and (case.logs.was_saving or case.logs.has_finished) and not side.ranks[0].readable:
        event = "a save" if case.logs.was_saving else "the end of training"
        why = f"The log shows {event} just before, and rank 0 is the odd one."
    elif is_first and _is_on_a_detour(case, parting, side, others):
        why = "Only rank 0 is in that call, and the others wait for it further down."
    if why:
        hint = _hint.of_a_parting(case, parting, Support.SHOWN, why, side.ids)
        hint.finding.at_most("medium" if chore else "low")  # another call may be of another group
        yield hint


def _is_on_a_detour(case: Case, parting: Parting, side: Side, others: list[Side]) -> bool:
    """In a step's own work, rank 0 may as well have one batch more than the others."""
    if side.operation == "barrier" or not side.ranks[0].waits:
        return False
    if not all(each.operation == "barrier" and clues.comes_before(side, each) for each in others):
        return False
    if not side.trains or (parting.clue and parting.odd == side.ids):
        return True
    return side.ranks[0].phase == "forward" and clues.in_one_round(case, parting.sides, others)


def _of_a_wait(case: Case, root: Root) -> Iterator[Hint]:
    logs = case.logs
    if root.waiters == ("0",):
        chore = Side([case.by_id["0"]], "").chore
        gathers = root.op is not None and root.op.operation == "all_gather"
        if chore == "saving" or (chore and root.at is At.ABSENT):
            yield _hint.of_a_wait(case, root, Support.HINTED, f"Rank 0 is {chore}, and may be alone in that.", ["0"])
        elif logs.has_finished and not is_a_barrier(root.op):
            why = "Training had ended, so the other ranks had no reason to make that call."
            yield _hint.of_a_wait(case, root, Support.SHOWN, why, ["0"])
        elif logs.was_saving and gathers and not logs.is_at_the_start:
            yield _hint.of_a_wait(case, root, Support.HINTED, "A save began just before, and gathers weights.", ["0"])
    elif "0" in root.waiters or absent(root) not in ([], ["0"]) or not logs.timed_out:
        return
    elif logs.was_saving and not logs.is_at_the_start and (root.at is At.ABSENT or logs.steps_since("saving") <= 2):
        went_on = " The others had gone on, and did not wait for it in a barrier." * (not is_a_barrier(root.op))
        yield _hint.of_a_wait(case, root, Support.SHOWN, f"A save began just before.{went_on}")
    elif logs.ends_in("evaluating") and root.at is At.ABSENT:
        yield _hint.of_a_wait(case, root, Support.HINTED, "An evaluation began just before.")
