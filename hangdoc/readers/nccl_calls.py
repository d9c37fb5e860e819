"""The line for each collective that NCCL_DEBUG_SUBSYS=COLL logs, reduced to the first call in which ranks differ."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from hangdoc.evidence.files import LoggedOp
from hangdoc.evidence.history import OF_ONE_SIZE
from hangdoc.evidence.operations import operation
from hangdoc.readers.cleanup import Line

_WRITER = re.compile(r"(?<![\w.-])([\w.-]{1,80}):(\d{1,8}):\d{1,8} \[\d{1,3}\] NCCL INFO ")
_CALL = re.compile(
    r"(\w{1,20}): opCount ([0-9a-f]{1,15}) sendbuff \S{1,20} recvbuff \S{1,20} (?:acc \S{1,20} )?count (\d{1,13}) "
    r"datatype \d{1,2} op \d{1,10} root \d{1,5} comm (\w{1,20}) \[nranks=(\d{1,5})\]"
    r"(?: stream \S{1,20} task \d{1,9} globalrank (\d{1,5}))?"  # RCCL's, which counts within the communicator
)
_MADE = re.compile(
    r"(?:\w{1,40} )?comm (\w{1,20}) rank (\d{1,5}) nranks (\d{1,5}) (?:.{0,80} commId (\w{1,20}))?.{0,200}Init COMPLETE"
)


@dataclass
class _Member:
    """One process in one communicator."""

    process: tuple[str, str]  # host and PID
    size: int
    rank: int | None = None  # within it; known only if the log has its start, and so all of its calls
    name: str | None = None
    said_rank: int | None = None  # by its calls
    counts: list[int] = field(default_factory=list)
    calls: list[tuple[str | None, int]] = field(default_factory=list)
    places: list[tuple[int, int]] = field(default_factory=list)  # file and line


class Calls:
    def __init__(self) -> None:
        self._members: list[_Member] = []
        self._stated: dict[tuple[str, str], int] = {}
        self._has_gaps = False

    def read(self, lines: list[Line], file: int, has_gaps: bool) -> None:
        by_address: dict[tuple[object, str], _Member] = {}
        for line in lines:
            for writer in _WRITER.finditer(line.text) if " NCCL INFO " in line.text else ():
                process = writer[1], writer[2]
                if line.rank is not None:
                    self._stated[process] = line.rank
                if found := _MADE.match(line.text, writer.end()):
                    self._members.append(_Member(process, int(found[3]), int(found[2]), found[4]))
                    by_address[process, found[1]] = self._members[-1]
                elif found := _CALL.match(line.text, writer.end()):
                    if (member := by_address.get((process, found[4]))) is None:
                        self._members.append(member := _Member(process, int(found[5])))
                        by_address[process, found[4]] = member
                    name, member.said_rank = operation(found[1]), int(found[6]) if found[6] else None
                    member.counts.append(int(found[2], 16))
                    member.calls.append((name, int(found[3]) if name in OF_ONE_SIZE else 0))
                    member.places.append((file, line.number))
                    self._has_gaps |= has_gaps

    def first_difference(self) -> Iterator[tuple[int, LoggedOp]]:
        """Each rank's call there, with the number of its file."""
        world = max((each.size for each in self._members), default=0)
        whole = [each for each in self._members if each.size == world]
        numbers = {each.process: rank for each in whole for rank in (each.said_rank, each.rank) if rank is not None}
        numbers |= self._stated
        pids = Counter(pid for _, pid in {each.process for each in self._members})
        for members in self._communicators(world):
            if not (differing := self._differing(members)):
                continue
            number, at = differing
            for order, (member, index) in enumerate(at, 1):
                pid, (name, count), (file, line) = member.process[1], member.calls[index], member.places[index]
                id = str(numbers.get(member.process, f"pid {pid}" if pids[pid] == 1 else f"process {order}"))
                op = LoggedOp(id, "launch", name, number, count or None, line=line)
                if count and name in ("all_gather", "reduce_scatter"):  # NCCL counts one rank's part
                    op.elements, op.group_size = count * member.size, member.size
                yield file, op
            return

    def _communicators(self, world: int) -> Iterator[list[_Member]]:
        """Without an id, only those of the whole job can be matched: by the order in which they were made."""
        found: dict[object, list[_Member]] = {}
        seen: Counter[tuple[str, str]] = Counter()
        for each in self._members:
            if each.name:
                found.setdefault(each.name, []).append(each)
            elif each.size == world:
                found.setdefault(seen[each.process], []).append(each)
                seen[each.process] += 1
        for key, members in found.items():
            in_doubt = isinstance(key, int) and 1 in found and any(each.rank is None for each in members)
            transfers = any(name in ("send", "recv") for each in members for name, _ in each.calls)
            if len(members) <= members[0].size and not in_doubt and not transfers:
                yield [each for each in members if each.calls]

    def _differing(self, members: list[_Member]) -> tuple[int, list[tuple[_Member, int]]] | None:
        """Within one host opCount can stay 0, and grouped calls share one. So it counts only where it rises by one."""
        from_the_start = not self._has_gaps and all(each.rank is not None for each in members)
        by_number: dict[int, list[tuple[_Member, int]]] = {}
        for each in members:
            first = each.counts[0]
            if from_the_start or (first and each.counts == list(range(first, first + len(each.counts)))):
                for index in range(len(each.calls)):
                    by_number.setdefault(index + 1 if from_the_start else first + index, []).append((each, index))
        differing = (number for number, at in by_number.items() if len({each.calls[index] for each, index in at}) > 1)
        return (number, by_number[number]) if (number := min(differing, default=0)) else None
