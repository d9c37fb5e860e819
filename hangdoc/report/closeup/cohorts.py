"""Sorts all ranks into the few kinds that a map can tell apart."""

from __future__ import annotations

from string import ascii_uppercase

from hangdoc.diagnose.core.divergence import split
from hangdoc.diagnose.facts.describe import listed
from hangdoc.diagnose.model.result import Diagnosis, RankSummary
from hangdoc.evidence.mesh import with_place
from hangdoc.evidence.ranges import name_ranks
from hangdoc.report.closeup.views import OTHERS, Cohort

_LABELS = [*ascii_uppercase, *(f"A{letter}" for letter in ascii_uppercase)]
# In a ring of receives, each rank does something else with one stack.
_MOST_DOINGS = 8


def of(diagnosis: Diagnosis, suspects: set[str]) -> list[Cohort]:
    """Largest first. If there are too many, those of the suspects are among the ones that are kept."""
    group_of = {id: index for index, group in enumerate(diagnosis.groups) for id in group.ids}
    kinds: list[tuple[int | None, list[RankSummary]]] = []
    for members in split(diagnosis.ranks, lambda summary: group_of.get(summary.rank.id)):
        parts = split(members, lambda summary: summary.doing)
        if len(parts) > _MOST_DOINGS:
            parts = [[summary for part in parts for summary in part]]
        kinds += [(group_of.get(members[0].rank.id), part) for part in parts]
    kinds.sort(key=lambda kind: -len(kind[1]))
    kinds[1:] = sorted(kinds[1:], key=lambda kind: suspects.isdisjoint(summary.rank.id for summary in kind[1]))
    kept = sorted(kinds[: len(_LABELS)], key=lambda kind: -len(kind[1]))
    found = [_cohort(diagnosis, label, *kind) for label, kind in zip(_LABELS, kept, strict=False)]
    if rest := kinds[len(_LABELS) :]:
        ids = [str(summary.rank.id) for _, members in rest for summary in members]
        found.append(Cohort(OTHERS, ids, name_ranks(ids), f"elsewhere, in {len(rest):,} more groups"))
    return found


def _cohort(diagnosis: Diagnosis, label: str, group: int | None, members: list[RankSummary]) -> Cohort:
    ids = [str(summary.rank.id) for summary in members]
    names = with_place(name_ranks(ids), (summary.rank.mesh for summary in members))
    doing = listed(list(dict.fromkeys(summary.doing for summary in members)), 2)
    frames = [] if group is None else diagnosis.groups[group].frames
    rests_at = next((shown for shown in frames if shown.origin == "user"), next(iter(frames), None))
    return Cohort(label, ids, names, doing, group, rests_at)
