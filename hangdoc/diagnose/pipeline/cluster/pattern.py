"""What the suspects have in common."""

from __future__ import annotations

from collections.abc import Iterable

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import sentence, verb
from hangdoc.diagnose.model.result import Finding
from hangdoc.evidence.hosts import name_hosts
from hangdoc.evidence.ranges import name_ranks


class Suspects:
    """Where a finding's suspects run, or ran."""

    def __init__(self, case: Case, finding: Finding) -> None:
        self.ranks = {int(id) for id in finding.suspect_ids if id.isdecimal()}
        self.beside = {host: ranks for host, ranks in case.by_host.items() if not self.ranks.isdisjoint(ranks)}
        here = None if case.snapshot.reach or len(case.by_host) != 1 else next(iter(case.by_host))
        gone = {each.host or here or "" for each in case.snapshot.departures if each.rank in self.ranks}
        self.are_unread = bool(finding.suspect_hosts)
        self.hosts = finding.suspect_hosts or sorted({*self.beside, *gone} - {""})
        self.are_whole = bool(self.beside) and self.ranks == {rank for each in self.beside.values() for rank in each}
        self.are_everywhere = len(self.hosts) > 1 and set(self.hosts) == set(case.by_host)
        is_few = len(self.hosts) < len(self.ranks) and 2 * len(self.hosts) <= len(case.by_host)
        self.single_out_their_hosts = self.are_whole and is_few


def told(case: Case, finding: Finding, suspects: Suspects, is_a_divergence: bool) -> str:
    shape = _shape(case, suspects.ranks, suspects.beside, suspects.are_whole)
    text = "" if suspects.are_unread else shape or _place(finding, suspects)
    if finding.fault == "code":
        cause = "The code disagrees between the ranks" if is_a_divergence else "The cause is in the job"
        text += f" {cause}, so other hosts would not help."
    elif finding.fault == "machine" or finding.id == "transport-stall":
        text += _suspicion(case, suspects)
    return text.strip()


def _place(finding: Finding, suspects: Suspects) -> str:
    runs = verb(finding.suspect_ids, "runs", "run") if suspects.beside else "ran"
    return f"{sentence(name_ranks(suspects.ranks))} {runs} on {name_hosts(suspects.hosts)}." if suspects.hosts else ""


def _shape(case: Case, suspects: set[int], hosts: dict[str, list[int]], are_whole: bool) -> str | None:
    if len(suspects) < 2 or not hosts or (are_whole and len(hosts) == len(case.by_host)):
        return None
    is_a_group = any(suspects == set(members) for members in _groups(case) if len(members) == len(suspects))
    if are_whole:
        return f"The suspects are all the ranks of {name_hosts(hosts)}{', and one process group' * is_a_group}."
    positions = {tuple(index for index, rank in enumerate(ranks) if rank in suspects) for ranks in hosts.values()}
    if len(hosts) == len(case.by_host) > 1 and len(positions) == 1 and not case.dead:
        return f"The suspects are local {name_ranks(positions.pop())} on every host."
    return f"The suspects are one process group, on {name_hosts(hosts)}." if is_a_group else None


def _groups(case: Case) -> Iterable[list[int]]:
    values = (value for rank in case.ranks for variables in rank.variables for value in variables.values())
    return (value.members for value in values if value.members)


def _suspicion(case: Case, suspects: Suspects) -> str:
    hosts = suspects.hosts
    agrees = "The code agrees" if case.in_one_collective and case.sees_everything else "Nothing points to the code"
    if not hosts:
        return f" {agrees}; suspect the network. No host stands out."
    if suspects.are_everywhere:
        return f" {agrees}; suspect the link{'s' * (len(hosts) > 2)} between {name_hosts(hosts)}."
    return f" {agrees}; suspect {name_hosts(hosts)} or the link to {'it' if len(hosts) == 1 else 'them'}."
