"""The job hangs or waits, and no signature says why."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.core.divergence import outvoted
from hangdoc.diagnose.core.roots import At, Root
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, are, doing, named, ranks_are, verb
from hangdoc.diagnose.facts.layout import UNKNOWN, takes_its_turn
from hangdoc.diagnose.facts.logged_waits import attendance
from hangdoc.diagnose.facts.other_callers import with_outsiders
from hangdoc.diagnose.facts.parting import parting_at
from hangdoc.diagnose.facts.roots import has_crashed, has_stalled, was_at_work, without_a_stack
from hangdoc.diagnose.facts.sides import place
from hangdoc.diagnose.facts.workload import NAMES, parallelism
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.hints import Hints, of_a_check, the_wait
from hangdoc.diagnose.findings.stackless import launches
from hangdoc.diagnose.frameworks import pasted
from hangdoc.diagnose.model.ops import Basis
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Finding, Hint, Support, Verdict
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.evidence.outside import Outside

ID = "unknown"
TRAITS = Traits(Tier.TRANSPORT, is_default=True)


def explain(case: Case, verdict: Verdict) -> Finding | None:
    if verdict != "hung" and takes_its_turn([rank for rank in case.awaited if rank.state == "running"], case.ranks):
        return None
    finding = _explain(case, verdict)
    if finding and case.layout.is_unknown and not with_outsiders(case):
        finding.explanation = f"{finding.explanation} {UNKNOWN}".strip()
    return finding


def _explain(case: Case, verdict: Verdict) -> Finding | None:
    waiting = case.waiting
    if verdict != "hung" and (not waiting or len(case.ranks) + len(case.dead) < 2):
        return None
    odd = [rank for rank in case.ranks if not rank.waits and rank.state != "unknown"]
    finding = Finding(ID, "low", "", step=case.step)
    if outside := with_outsiders(case):
        finding.summary = f"{ranks_are(outside)} {activities(case, outside)}, in a process group made by hand."
        finding.explanation = "Its other members need not be ranks of this job. Look at them: they have not come yet."
        draft.locate_at_rest(finding, case, outside)
        return finding
    if waiting and odd:
        others = f"{named(waiting)} {verb(waiting, 'waits', 'wait')}"
        finding.summary = f"{ranks_are(odd)} {activities(case, odd)}, while {others}."
    elif case.dead:
        finding.suspect_ids = [str(rank) for rank in case.dead]
        finding.summary = f"{are(finding.suspect_ids)} not running, while the others wait."
        return finding
    elif not case.groups:
        finding.summary = "No rank shows a sign of life, and their stacks could not be read."
        return finding
    elif len(case.groups) == 1:
        finding.summary = f"{are(draft.ids(case.readable))} on the same line, {doing(case.snapshot, case.readable[0])}."
        finding.explanation = "No rank in sight stands out."
        draft.locate_at_rest(finding, case, case.readable)
        return finding
    elif all(rank.record.on_device for rank in case.ranks):
        finding.summary = "Every rank waits for its GPU, which has collectives or transfers open."
        finding.explanation = "The ranks have stopped in different places, as healthy GPU ranks do."
        return finding
    else:
        odd = [rank for stage in case.stages for rank in _outside_the_largest_group(stage)]
        if not odd:
            finding.summary = "The stages have stopped in different places, as they do in a healthy pipeline."
            finding.explanation = "No rank differs from the others of its stage."
            return finding
        usual = "the others of that stage" if case.stages[1:] else "the others"
        everyone = len(odd) == len(case.readable)
        finding.summary = (
            "The ranks have stopped in different places." if everyone else f"{ranks_are(odd)} not where {usual} are."
        )
        finding.explanation = "No known cause fits. The ranks that differ need not be the ones at fault."
    finding.suspect_ids = draft.ids(odd)
    draft.locate_at_rest(finding, case, odd)
    return finding


def _outside_the_largest_group(case: Case) -> list[RankState]:
    odd = {id for group in outvoted(case.groups, lambda group: group.ids) for id in group.ids}
    return [rank for rank in case.readable if rank.id in odd]


_hint = Hints(ID, "", [])
_WAITED = "A rank that times out was waiting. The cause is more likely a rank that did not, and none is known."
_HOLDS_A_RANK = (
    "A rank that does not come may be slow, dead, stopped or out of batches, or be held by a DataLoader, a lock, "
    "a compiler, a prompt, I/O or a kernel. Its stack would say which."
)
_ON_THEIR_GPUS = "On a GPU, a collective returns at once, and the rank waits at the next line that needs a result."


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    """Where the waits end, as far as the files show it."""
    logs, outside = case.logs, case.snapshot.outside or Outside()
    if account := launches.difference(Outside(ras=outside.ras if outside.ras[1:] else outside.ras * 2)):
        yield from of_a_check(_of_launches(account.finding, outside), Support.HINTED)
    if parting := parting_at(case, root):
        yield _hint.of_a_parting(
            case, parting, Support.DEFAULT, "The ranks that differ need not be the ones at fault.", parting.odd
        )
    elif logs.timed_out or (root.op and root.op.queue) or (root.ids and without_a_stack(case, root)):
        yield _of_a_wait(case, root)
    elif logs.events("heartbeat"):
        yield _said(
            case,
            "NCCL's watchdog was itself stuck, and its monitor ended the job.",
            "A CUDA call that never returned does that, or a thread that kept the GIL.",
        )
    elif logs.events("store-timeout", "clients-missing"):
        yield _said(case, "A rank gave up waiting for another at the store.")
    elif has_crashed(case) or was_at_work(case):
        return
    elif case.readable:
        yield Hint(explain(case, "inconclusive") or _of_one_stack(case), Support.DEFAULT)
    elif native := [rank for rank in case.ranks if rank.native]:
        telling = [*filter(pasted.NATIVE_DEVICE.match, native[0].native), *native[0].native]
        name = next((each for each in telling if each != "??"), "code without symbols")
        yield _said(case, f"There are only native frames. {are([native[0].id])} in {name}.")
    elif logs.read.profile:
        yield _said(
            case,
            _of_a_profile(case),
            "It adds up all threads and processes, so it cannot show which rank waits for which.",
        )
    elif has_stalled(case):
        doubt = "Output that was buffered, and lost at the end, would look the same."
        yield _said(case, "The job stood still, and no rank logged an error or a timeout.", doubt)


def _said(case: Case, summary: str, explanation: str = "") -> Hint:
    hint = _hint(case, Support.DEFAULT, summary)
    hint.finding.explanation = explanation
    return hint


def _of_a_wait(case: Case, root: Root) -> Hint:
    hint = _hint(case, Support.DEFAULT, the_wait(case, root), root.ids if root.at in (At.ABSENT, At.BEHIND) else ())
    if root.at is At.ABSENT and without_a_stack(case, root):
        is_a_guess = root.basis is Basis.GUESSED and not case.logs.leads
        hint.finding.explanation = _HOLDS_A_RANK + " Or the files are merely not complete." * is_a_guess
        if root.op and root.op.is_recorded and root.op.sequence == 1:
            hint.finding.evidence.append("That is the group's first call. See that it has only members that take part.")
    elif root.at is At.UNSEEN and case.logs.timed_out:
        hint.finding.explanation = _WAITED
    return hint


def _of_launches(finding: Finding | None, outside: Outside) -> Finding | None:
    """A single query is compared with itself. In a healthy job the counts differ too."""
    if finding and not outside.ras[1:]:
        finding.evidence.append("That is one query. Only a second would show whether it lasts.")
    return finding


def _of_one_stack(case: Case) -> Finding:
    ids = case.groups[0].ids
    finding = _hint(case, Support.DEFAULT, f"{are(ids)} {place(case, case.by_id[ids[0]])}.", ids).finding
    finding.explanation = "That alone does not decide. The cause may be on a rank whose stack is not here."
    if attendance(case).rest_on_their_gpus:
        finding.summary, finding.explanation = f"{are(ids)} on one line.", _ON_THEIR_GPUS
    finding.suspect_ids = []
    return finding


def _of_a_profile(case: Case) -> str:
    own = list(filter(frameworks.is_user_code, case.logs.read.profile))
    where = f" Of your code, {own[0].function}() in {own[0].file.rpartition('/')[2]} leads it." if own else ""
    job = f" of a {NAMES[kind]} job" if (kind := parallelism(case)) else ""
    return f"This is a `py-spy top` table{job}.{where}"
