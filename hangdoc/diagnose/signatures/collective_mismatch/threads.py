"""The finding where two threads make collective calls on one group, so that their order is left to chance."""

from __future__ import annotations

from collections.abc import Sequence

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import named, sentence, thread_name, verb
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Finding, Fix
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.model.traits import Tier
from hangdoc.diagnose.signatures.collective_mismatch.fixes import ID
from hangdoc.evidence.snapshot import Frame

_WHY = "A group pairs its calls by their order alone, and two threads need not take the same turns on every rank."
_OWN_GROUP = Fix(
    "Give that thread a process group of its own.",
    "Make it on every rank, in the main thread, and pass it to the thread's calls. Two of NCCL's can deadlock too.",
    "The thread's tensors go through host memory.",
    example=['side_group = torch.distributed.new_group(backend="gloo")'],
)
_ONE_THREAD = Fix("Make the thread's collective calls in the main thread.", "", "They no longer overlap with the step.")


def finding(case: Case) -> Finding | None:
    if not (found := _by_their_records(case) or _by_their_stacks(case)):
        return None
    ranks, frames = [rank for rank, _ in found], found[0][1]
    calls = f"{verb(ranks, 'makes', 'make')} collective calls"
    summary = f"{sentence(named(ranks))} {calls} from a second thread, {thread_name(frames)}."
    made = draft.new_finding(ID, "medium", summary, _WHY, case, ranks)
    draft.locate(made, case, [frameworks.own_frame(frames), ranks[0].own_frame])
    made.fixes, made.tier = [_OWN_GROUP, _ONE_THREAD], Tier.BRANCH
    return made


def _by_their_records(case: Case) -> list[tuple[RankState, Sequence[Frame]]]:
    made = [(rank, op) for rank in case.ranks for op in (*rank.record.ended, *rank.record.ops) if op.is_recorded]
    of_threads = [(rank, op) for rank, op in made if _is_a_threads_call(op.frames)]
    shared = {op.queue for _, op in made if not _is_a_threads_call(op.frames)}
    return list({rank.id: (rank, op.frames) for rank, op in of_threads if op.queue in shared}.values())


def _by_their_stacks(case: Case) -> list[tuple[RankState, Sequence[Frame]]]:
    """These do not show whether the thread has a group of its own. And a job may do all its work in a thread."""
    is_recorded = any(_is_a_threads_call(op.frames) for rank in case.ranks for op in rank.record.ops)
    if is_recorded or all(_is_a_threads_call(rank.frames) for rank in case.readable):
        return []
    stacks = ((rank, case.snapshot.stacks[each.stack]) for rank in case.readable for each in rank.threads)
    return list({rank.id: (rank, frames) for rank, frames in stacks if _is_a_threads_call(frames)}.values())


def _is_a_threads_call(frames: Sequence[Frame]) -> bool:
    """Not of autograd's own threads, which have no frame of `threading` beneath them."""
    if not frames or not frames[-1].file.endswith("threading.py"):
        return False
    return frameworks.resting_role(list(frames)) is Role.COLLECTIVE
