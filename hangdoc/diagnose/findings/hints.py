"""Findings from logs and pastes, which have one sample, few variables and little source."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from hangdoc.diagnose.core.roots import At, Root
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, are, in_order, sentence, verb
from hangdoc.diagnose.facts.logged_waits import attendance
from hangdoc.diagnose.facts.parting import Parting
from hangdoc.diagnose.facts.roots import Held, absent, fetching_worker, held, just_stops, lasts, without_a_stack
from hangdoc.diagnose.facts.sides import told
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.chain import while_they_wait
from hangdoc.diagnose.frameworks import own_frame
from hangdoc.diagnose.model.ops import Op
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Finding, Fix, Hint, Support
from hangdoc.diagnose.model.traits import Tier
from hangdoc.evidence.durations import duration
from hangdoc.evidence.files import RUNS_ON_STEPS, Raised
from hangdoc.evidence.ranges import name_ranks

HOLDS_UP = "The other ranks wait for it in their next collective."
A_HELPERS_ERROR = "Python prints the error of a thread or a child, and lets whoever waits for its result wait on."
ONE_DUMP = "One dump cannot show for how long."


@dataclass(frozen=True)
class Hints:
    """Makes those of one signature."""

    id: str
    why: str
    fixes: list[Fix] | Callable[[Case], list[Fix]]

    def __call__(
        self,
        case: Case,
        support: Support,
        summary: str,
        suspects: Iterable[str] = (),
        *evidence: str,
        tier: Tier | None = None,
    ) -> Hint:
        ids = in_order(suspects)
        finding = Finding(self.id, "medium", summary, self.why, ids, evidence=list(filter(None, evidence)), tier=tier)
        draft.locate_at_rest(finding, case, (case.by_id[id] for id in ids if id in case.by_id))
        finding.fixes = self.fixes(case) if callable(self.fixes) else list(self.fixes)
        return Hint(finding, support)

    def of_a_wait(self, case: Case, root: Root, support: Support, why: str, suspects: list[str] | None = None) -> Hint:
        """It blames the absent ranks, unless told otherwise."""
        hint = self(case, support, the_wait(case, root), absent(root) if suspects is None else suspects, why)
        hint.in_short = why
        return hint

    def of_a_parting(self, case: Case, parting: Parting, support: Support, why: str, suspects: list[str]) -> Hint:
        support = min(support, Support.POSSIBLE) if parting.speaks_against(suspects) else support
        hint = self(case, support, parting.summary, suspects, why, *parting.evidence)
        at_their_calls = (rank for side in parting.sides for rank in side.ranks if rank.id in hint.finding.suspect_ids)
        draft.locate_at_rest(hint.finding, case, at_their_calls)
        hint.in_short = why
        return hint

    def of_ranks(self, case: Case, support: Support, ranks: list[RankState], does: str, doubt: str = ONE_DUMP) -> Hint:
        ids = draft.ids(ranks)
        hint = self(case, support, f"{are(ids)} {does}{while_they_wait(case, ids)}", ids, doubt * (not lasts(case)))
        return of_one_look(case, hint)

    def of_the_worker(self, case: Case, root: Root, support: Support, tier: Tier | None = None) -> Hint:
        frames = fetching_worker(case)
        summary = f"A DataLoader worker is in {frames[0].function}() while it fetches a sample."
        hint = self(case, support, summary, draft.ids(held(case, root, Held.LOADER)), tier=tier)
        draft.locate(hint.finding, case, [own_frame(frames)])
        return of_one_look(case, hint)

    def of_dead_helpers(self, case: Case, root: Root, kind: Literal["thread", "child"]) -> Iterator[Hint]:
        waiting = draft.ids([rank for by in (Held.THREAD, Held.CHILD, Held.ITERATOR) for rank in held(case, root, by)])
        for error in case.logs.raised_by(kind):
            own = [id for id in waiting if error.id in (id, None) or (not waiting[1:] and not id.isdecimal())]
            unseen = [id for id in absent(root) if error.id in (id, None)] if without_a_stack(case, root) else []
            # A queue may hold a few more batches, and each rank may log each step.
            later = case.logs.steps_since(error)
            is_recent = later <= RUNS_ON_STEPS * len(case.ranks) if without_a_stack(case, root) else not later
            is_awaited = without_a_stack(case, root) or (just_stops(case) and not case.logs.has_finished)
            if not (own or (unseen and error.id) or (is_recent and is_awaited)):
                continue
            suspects = own or list(filter(None, [error.id])) or unseen
            helper = f"{'A thread' if kind == 'thread' else 'A child process'} of {name_ranks(suspects) or 'a rank'}"
            summary = f"{helper} died of {raised(error)}, and the rank {'waits' if own else 'may wait'} for it."
            hint = self(case, Support.SHOWN if own else Support.HINTED, summary, suspects, tier=Tier.ERROR)
            hint.finding.explanation = A_HELPERS_ERROR
            hint.finding.fixes = MEND_THE_HELPER
            locate_error(hint.finding, case, error)
            yield hint
            return


MEND_THE_HELPER = [
    Fix("Fix that error. Its traceback is in the log.", "", "None."),
    Fix(
        "Wait with a timeout, and raise if the thread or child is no longer alive.",
        "The job then fails with a message, and does not hang.",
        "None.",
    ),
]


def of_a_check(finding: Finding | None, support: Support) -> list[Hint]:
    """Of a signature's check that can do with one sample."""
    return [Hint(finding, support)] if finding else []


