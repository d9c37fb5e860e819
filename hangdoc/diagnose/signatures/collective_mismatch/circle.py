"""The finding where the ranks wait for each other through several groups, so that no one group shows it."""

from __future__ import annotations

from hangdoc.diagnose.core.divergence import split
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, named, ranks_are, sentence
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.findings import chain, draft
from hangdoc.diagnose.findings.chain import chain_start
from hangdoc.diagnose.model.ops import Ids
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Finding, Fix
from hangdoc.evidence.ranges import name_ranks

_ONE_ORDER = (
    "Give every collective the group of just the ranks that call it, and use the groups in one order on all ranks."
)
_WHOLE_JOB = "A call without `group=` needs the whole job, all stages included."
_MAX_GROUPS = 4


def finding(id: str, case: Case) -> Finding:
    graph = wait_graph(case)
    ids = frozenset(id for knot in graph.knots for id in knot)
    ranks = [rank for rank in case.readable if rank.id in ids]
    found = draft.new_finding(
        id,
        "medium",
        f"{sentence(named(ranks))} wait for each other across groups: {activities(case, ranks)}.",
        "Each is in a call that needs a rank which is in another. Nothing shows which call is the wrong one.",
        case,
        ranks,
    )
    found.chain = chain_start(case, list(ids)) + chain.links(case, {id: graph.waits[id].on & ids for id in ids})
    known = [rank for rank in ranks if graph.waits[rank.id].among and not graph.waits[rank.id].op.is_transfer]
    for alike in split(known, lambda rank: _members(case, rank))[:_MAX_GROUPS]:
        found.evidence.append(f"{ranks_are(alike)} in a call of the group of {name_ranks(_members(case, alike[0]))}.")
    of_a_part = all(graph.waits[rank.id].among for rank in ranks) and all(
        _members(case, rank) != case.layout.everyone for rank in known
    )
    found.fixes = [Fix(_ONE_ORDER, "" if of_a_part else _WHOLE_JOB, "None.")]
    return found


def _members(case: Case, rank: RankState) -> Ids:
    among = wait_graph(case).waits[rank.id].among
    return among.in_sight if among else frozenset()
