"""The finding where the ranks wait for each other through several groups, so that no one group shows it."""

from __future__ import annotations

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, named, sentence
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.findings import chain, draft
from hangdoc.diagnose.findings.chain import chain_start
from hangdoc.diagnose.model.result import Finding, Fix

_ONE_ORDER = Fix(
    "Give every collective the group of just the ranks that call it, and use the groups in one order on all ranks.",
    "A call without `group=` needs the whole job, all stages included.",
    "None.",
)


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
    found.fixes = [_ONE_ORDER]
    return found
