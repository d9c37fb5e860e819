"""Jobs whose launcher marks each rank in its environment."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from hangdoc.collect.discovery.job import Job, Member, in_order
from hangdoc.collect.discovery.markers import Marker, markers
from hangdoc.collect.discovery.table import Process, Table
from hangdoc.collect.system import procfs


@dataclass
class _Slot:
    """What a launcher started for one rank: `top` may be a wrapper script, with the rank itself below it."""

    top: Process
    process: Process
    markers: list[Marker]


@dataclass
class _Part:
    """The ranks of one job beneath one parent."""

    job: Job
    key: tuple[object, ...] | None  # equal for parts of one job; None where nothing would show that
    orphaned: bool


def find(table: Table) -> list[Job]:
    by_parent: dict[tuple[object, ...], list[_Slot]] = defaultdict(list)
    for process in table.by_pid.values():
        if slot := _slot(process):
            first = slot.markers[0]
            by_parent[process.stat.parent, first.world_size, first.job].append(slot)
    parts = [part for slots in by_parent.values() for part in _parts(slots)]
    launched = {part.key for part in parts if not part.orphaned}
    # A child that outlived its rank still carries that rank's variables.
    return _merged([part for part in parts if not (part.orphaned and part.key in launched)])


def _identity(process: Process) -> list[tuple[object, ...]]:
    return [(found.family, found.rank, found.world_size, found.job) for found in markers(process.environment)]


def _slot(top: Process) -> _Slot | None:
    found = markers(top.environment)
    if not found or top.stat.ended or (top.stat.forked and top.is_python):
        return None
    parent = top.parent
    if parent and _identity(parent) == _identity(top) and not _launches(parent):
        return None
    if _is_below_a_rank(top) or (process := _rank_process(top)) is None:
        return None
    return _Slot(top, process, found)


def _launches(process: Process) -> bool:
    """A launcher of the user's own has no name that we know, but its children have different ranks."""
    if process.is_launcher or _is_certain_rank(process):
        return process.is_launcher
    return len({identity for child in process.children if (identity := tuple(_identity(child)))}) > 1


def _is_below_a_rank(process: Process) -> bool:
    """A helper that a rank started with variables of its own is that rank's child, and no job."""
    for ancestor in process.ancestors():
        if ancestor.is_launcher:
            return False
        if _is_certain_rank(ancestor):
            return True
    return False


def _is_certain_rank(process: Process) -> bool:
    parent = process.parent
    return bool(
        process.is_python and markers(process.environment) and parent and parent.is_python and parent.is_launcher
    )


def _rank_process(top: Process) -> Process | None:
    """The outermost Python process with torch loaded, or else the outermost one. None if `top` wraps a launcher."""
    if _launches(top):
        return None
    own = [top]
    for process in own:
        for child in process.children:
            if child.stat.ended or (child.stat.forked and child.is_python):
                continue
            if _launches(child):
                return None
            if _identity(child) == _identity(top) or not (top.is_python or _identity(child)):
                own.append(child)
    pythons = [process for process in own if process.is_python]
    if len(pythons) > 1:
        pythons = [process for process in pythons if procfs.has_library(process.pid, "libtorch")] or pythons
    return pythons[0] if pythons else None


def _parts(slots: list[_Slot]) -> list[_Part]:
    parent = slots[0].top.parent
    position = _deciding_family(slots, parent)
    batches: list[dict[int, _Slot]] = []
    # Ranks repeat where one shell started two jobs that nothing else tells apart.
    for slot in sorted(slots, key=lambda slot: (slot.top.stat.start_ticks, slot.top.pid)):
        rank = slot.markers[position].rank
        fitting = (
            batch
            for batch in batches
            if rank not in batch and (len(slots) <= slot.markers[position].world_size or _same_program(batch, slot))
        )
        batch = next(fitting, None)
        if batch is None:
            batches.append(batch := {})
        batch[rank] = slot
    return [_part(batch, position, parent) for batch in batches]


def _same_program(batch: dict[int, _Slot], slot: _Slot) -> bool:
    return all(other.process.program == slot.process.program for other in batch.values())


def _deciding_family(slots: list[_Slot], parent: Process | None) -> int:
    """Variables that all ranks merely inherited, as from a pod that sets RANK and runs mpirun, do not number them."""
    inherited = _identity(parent) if parent else []
    for position in range(min(len(slot.markers) for slot in slots)):
        distinct = len({slot.markers[position].rank for slot in slots}) == len(slots)
        if distinct and (len(slots) > 1 or _identity(slots[0].top)[position] not in inherited):
            return position
    return 0


def _part(batch: dict[int, _Slot], position: int, parent: Process | None) -> _Part:
    first = next(iter(batch.values()))
    marker = first.markers[position]
    members = [Member(rank, slot.process) for rank, slot in sorted(batch.items())]
    job = Job(members, marker.world_size, [parent] if parent else [], set(marker.local_ranks or ()))
    if parent and parent.is_launcher:
        _adopt_unmarked(job, parent, {slot.top.pid for slot in batch.values()})
    # "localhost:29500" names another job in each container.
    crosses_namespaces = marker.family.rank == "RANK" and marker.job[0] and not job.is_on_one_host
    namespace = None if crosses_namespaces else procfs.link(first.process.pid, "ns/net")
    key = (marker.family, marker.world_size, marker.job, namespace)
    has_launcher = parent is not None and (parent.is_launcher or (parent.is_python and _launches(parent)))
    orphaned = marker.local_ranks is not None and marker.family.rank == "RANK" and not has_launcher
    return _Part(job, key if any(marker.job) else None, orphaned)


def _adopt_unmarked(job: Job, launcher: Process, known: set[int]) -> None:
    """A rank whose environment is unreadable, overwritten or not yet its own must not be taken for dead."""
    vacant = sorted(job.expected_here - job.ranks)
    unmarked = [
        child
        for child in launcher.children
        if child.pid not in known and not child.stat.ended and child.is_python and not markers(child.environment)
    ]
    if len(unmarked) == len(vacant) == 1:
        job.members = in_order([*job.members, Member(vacant[0], unmarked[0])])
    else:
        job.members += [Member(None, child) for child in unmarked[: len(vacant)]]


def _belong_together(one: _Part, other: _Part) -> bool:
    """Two launchers that each claim the same ranks run two jobs, however many of those ranks are left."""
    rivals = not one.orphaned and not other.orphaned and one.job.expected_here & other.job.expected_here
    return one.key is not None and one.key == other.key and not one.job.ranks & other.job.ranks and not rivals


def _merged(parts: list[_Part]) -> list[Job]:
    """One job may have several parents here: two torchrun nodes, or ranks started by hand in different terminals."""
    whole: list[_Part] = []
    for part in parts:
        if same := next((other for other in whole if _belong_together(part, other)), None):
            same.job.absorb(part.job)
        else:
            whole.append(part)
    return [part.job for part in whole]


def unmarked_job(launcher: Process) -> Job | None:
    """The children of a launcher, none of whose environments could be read."""
    hidden = [
        child
        for child in launcher.children
        if child.is_python and child.environment is None and not child.stat.ended and not child.is_launcher
    ]
    return Job([Member(None, child) for child in hidden], None, [launcher]) if hidden else None
