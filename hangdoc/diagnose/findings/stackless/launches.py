"""NCCL's counts of launched collectives. In a healthy job they differ too, but they do not stay as they are."""

from __future__ import annotations

from hangdoc.diagnose.core.divergence import by_key, outvoted, split
from hangdoc.diagnose.core.verdict import Claim, Ground
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import in_order, sentence, verb
from hangdoc.diagnose.facts.dumps import graph_of_launches, most_launches
from hangdoc.diagnose.findings.stackless.account import MISMATCH, SAME_ORDER, UNKNOWN, Account, lagging
from hangdoc.diagnose.model.result import Finding
from hangdoc.evidence.outside import Communicator, Outside, RasGap
from hangdoc.evidence.ranges import name_ranks

_GAPS: dict[RasGap, str] = {
    "hidden": "NCCL RAS was not asked: the ranks' sockets may not be listed.",
    "absent": "NCCL RAS was not asked: no rank listens on its port.",
    "shared": "NCCL RAS was not asked: processes beyond these ranks share its port.",
    "elsewhere": "NCCL RAS was not asked: run hangdoc inside the job's container for that.",
    "old": "NCCL RAS is older than 2.28.7, and gives no JSON. `ncclras -v` prints its counts.",
    "silent": "NCCL RAS did not answer in time.",
    "garbled": "NCCL RAS gave an answer that is not about this job, or not in a known format.",
}


def seen(outside: Outside) -> str:
    if outside.ras_gap:
        return _GAPS[outside.ras_gap]
    if not _pairs(outside):
        return "NCCL RAS names no communicator in both of its answers." if outside.ras else ""
    if moved := _moved(outside):
        return f"NCCL RAS: {name_ranks(in_order(moved))} launched collectives while hangdoc looked."
    if uneven := [told for each in _steady(outside) for told in _differences(each)]:
        return f"NCCL RAS, the same in two queries: {'; '.join(uneven[:2])}."
    return "NCCL RAS: no rank launched a collective while hangdoc looked, and their counts are equal."


def progress(case: Case, outside: Outside) -> Account | None:
    everyone = {id for _, now in _pairs(outside) for id in (*now.launches, *now.unresponsive)}
    if not everyone or _moved(outside) != everyone or case.dead or any(rank.state == "stopped" for rank in case.ranks):
        return None
    return Account(Claim(Ground.COUNTS_GROW, "Every rank launched collectives while hangdoc looked."))


def unresponsive(outside: Outside) -> Account | None:
    ids = in_order(id for then, now in _pairs(outside) for id in now.unresponsive if id in then.unresponsive)
    if not ids:
        return None
    summary = f"{sentence(name_ranks(ids))} {verb(ids, 'does', 'do')} not answer NCCL's own health check."
    explanation = "A rank that does not answer has died, is stopped, or is cut off. Look at it on its own host."
    finding = Finding(UNKNOWN, "medium", summary, explanation, ids, evidence=["So NCCL RAS said in two queries."])
    return Account(Claim(Ground.UNCLEAR_WAIT, "Nothing shows whether the silent ranks will come back."), finding)


def difference(outside: Outside) -> Account | None:
    uneven = {each.key: each for each in _steady(outside) if _differences(each)}
    moved = _moved(outside)  # one that gets on in another communicator is on its way

    def evidence(key: str | None) -> str:
        return f"NCCL RAS: {'; '.join(_differences(uneven[key or '']))}."

    for key, each in uneven.items():
        if most_launches(each) not in each.launches.values() and each.launches.keys() - moved:
            return _mismatch(each, evidence(key))
    graph = graph_of_launches(uneven.values(), moved)
    return lagging(graph, lambda op: f"{op.operation} number {op.sequence}", lambda _, op: evidence(op.group))


def _mismatch(communicator: Communicator, evidence: str) -> Account:
    """No rank has launched all that the others have, so none is merely late."""
    sides = split(communicator.launches, lambda id: frozenset(communicator.launches[id].items()))
    odd = in_order(id for side in outvoted(sides, list) for id in side)
    others = "different collectives" if len(odd) == len(communicator.launches) else "other collectives than the rest"
    summary = f"{sentence(name_ranks(odd))} launched {others}."
    finding = Finding(MISMATCH, "medium", summary, SAME_ORDER, odd, evidence=[evidence])
    return Account(
        Claim(Ground.UNCLEAR_WAIT, "The ranks' calls differ, but counts do not show that any is blocked."), finding
    )


def _pairs(outside: Outside) -> list[tuple[Communicator, Communicator]]:
    if len(outside.ras) < 2:
        return []
    earlier = {each.key: each for each in outside.ras[0]}
    return [(earlier[each.key], each) for each in outside.ras[-1] if each.key in earlier]


def _moved(outside: Outside) -> set[str]:
    pairs = _pairs(outside)
    return {id for then, now in pairs for id, counts in now.launches.items() if then.launches.get(id, counts) != counts}


def _steady(outside: Outside) -> list[Communicator]:
    return [now for then, now in _pairs(outside) if then.launches == now.launches]


def _differences(communicator: Communicator) -> list[str]:
    told = []
    for name in most_launches(communicator):
        by_count = by_key((counts.get(name, 0), id) for id, counts in communicator.launches.items())
        if len(by_count) > 1:
            parts = [f"{count} times by {name_ranks(ids)}" for count, ids in sorted(by_count.items())[:4]]
            told.append(f"{name} launched {', '.join(parts)}")
    return told
