"""Which processes of this host have a pipe or file open. Only links and counts in /proc are read."""

from __future__ import annotations

import os
import re
import time
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice

from hangdoc.collect.system import procfs
from hangdoc.evidence.host import Party

_SEARCH_SECONDS = 1.5
_FRESH_SECONDS = 2.0
_MAX_ANCESTORS = 8


@dataclass(frozen=True)
class Opener:
    pid: int
    descriptor: int

    @property
    def _details(self) -> str:
        return procfs.read(self.pid, f"fdinfo/{self.descriptor}") or ""

    def can(self, mode: int) -> bool:
        flags = re.search(r"^flags:\s+(\d+)", self._details, re.MULTILINE)
        return flags is not None and int(flags[1], 8) & os.O_ACCMODE in (mode, os.O_RDWR)

    @property
    def has_locked(self) -> bool:
        """/proc/locks names who took a lock. This also finds a child that has inherited it."""
        return "\nlock:" in self._details


@dataclass
class OpenFiles:
    by_name: dict[str, list[Opener]] = field(default_factory=dict)  # the last part of the path, or "pipe:[7]"
    hidden_users: set[int | None] = field(default_factory=set)
    cut_short: bool = False
    time: float = field(default_factory=time.time)

    def hides_none_of(self, user: int | None) -> bool:
        return not self.cut_short and user not in self.hidden_users

    def of_pipe(self, name: str) -> list[Opener]:
        return self.by_name.get(name, [])

    def of_file(self, name: str, status: os.stat_result) -> list[Opener]:
        """A file has many paths, through links and containers. This may block, as any stat may."""
        named = self.by_name.get(os.path.basename(name), [])
        return [each for each in named if _is_same(procfs.through(each.pid, f"fd/{each.descriptor}"), status)]


def _is_same(path: str, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), status)
    except OSError:
        return False


def moment() -> int:
    """A key under which the ranks of one close look share what is the same for all of them."""
    return int(time.monotonic() / _FRESH_SECONDS)


def open_files() -> OpenFiles:
    return _search(moment())


@lru_cache(maxsize=1)
def _search(_moment: int) -> OpenFiles:
    found = OpenFiles()
    end = time.monotonic() + _SEARCH_SECONDS
    for pid in reversed(procfs.pids()):
        if time.monotonic() > end:
            found.cut_short = True
            break
        try:
            for descriptor in procfs.descriptors(pid):
                if link := procfs.link(pid, f"fd/{descriptor}"):
                    name = os.path.basename(link.removesuffix(" (deleted)"))
                    found.by_name.setdefault(name, []).append(Opener(pid, int(descriptor)))
        except PermissionError:
            if (stat := procfs.read_stat(pid)) and not stat.ended:
                found.hidden_users.add(procfs.owner(pid))
        except OSError:
            continue
    return found


def parties(pids: set[int], most: int = 8) -> list[Party]:
    """Those that live, parents before the children that inherited from them."""
    found = []
    for pid in pids:
        if (stat := procfs.read_stat(pid)) and not stat.ended:
            above = [each.parent for _, each in islice(procfs.lineage(pid), _MAX_ANCESTORS) if each.parent > 1]
            found.append(Party(pid, procfs.program(pid), stat.state, above))
    return sorted(found, key=lambda party: (len(pids.intersection(party.ancestors)), party.pid))[:most]
