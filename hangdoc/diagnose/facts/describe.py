"""What a rank is doing, in a few words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Sized

from hangdoc.diagnose.facts.calls import op_of
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.frameworks import host_tasks, own_frame, role
from hangdoc.diagnose.frameworks.engines import at_the_link, duties
from hangdoc.diagnose.model.engines import Duty
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Location
from hangdoc.diagnose.model.roles import Role
from hangdoc.evidence.mesh import with_place
from hangdoc.evidence.ranges import followers, name_ranks
from hangdoc.evidence.snapshot import Frame, Snapshot

_PLAIN = {
    "device": "waiting on the GPU",
    "rendezvous": "waiting for the other ranks to join",
    "running": "running",
    "sleeping": "sleeping",
    "blocked": "blocked outside any known collective",
    "prompt": "at a prompt",
    "stopped": "stopped",
    "idle": "idle",
    "ray": "waiting for a Ray task",
    "weights": "waiting for a trainer's weights",
    "unknown": "not readable",
}
_WORK = {
    "cpu": "computing",
    "gpu": "working on the GPU",
    "files": "reading or writing",
    "receiving": "downloading",
    "sending": "uploading",
    "server": "waiting for a server that works",
}
_BLOCKED = {
    Role.THREAD_WAIT: "waiting for a thread or lock",
    Role.POOL_WAIT: "waiting for a pool's task",
    Role.SOCKET_WAIT: "waiting on a socket",
}


def doing(snapshot: Snapshot, rank: RankState, names_the_peer: bool = True) -> str:
    if rank.behind_its_device:
        return _WORK["gpu"] if rank.busy else "waiting for a kernel on the GPU"
    if rank.state == "engine":
        asks = at_the_link(rank.frames) is Duty.ASKS
        waits = "waiting for an engine's reply" if asks else "in a weight sync"
        return "waiting for an engine that works" if rank.work == "server" else waits
    if rank.waits and rank.roles & {Role.ZERO3_FETCH, Role.FSDP_GATHER}:
        return f"gathering {_module_entered(snapshot, rank) or 'weights'}" + (f" in {rank.phase}" if rank.phase else "")
    if rank.waits and Role.ZERO3_REDUCE in rank.roles:
        return f"reducing gradients {'after' if Role.GRADIENT_EPILOGUE in rank.roles else 'in'} backward"
    if rank.waits and Role.ZERO3_NEW_PASS in rank.roles:
        return "starting the next forward pass"
    if rank.waits and Role.FSDP_REDUCE in rank.roles:
        return "reducing gradients in backward"
    if rank.state == "collective" and rank.operation == "all_reduce" and rank.phase == "backward":
        return "reducing gradients in backward"
    if rank.state == "collective" and names_the_peer and (peer := op_of(rank).peer) is not None:
        return f"in {rank.operation} {'to' if rank.operation == 'send' else 'from'} rank {peer}"
    if rank.state == "collective" and not rank.operation and Role.POINT_TO_POINT in rank.roles:
        return f"in {op_of(rank).operation or 'a transfer'}"
    if rank.state == "collective":
        return f"in {rank.operation or 'a collective'}"
    if rank.state == "device" and (ops := rank.record.on_device) and ops[0].operation:
        return f"{_PLAIN['device']}, with {ops[0].operation} open"
    return _on_the_host(rank) if rank.state in ("running", "blocked", "sleeping") else _PLAIN[rank.state]


def activities(case: Case, ranks: list[RankState]) -> str:
    return listed(list(dict.fromkeys(doing(case.snapshot, rank) for rank in ranks)))


def _on_the_host(rank: RankState) -> str:
    getting_on = rank.busy or rank.state == "running"
    if rank.last and rank.last.output_blocked and not rank.busy:
        return "waiting for output to be read"
    if Role.FILE_LOCK in rank.roles:
        return "waiting for a lock file"
    if Role.DATA_LOADING in rank.roles:
        return "loading data" if getting_on else "waiting for data"
    if rank.work in ("receiving", "server"):
        return _WORK[rank.work]
    if getting_on and (tasks := host_tasks(rank.frames)):
        return tasks[0]
    if rank.still_samples == 1 and len(rank.rank.samples) > 1 and Duty.STEP in duties(rank.frames):
        return "running the engine's steps"
    if rank.polls and not rank.busy:
        return "in a loop that only polls or sleeps"
    if rank.work == "child" or (rank.rank.children and any(role(f) is Role.CHILD_WAIT for f in rank.frames[:2])):
        names = list(dict.fromkeys(child.name for child in rank.rank.children if child.state != "Z"))
        return (
            f"waiting for its child {names[0]}" if len(names) == 1 and names != ["?"] else "waiting for a child process"
        )
    if rank.work:
        return _WORK[rank.work]
    known = (_BLOCKED[found] for found in map(role, reversed(rank.frames[:2])) if found in _BLOCKED)
    return next(known, _PLAIN[rank.state])


def _module_entered(snapshot: Snapshot, rank: RankState) -> str | None:
    for state in rank.rank.zero3:
        if state.entering is not None:
            return _module_name(snapshot.models[state.model].modules[state.entering].path)
    for replica in rank.rank.replicas:
        if replica.in_unit is not None:
            return _module_name(snapshot.models[replica.model].modules[replica.in_unit].path)
    return None


def _module_name(path: str) -> str:
    return f"layer {path}" if path.isdigit() else path or "the model"


def listed(names: list[str], most: int = 3) -> str:
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def named(ranks: list[RankState]) -> str:
    """With the place in the mesh that they share. That of a crowd's ranks is not known."""
    ids = [rank.id for rank in ranks]
    return name_ranks(ids) if followers(ids) else with_place(name_ranks(ids), (rank.rank.mesh for rank in ranks))


def thread_name(frames: Sequence[Frame]) -> str:
    """By the outermost of the user's functions that it runs."""
    own = own_frame(reversed(frames))
    return f"the thread of {own.function}()" if own else "a library's thread"


def resting_place(rank: RankState) -> Location | None:
    return Location.of_any(rank.own_frame)


def are(ids: list[str]) -> str:
    """The start of a sentence: "Rank 1 is", "Ranks 0,2 are"."""
    return f"{sentence(name_ranks(ids))} {verb(ids, 'is', 'are')}"


def ranks_are(ranks: list[RankState]) -> str:
    """As `are`, with their place."""
    return f"{sentence(named(ranks))} {verb(ranks, 'is', 'are')}"


def verb(subjects: Sized, singular: str, plural: str) -> str:
    return singular if len(subjects) == 1 else plural


def in_order(ids: Iterable[str]) -> list[str]:
    return sorted(set(ids), key=lambda id: (len(id), id))
