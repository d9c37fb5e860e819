"""Where the ranks are in a container: which, what is installed there, and both their PIDs."""

from __future__ import annotations

from hangdoc.diagnose.model.result import Diagnosis
from hangdoc.evidence.container import Container
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.snapshot import Rank

_MAX_KINDS = 3
_MAX_PIDS = 8


def sentences(diagnosis: Diagnosis) -> list[str]:
    suspects = {id for finding in diagnosis.findings for id in finding.suspect_ids}
    read = [each.rank for each in diagnosis.ranks if each.rank.samples]  # not the followers of a crowd
    inside = [(rank, rank.container) for rank in read if rank.container]
    inside.sort(key=lambda pair: pair[0].id not in suspects)
    if not inside:
        return []
    # Each host has a container of its own. Only what differs between them is worth a sentence.
    alike: dict[tuple[str | None, str], list[tuple[Rank, Container]]] = {}
    for rank, container in inside:
        alike.setdefault((container.runtime, _installed(rank)), []).append((rank, container))
    told = []
    for (_, installed), pairs in list(alike.items())[:_MAX_KINDS]:
        ids = [rank.id for rank, _ in pairs]
        subject = "The job runs" if len(ids) == len(read) else f"For {name_ranks(ids)}, it runs"
        told.append(f"{subject} in {_named(pairs)}{installed}.")
    told[-1] += " --json lists the others." * (len(alike) > _MAX_KINDS) + " Paths are the container's."
    return told + _pids(inside, diagnosis.of_several_hosts)


def _installed(rank: Rank) -> str:
    versions = [f"Python {rank.python}"] * bool(rank.python) + [" ".join(pair) for pair in rank.versions.items()]
    return f", with {', '.join(versions)}" if versions else ""


def _named(pairs: list[tuple[Rank, Container]]) -> str:
    first = pairs[0][1]
    kind = "enroot " if first.runtime == "enroot" else f"{first.runtime.capitalize()} " if first.runtime else ""
    if len({(rank.host, container.name) for rank, container in pairs}) > 1:
        return f"{kind}containers"
    return (
        f"the {kind}container {first.name}"
        if first.name
        else f"{'an' if kind[:1] in ('A', 'e') else 'a'} {kind}container"
    )


def _pids(inside: list[tuple[Rank, Container]], with_hosts: bool) -> list[str]:
    if any(container.hides_host_pids for _, container in inside):
        return ["The snapshot was taken inside. Its PIDs are the container's, and name other processes on the host."]
    pairs = [
        f"{f'rank {rank.id} is ' * (rank.rank is not None)}{rank.pid} ({container.pid})"
        + f" on {rank.host}" * with_hosts
        for rank, container in inside
        if container.pid != rank.pid
    ]
    more = ["and more, which --json lists"] * (len(pairs) > _MAX_PIDS)
    return [f"PIDs on the host (and in the container): {', '.join(pairs[:_MAX_PIDS] + more)}."] if pairs else []