def of_one_look(case: Case, hint: Hint) -> Hint:
    """It is `low` unless something shows that the wait lasts."""
    hint.finding.at_most("medium" if lasts(case) else "low")
    return hint


def raised(error: Raised) -> str:
    return error.type + f" ({error.what})" * bool(error.what)


def locate_error(finding: Finding, case: Case, error: Raised) -> None:
    draft.locate(finding, case, [own_frame(error.frames)])


def silence(case: Case) -> str:
    """A clause. Empty where the log's times do not show it."""
    timing = case.logs.timing
    return "" if timing.silence is None or timing.may_be_a_zone else f"logged no work for {duration(timing.silence)}"


def the_wait(case: Case, root: Root) -> str:
    """A sentence that says who waited in what, and who did not come."""
    logs, ids = case.logs, absent(root)
    if root.op and root.op.is_recorded:
        return _in_the_dumps(case, root, root.op)
    first = logs.timeout
    if root.op and root.op.queue and root.waiters:
        gave_up = in_order({each.id for each in logs.timeouts if each.id}.intersection(root.waiters))
        after = f" after {first.seconds:g} s" if first.seconds else ""
        is_bare = root.op.sequence is None and case.by_id[root.waiters[0]].readable
        op = Op(case.by_id[root.waiters[0]].operation) if is_bare else root.op
        who = sentence(name_ranks(gave_up or root.waiters))
        text = f"{who} {'gave up on' if gave_up else 'waited in'} {told(case, op, True)}{after}"
        if others := in_order({each.id for each in logs.timeouts if each.id}.difference(root.waiters, ids)):
            text += f", {name_ranks(others)} on {verb(others, 'another call', 'other calls')}"
    elif logs.timeouts:
        op = Op(first.operation, elements=first.elements, sequence=first.sequence)
        text = f"A rank gave up on {told(case, op, True)}" + f" after {first.seconds or 0:g} s" * bool(first.seconds)
    elif said := logs.says("gave-up", "engine-timeout"):
        text = sentence(said)
    elif case.waiting:
        text = f"{are(draft.ids(case.waiting))} {activities(case, case.waiting)}"
    elif attendance(case).rest_on_their_gpus:
        text = f"{are(draft.ids(case.readable))} on one line"
    elif logs.timed_out:
        text = "A collective timed out"
    else:
        return f"{sentence(_did_not_come(case, ids))}." if ids else "The log stops."
    return text + (f", and {_did_not_come(case, ids)}." if ids else ".")


def _did_not_come(case: Case, ids: list[str]) -> str:
    ranks, who = [case.by_id[id] for id in ids if id in case.by_id], name_ranks(ids)
    if any(rank.behind_its_device for rank in ranks):
        return f"the GPU of {who} never started it"
    if len(seen := [rank for rank in ranks if rank.readable]) == len(ids):
        return f"{who} {verb(ids, 'is', 'are')} {activities(case, seen)}"
    if attendance(case).mute.issuperset(ids):
        return f"{who} {verb(ids, 'does', 'do')} not answer NCCL's own health check"
    if attendance(case).stated.issuperset(ids):
        return f"{who} had not reached it"
    if lead := case.logs.leads.get(ids[0]):
        return f"{who} had fallen silent {duration(lead)} before the others"
    return f"{who} logged no timeout" if case.logs.timed_out else f"there is no stack of {who}"


def _in_the_dumps(case: Case, root: Root, op: Op) -> str:
    ids, graph = absent(root), wait_graph(case)
    axis = among.axis if (among := graph.waits[root.waiters[0]].among) else None
    call = f"{told(case, op, not op.is_transfer)}{f' in {axis}' * bool(axis)}"
    if root.at is At.BEHIND:
        has = verb(root.ids, "has", "have")
        calls = "calls that" if root.ids[1:] else f"{call}, which"
        return f"{sentence(name_ranks(root.ids))} {has} not finished {calls} the other members have completed."
    dumped = case.snapshot.outside.records if case.snapshot.outside else {}
    if not ids or dumped.keys().isdisjoint(ids):
        return f"{are(list(root.waiters))} in {call}" + f", and there is no dump of {name_ranks(ids)}" * bool(ids) + "."
    late = f"{sentence(name_ranks(ids))} {verb(ids, 'has', 'have')} not reached"
    if graph.waits[root.waiters[0]].on.issuperset(ids):
        return f"{late} {call}, which {name_ranks(root.waiters)} {verb(root.waiters, 'has', 'have')} called."
    return f"{late} calls that the other members of their groups have made."
