"""What /proc says of each rank, which anyone may read."""

from __future__ import annotations

from hangdoc.diagnose.core.divergence import by_key
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import sentence, verb
from hangdoc.diagnose.facts.work import Interval
from hangdoc.diagnose.model.rank import RankState
from hangdoc.evidence.ranges import name_ranks

ASLEEP = "asleep"


def condition(case: Case, rank: RankState) -> str:
    samples = rank.rank.samples
    if rank.state == "stopped":
        return "stopped"
    if len(samples) < 2 or not samples[-1].state:
        return "not readable"
    if Interval(case.snapshot, samples[0], samples[-1]).computes:
        return "spinning or computing"
    if rank.busy:
        return "mostly asleep, but waking"
    return "in disk wait" if all(sample.state == "D" for sample in samples) else ASLEEP


def seen(case: Case) -> str:
    groups = by_key((condition(case, rank), rank.id) for rank in case.ranks)
    if case.dead:
        groups["gone"] = [str(rank) for rank in case.dead]
    told = [f"{name_ranks(ids)} {verb(ids, 'is', 'are')} {what}" for what, ids in groups.items()]
    return f"{sentence('; '.join(told))}." if told else ""
