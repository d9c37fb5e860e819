"""The job hangs or waits, and no signature says why."""

from __future__ import annotations

from hangdoc.diagnose.core.divergence import outvoted
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, are, conjugate, doing, named, ranks_are
from hangdoc.diagnose.facts.layout import UNKNOWN, takes_its_turn
from hangdoc.diagnose.facts.other_callers import with_outsiders
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Finding, Verdict

ID = "unknown"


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
        others = f"{named(waiting)} {conjugate(draft.ids(waiting), 'waits', 'wait')}"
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
        finding.explanation = "The ranks rest in different places, as healthy GPU ranks do."
        return finding
    else:
        odd = [rank for stage in case.stages for rank in _outside_the_largest_group(stage)]
        if not odd:
            finding.summary = "The stages rest in different places, as they do in a healthy pipeline."
            finding.explanation = "No rank differs from the others of its stage."
            return finding
        usual = "the others of that stage" if case.stages[1:] else "the others"
        everyone = len(odd) == len(case.readable)
        finding.summary = (
            "The ranks rest in different places." if everyone else f"{ranks_are(odd)} not where {usual} are."
        )
        finding.explanation = "No signature fits. The ranks that differ need not be the ones at fault."
    finding.suspect_ids = draft.ids(odd)
    draft.locate_at_rest(finding, case, odd)
    return finding


def _outside_the_largest_group(case: Case) -> list[RankState]:
    odd = {id for group in outvoted(case.groups, lambda group: group.ids) for id in group.ids}
    return [rank for rank in case.readable if rank.id in odd]
