"""A rank that is held by something else than a collective. That is a cause, and the others' waits are its symptom."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts.describe import are
from hangdoc.diagnose.facts.leaving import teardown_of
from hangdoc.diagnose.files import candidates as ids
from hangdoc.diagnose.files.candidates import candidate
from hangdoc.diagnose.files.case import FileCase
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.chain import while_they_wait
from hangdoc.diagnose.frameworks import pasted
from hangdoc.diagnose.frameworks.frames import awaits_batch, build_in
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Confidence, Finding
from hangdoc.diagnose.model.roles import TRAINING, Role
from hangdoc.diagnose.signatures import dataloader_stall, stale_lock
from hangdoc.evidence.host import STOPPED_STATES
from hangdoc.evidence.snapshot import Frame, as_frames

_THREAD_WAITS = {Role.THREAD_WAIT, Role.POOL_WAIT}
_IO_WAITS = {Role.SOCKET_WAIT, Role.CHILD_WAIT, Role.FILE_WAIT}
_ONE_DUMP = "One dump cannot show for how long."
# Narrower ones first.
_DOES = {
    ids.COMPILER: "compiling",
    ids.THREADS: "waiting for a lock or another thread",
    ids.IO: "waiting for a socket, a pipe or a child process",
}


def from_process_states(case: FileCase) -> Iterator[Finding]:
    by_pid = {rank.rank.pid: rank.id for rank in case.ranks}
    for states, id, what in (
        (STOPPED_STATES, ids.STOPPED, "stopped"),
        (("D",), ids.IO, "in an uninterruptible wait (state D), which is mostly for a disk or a network file system"),
        (("Z",), ids.DIED, "dead (state Z)"),
    ):
        held = [by_pid.get(pid, f"pid {pid}") for pid, state in case.files.states.items() if state in states]
        if held and (len(held) < len(case.files.states) or id == ids.IO):
            sure = id != ids.DIED and case.waiting
            seen = "So says the process table." + " py-spy cannot pause a process in that state." * (id == ids.IO)
            yield candidate(case, id, "medium" if sure else "low", f"{are(held)} {what}.", held, seen)


def from_stacks(case: FileCase) -> Iterator[Finding]:
    held: dict[str | None, list[RankState]] = {}
    for rank in case.readable:
        if not rank.waits and not teardown_of(case, rank):
            held.setdefault(_held_by(case, rank), []).append(rank)
    others_wait = bool(case.waiting) or case.timed_out
    # With nobody at work behind it, a lock file is telling even in one stack.
    if ids.COMPILER not in held and (lock := stale_lock.check(case)):
        if any(build_in(rank.frames) for rank in held.get(ids.LOCK, ())):
            lock.fixes = ids.advice(ids.LOCK)
        yield lock
    yield from _in_the_workers(case, draft.ids(held.get(ids.LOADER, [])))
    if loader := dataloader_stall.check(case):
        loader.confidence, loader.evidence = "medium" if others_wait else "low", [_ONE_DUMP]
        yield loader
    for id in filter(held.__contains__, _DOES):
        ranks = held[id]
        suspects = draft.ids(ranks)
        summary = f"{are(suspects)} {_DOES[id]}{while_they_wait(case, suspects)}"
        # A child may be at work, and a lock may be about to be released.
        on_a_socket = id == ids.IO and not any(Role.CHILD_WAIT in rank.roles for rank in ranks)
        confidence: Confidence = "medium" if others_wait and (on_a_socket or id == ids.COMPILER) else "low"
        yield candidate(case, id, confidence, summary, suspects, _ONE_DUMP)
    yield from _in_native_code(case)
    if others_wait and (busy := [rank for rank in held.get(None, []) if _works_on_the_host(case, rank)]):
        task = next(iter(frameworks.host_tasks(busy[0].frames)), "outside any known collective")
        summary = f"{are(draft.ids(busy))} {task}{while_they_wait(case, draft.ids(busy))}"
        yield candidate(case, ids.BUSY, "low", summary, draft.ids(busy), "A second dump would show if it gets on.")


def _held_by(case: FileCase, rank: RankState) -> str | None:
    inner = {frameworks.role(frame) for frame in rank.frames[:3]}
    if Role.FILE_LOCK in rank.roles:
        return ids.LOCK
    if build_in(rank.frames):
        return ids.COMPILER
    if any(map(awaits_batch, rank.frames)):
        return ids.LOADER
    takes_a_lock = pasted.TAKES_A_LOCK.search(case.code.line(rank.frames[0].file, rank.frames[0].line) or "")
    if inner & _THREAD_WAITS or takes_a_lock or any(map(pasted.NATIVE_MUTEX.fullmatch, rank.native[:3])):
        return ids.THREADS
    if rank.frames[0].function == "_try_wait" and rank.rank.rank is None and not rank.roles & TRAINING:
        return None  # so does the script that launched the job
    return ids.IO if inner & _IO_WAITS or pasted.DOWNLOADS.match(rank.frames[0].short_file) else None


def _works_on_the_host(case: FileCase, rank: RankState) -> bool:
    """On a GPU, any line may be where the rank waits for a stuck collective, and it then spins."""
    if rank.state == "prompt":
        return False
    known = frameworks.host_tasks(rank.frames) or rank.state == "sleeping" or Role.DATA_LOADING in rank.roles
    return bool(known) or (not case.on_gpus and rank.state == "running")


def _in_the_workers(case: FileCase, waiting: list[str]) -> Iterator[Finding]:
    for frames in map(as_frames, case.files.workers):
        own = _inside_the_loop(frames)
        if not any(pasted.LOADS_DATA.match(frame.short_file) for frame in own):
            continue  # it has nothing to fetch
        locked = frameworks.role(own[0]) is Role.THREAD_WAIT and own[0].function != "wait"
        summary = f"A DataLoader worker is in {own[0].function}() while it fetches a sample."
        finding = candidate(case, ids.THREADS if locked else ids.LOADER, "low", summary, waiting)
        draft.locate(finding, case, list(filter(frameworks.is_user_code, own))[:1])
        yield finding
        return


def _inside_the_loop(frames: list[Frame]) -> list[Frame]:
    return frames[: next((at for at, frame in enumerate(frames) if frameworks.role(frame) is Role.LOADER_WORKER), 0)]


def _in_native_code(case: FileCase) -> Iterator[Finding]:
    """Of processes that show no Python frame."""
    for pattern, depth, id, does in (
        (pasted.NATIVE_CONNECTING, None, ids.TRANSPORT, "waiting for NCCL to connect the ranks"),
        (pasted.NATIVE_MUTEX, 3, ids.THREADS, "waiting for a native mutex"),
    ):
        ranks = [
            rank
            for rank in case.ranks
            if any(map(pattern.fullmatch, rank.native[:depth]))
            and (id == ids.TRANSPORT or not (rank.readable or any(map(pasted.NATIVE_DEVICE.match, rank.native))))
        ]
        if ranks:
            suspects = draft.ids(ranks)
            summary = f"{are(suspects)} {does}."
            seen = f"Innermost calls: {', '.join(ranks[0].native[:6])}."
            yield candidate(case, id, "low", summary, suspects if id == ids.THREADS else [], seen)
