"""What a rank is doing, in a few words."""

from __future__ import annotations

from hangdoc.diagnose.meaning import Role
from hangdoc.diagnose.state import RankState
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.snapshot import Snapshot

_PLAIN = {
    "device": "waiting on the GPU",
    "rendezvous": "waiting for the other ranks to join",
    "running": "running",
    "sleeping": "sleeping",
    "blocked": "blocked outside any known collective",
    "prompt": "at a prompt",
    "stopped": "stopped",
    "unknown": "not readable",
}


def doing(snapshot: Snapshot, rank: RankState) -> str:
    if rank.waits and Role.ZERO3_FETCH in rank.roles:
        return f"gathering {_module_entered(snapshot, rank) or 'weights'}" + (f" in {rank.phase}" if rank.phase else "")
    if rank.waits and Role.ZERO3_REDUCE in rank.roles:
        return f"reducing gradients {'after' if Role.GRADIENT_EPILOGUE in rank.roles else 'in'} backward"
    if rank.waits and Role.ZERO3_NEW_PASS in rank.roles:
        return "starting the next forward pass"
    if rank.state == "collective":
        return f"in {rank.operation or 'a collective'}"
    if Role.DATA_LOADING in rank.roles and rank.state in ("running", "blocked", "sleeping"):
        return "loading data" if rank.busy else "waiting for data"
    return _PLAIN[rank.state]


def _module_entered(snapshot: Snapshot, rank: RankState) -> str | None:
    for state in rank.rank.zero3:
        if state.entering is not None:
            return snapshot.models[state.model].modules[state.entering].path or "the model"
    return None


def listed(names: list[str], most: int = 3) -> str:
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def named(ranks: list[RankState]) -> str:
    return name_ranks(rank.id for rank in ranks)


def are(ids: list[str]) -> str:
    """The start of a sentence: "Rank 1 is", "Ranks 0,2 are"."""
    return f"{sentence(name_ranks(ids))} {conjugate(ids, 'is', 'are')}"


def conjugate(ids: list[str], singular: str, plural: str) -> str:
    return singular if len(ids) == 1 else plural
