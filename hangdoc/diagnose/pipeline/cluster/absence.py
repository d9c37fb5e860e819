"""Hosts that gave no rank. One that does not answer is evidence too."""

from __future__ import annotations

from hangdoc.diagnose.core.divergence import split
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import named, sentence, verb
from hangdoc.diagnose.facts.held_up import held_up
from hangdoc.diagnose.findings.chain import chain_start
from hangdoc.diagnose.model.result import Finding, Fix, Link
from hangdoc.evidence.hosts import Gap, name_hosts
from hangdoc.evidence.ranges import name_ranks

_DOWN = ("unreachable", "silent")
_MOST_KINDS = 4


def ranks_on(case: Case, gaps: list[Gap]) -> list[int] | None:
    """As they were last seen, or else all that no other host has. None where those could be elsewhere too."""
    unseen = set(case.unseen)
    if all(gap.ranks for gap in gaps):
        return sorted(unseen.intersection(rank for gap in gaps for rank in gap.ranks))
    names = {gap.host for gap in gaps}
    others = [gap for gap in case.snapshot.gaps if gap.host not in names]
    # A host without ranks may be a login node, while one that cannot be read may have any.
    if any(not gap.ranks and gap.reason != "no-ranks" for gap in others):
        return None
    rest = unseen.difference(rank for gap in others for rank in gap.ranks)
    return sorted(rest) if len(rest) <= len(gaps) * max(map(len, case.by_host.values()), default=0) else None


def sole_ranks(case: Case, gap: Gap) -> list[int]:
    """Those that can only have been on this host."""
    is_alone = len(case.snapshot.gaps) <= _MOST_KINDS and gap.reason != "no-ranks"
    return (ranks_on(case, [gap]) if is_alone else None) or []


def _by_kind(case: Case) -> list[list[Gap]]:
    kinds = split(case.snapshot.gaps, lambda gap: (gap.reason, gap.detail))
    return sorted(kinds, key=lambda gaps: gaps[0].reason not in _DOWN)


def notes(case: Case) -> list[str]:
    told, kinds = [], _by_kind(case)
    for gaps in kinds[:_MOST_KINDS]:
        ranks = ranks_on(case, gaps) if gaps[0].reason != "no-ranks" else None
        had = f" {sentence(name_ranks(ranks))} {'was' if len(ranks) == 1 else 'were'} there." if ranks else ""
        told.append(f"{name_hosts(gap.host for gap in gaps)}: {gaps[0].detail}.{had}")
    if rest := [gap.host for gaps in kinds[_MOST_KINDS:] for gap in gaps]:
        told.append(f"{name_hosts(rest)}: not read, for other reasons, which --json lists.")
    return told


def remedies(case: Case) -> list[str]:
    return list(dict.fromkeys(gaps[0].remedy for gaps in _by_kind(case)[:_MOST_KINDS] if gaps[0].remedy))


def add_finding(case: Case, found: list[Finding]) -> list[Finding]:
    """From outside, a dead host looks like one behind a cut link. So this is never certain."""
    gaps = [gap for gap in case.snapshot.gaps if gap.reason in _DOWN]
    emptied = [] if gaps else [gap for gap in case.snapshot.gaps if gap.reason == "no-ranks"]
    ranks = ranks_on(case, gaps or emptied) if gaps or emptied else None
    waiting = held_up(case, [])
    if not ranks or not waiting or any(each.confidence == "high" for each in found):
        return found
    ids, hosts = list(map(str, ranks)), [gap.host for gap in gaps or emptied]
    where = name_hosts(hosts)
    state = verb(hosts, "does not answer", "do not answer") if gaps else verb(hosts, "runs no rank", "run no rank")
    finding = Finding(
        "rank-died",
        "medium" if len(waiting) == len(case.ranks) else "low",
        f"{sentence(named(waiting))} {verb(waiting, 'waits', 'wait')} for {name_ranks(ids)}, and {where} {state}.",
        "The host is down, frozen or cut off: from outside, these look the same."
        if gaps
        else "If those ranks were there, they have ended, and nothing has told the others.",
        ids,
        step=case.step,
        chain=[*chain_start(case, ids), Link(where, state)],
        fixes=[
            _check_the_host(where) if gaps else Fix(f"Read the job's log on {where}, for why they ended.", "", "None.")
        ],
        fault="machine" if gaps else "unknown",
        suspect_hosts=hosts,
    )
    for cut in (each for each in found if each.id == "transport-stall" and gaps):
        cut.suspect_ids, cut.suspect_hosts = ids, hosts
    decided = [each for each in found if each.confidence == "medium" and not each.suspect_hosts]
    return [*decided, finding, *(each for each in found if each not in decided and each.id != "unknown")]


def _check_the_host(where: str) -> Fix:
    return Fix(
        f"Have {where} checked, and start the job again from its last checkpoint on other hosts.",
        "If the host comes back before the collective times out, the job goes on by itself.",
        "The work since that checkpoint.",
    )
