"""What the suspects have in common, and whether other hosts would help."""

from __future__ import annotations

from collections.abc import Iterable

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import conjugate, sentence
from hangdoc.diagnose.model.result import Finding
from hangdoc.evidence.hosts import HOST_NAME, fold_hosts, name_hosts
from hangdoc.evidence.ranges import name_ranks


def add_pattern(case: Case, finding: Finding, code_disagrees: bool) -> None:
    """Once the finding's suspects are complete."""
    suspects = {int(id) for id in finding.suspect_ids if id.isdecimal()}
    hosts = {host: ranks for host, ranks in case.by_host.items() if not suspects.isdisjoint(ranks)}
    gone = {each.host for each in case.snapshot.departures if each.rank in suspects and each.host}
    is_silent = bool(finding.suspect_hosts)
    finding.suspect_hosts = finding.suspect_hosts or sorted({*hosts, *gone})
    are_whole = is_silent or (bool(hosts) and suspects == {rank for ranks in hosts.values() for rank in ranks})
    told = "" if is_silent else _shape(case, suspects, hosts, are_whole) or _place(suspects, finding, bool(hosts))
    if code_disagrees and finding.confidence != "low":
        finding.lies_in = "code"
        told += " The code disagrees between the ranks, so other hosts would not help."
    elif _is_the_hosts(case, finding, suspects, are_whole):
        finding.lies_in = "host"
        told += _suspicion(case, finding)
    finding.pattern = told.strip()


def _place(suspects: set[int], finding: Finding, are_alive: bool) -> str:
    runs = conjugate(finding.suspect_ids, "runs", "run") if are_alive else "ran"
    hosts = finding.suspect_hosts
    return f"{sentence(name_ranks(suspects))} {runs} on {name_hosts(hosts)}." if hosts else ""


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


def _is_the_hosts(case: Case, finding: Finding, suspects: set[int], are_whole: bool) -> bool:
    if finding.id == "transport-stall" or finding.lies_in == "host":
        return True
    if finding.id == "rank-died":
        down = {gap.host for gap in case.snapshot.gaps if gap.reason != "no-ranks"}
        return bool(down.intersection(finding.suspect_hosts))
    # One rank in the kernel's wait may have met a bad file. All of a host's, and no other's, have a bad mount.
    in_the_kernel = (rank.last and rank.last.state == "D" for rank in case.ranks if rank.rank.rank in suspects)
    is_few = len(finding.suspect_hosts) < len(suspects) and 2 * len(finding.suspect_hosts) <= len(case.by_host)
    return are_whole and is_few and all(in_the_kernel)


def _suspicion(case: Case, finding: Finding) -> str:
    hosts = finding.suspect_hosts
    agrees = "The code agrees" if case.in_one_collective and case.sees_everything else "Nothing points to the code"
    if not hosts:
        return f" {agrees}; suspect the network. No host stands out."
    if len(hosts) == len(case.by_host) and set(hosts) == set(case.by_host):
        return f" {agrees}; suspect the link{'s' * (len(hosts) > 2)} between {name_hosts(hosts)}."
    names = [host.rpartition("@")[2] for host in hosts if HOST_NAME.fullmatch(host)]
    finding.exclude_hosts = ",".join(fold_hosts(names)) or None
    return f" {agrees}; suspect {name_hosts(hosts)} or the link to {'it' if len(hosts) == 1 else 'them'}."
