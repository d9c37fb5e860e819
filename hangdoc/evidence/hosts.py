"""A job on several hosts: how they were reached, which gave nothing, and the ranks that are only listed."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from hangdoc.evidence.ranges import runs

# What a shell, ssh and Slurm all take as one plain word, and never as an option.
HOST_NAME = re.compile(r"[A-Za-z0-9_:][A-Za-z0-9_.:@/-]{0,254}")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})")

GapReason = Literal["unreachable", "silent", "refused", "no-hangdoc", "other-version", "failed", "no-ranks"]


class Gap(Struct, omit_defaults=True):
    """A host that gave no rank."""

    host: str
    reason: GapReason
    detail: str = ""  # completes "Not read: HOST (...)"
    remedy: str = ""
    ranks: list[int] = []  # that it was seen to have, earlier in a watch


class Reach(Struct, omit_defaults=True):
    by: Literal["ssh", "slurm", "via", "folder", "files"]
    options: str = ""  # that would reach the hosts again
    slurm_job: int | None = None


class JobMark(Struct, frozen=True, omit_defaults=True):
    """What tells one job from another, on any of its hosts."""

    world_size: int | None = None
    key: str = ""  # a hash of its store's port and its run's id
    store: str | None = None  # a hash of that address; None on the store's own host, which may call it otherwise
    slurm_job: int | None = None

    def fits(self, other: JobMark) -> bool:
        pairs = ((self.world_size, other.world_size), (self.store, other.store))
        return self.key == other.key and all(None in pair or pair[0] == pair[1] for pair in pairs)


class EquivalenceClass(Struct):
    """Ranks that are alike in all that a diagnosis asks. Only the first few have their evidence in the snapshot."""

    spokesmen: list[str]  # ids
    ranks: list[int]  # the others, with their hosts and PIDs
    hosts: list[str]
    pids: list[int | None]


class Entry(Struct, array_like=True):
    id: str
    rank: int | None
    pid: int | None
    likeness: str  # equal within an equivalence class
    partners: list[int] = []  # in a small group on which it waits
    is_foreign: bool = False  # it belongs to another host that shares this one's processes


class Roster(Struct, omit_defaults=True):
    """What a host tells of its ranks before it is asked for their evidence."""

    entries: list[Entry]
    world_size: int | None = None
    dead: list[int] = []
    addresses: list[str] = []  # its ranks' own
    unanswering: list[str] = []  # those from which they get no answer


def fold_hosts(names: Iterable[str]) -> list[str]:
    """node01, node02 and gpu give ["gpu", "node[01-02]"]. Joined by commas, Slurm and `--hosts` take them."""
    folded, numbered = [], dict[tuple[str, int], list[int]]()
    for name in set(names):
        if found := _NUMBERED.fullmatch(name):
            numbered.setdefault((found[1], len(found[2])), []).append(int(found[2]))
        else:
            folded.append(name)
    for stem, width in sorted(numbered, reverse=True):  # node10 goes with node9, and node010 with node009
        if (stem, width - 1) in numbered and min(numbered[stem, width]) >= 10 ** (width - 1):
            numbered[stem, width - 1] += numbered.pop((stem, width))
    for (stem, width), numbers in numbered.items():
        parts = ["-".join(f"{end:0{width}}" for end in dict.fromkeys(run)) for run in runs(numbers)]
        folded.append(f"{stem}[{','.join(parts)}]" if len(numbers) > 1 else f"{stem}{parts[0]}")
    return sorted(folded)


def to_exclude(hosts: Iterable[str]) -> str | None:
    """As `sbatch --exclude` takes them."""
    return ",".join(fold_hosts(host.rpartition("@")[2] for host in hosts if HOST_NAME.fullmatch(host))) or None


def name_hosts(names: Iterable[str], most: int = 60) -> str:
    """For a sentence, so cut short past `most` characters."""
    distinct = set(names)
    text = ",".join(fold_hosts(distinct))
    return (
        text
        if len(text) <= most or len(distinct) == 1
        else f"{text[:most].rpartition(',')[0]},… ({len(distinct):,} hosts)"
    )
