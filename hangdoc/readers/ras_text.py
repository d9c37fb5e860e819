"""The status of NCCL's RAS service, as `ncclras` prints it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from hangdoc.evidence.operations import operation
from hangdoc.evidence.outside import Communicator
from hangdoc.readers import Unreadable
from hangdoc.readers.cleanup import Line
from hangdoc.readers.ras import unnumbered

_COMMUNICATOR = re.compile(r"#(\d{1,6})-\d{1,6} \(([0-9a-f]{1,16})\) ([A-Z]+)")
_OPERATION = re.compile(r"Communicator ranks have different (\w{1,20}) operation counts")
_COUNT = re.compile(r"(?:(\d{1,5}) ranks have|Rank (\d{1,5}) has) (?:launched up to operation (\d{1,18})|not launched)")
_MEMBER = re.compile(r"Rank (\d{1,5}) -- GPU")
_PROCESS = re.compile(r"process (\d{1,8}) on node (\S{1,60})")
# A row of the table of communicators: their group's number, and the ranks in each.
_GROUP = re.compile(r"(\d{1,6}) +\d{1,6} +[\d-]{1,13} +[\d-]{1,13} +(\d{1,6}) +\d{1,6} +[A-Z][A-Z, ]{1,60}")
_MAX_UNNAMED = 200_000


@dataclass
class _Tally:
    """The ranks that have launched so many. RAS names them only where they are few."""

    size: int
    launches: int
    ranks: list[str] = field(default_factory=list)


def read_live(data: bytes, local: Mapping[int, str], world_size: int | None) -> list[Communicator]:
    """One answer. `local` has the ids of one host's ranks by their PIDs."""
    rows = data.decode(errors="replace").splitlines()
    if "Job summary" not in rows or "Warnings" not in rows:  # the last of its headings
        raise Unreadable
    lines = [Line(number, row, row) for number, row in enumerate(rows, 1)]
    # Other hosts may use the same PIDs.
    return read(lines, world_size or 0, local if len(local) == world_size else {})[-1]


def read(lines: list[Line], world_size: int = 0, ids: Mapping[int, str] = {}) -> list[list[Communicator]]:
    """One list for each query, of the communicators that it complains of."""
    queries: list[dict[str, Communicator]] = []
    counted: list[tuple[Communicator, str, list[_Tally]]] = []
    sizes: dict[str, int] = {}
    of_a_part: set[str] = set()
    current, incomplete, largest = None, False, world_size
    for line in lines:
        text = line.text.strip()
        if text == "Job summary":
            queries.append({})
            current = None
        elif text[:1].isdecimal() and (found := _GROUP.fullmatch(text)):
            sizes[found[1]], largest = int(found[2]), max(largest, int(found[2]))
        elif found := _COMMUNICATOR.match(text):
            queries += [] if queries else [{}]
            current = queries[-1].setdefault(found[2], Communicator(found[2], {}))
            if sizes.get(found[1], largest) < largest:
                of_a_part.add(current.key)
            incomplete = found[3] == "INCOMPLETE"
            counted.append((current, "", []))
        elif current and (found := _OPERATION.match(text)):
            counted.append((current, operation(found[1]) or "collective", []))
        elif current and (found := _COUNT.match(text)):
            members = [_id(found[2], text, current.key in of_a_part, ids)] if found[2] else []
            counted[-1][2].append(_Tally(int(found[1] or 1), int(found[3] or 0), members))
        elif current and (found := _MEMBER.match(text)):
            id = _id(found[1], text, current.key in of_a_part, ids)
            if incomplete:
                current.unresponsive.append(id)
            elif counted[-1][2]:
                counted[-1][2][-1].ranks.append(id)
        else:
            continue
        line.known = True
    budget = _MAX_UNNAMED
    for communicator, name, tallies in counted:
        size, named = sum(tally.size for tally in tallies), {rank for tally in tallies for rank in tally.ranks}
        unnamed = [tally for tally in tallies if not tally.ranks]
        if communicator.key in of_a_part:
            for tally in unnamed:
                tally.ranks = [f"{tally.size} others of its group"]
        elif len(unnamed) == 1 and (budget := budget - size) > 0:
            unnamed[0].ranks = [str(rank) for rank in range(size) if str(rank) not in named]
        for tally in tallies:
            for rank in tally.ranks:
                communicator.launches.setdefault(rank, {})[name or "collective"] = tally.launches
    return [list(query.values()) for query in queries]


def _id(rank: str, text: str, is_of_a_part: bool, ids: Mapping[int, str]) -> str:
    """RAS numbers ranks within their communicator."""
    found = _PROCESS.search(text) if is_of_a_part else None
    return ids.get(int(found[1])) or unnumbered(found[2], int(found[1])) if found else rank
