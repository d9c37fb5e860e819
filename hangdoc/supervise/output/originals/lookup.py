"""Where the job's files may be, seen from here: in its container, where it had them, or in a copy of its project."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hangdoc.evidence.snapshot import Snapshot
from hangdoc.supervise.output.originals.original import Missing, Original, Unusable, read_original


@dataclass(frozen=True)
class Place:
    """Its paths are free of links, which `patch` and `git apply` refuse to follow."""

    folder: str  # stands for the job's working folder
    paths: dict[str, str]  # by the job's names for the files
    root: str = ""  # our way into the container whose paths these are


def find(snapshot: Snapshot, files: list[str], new: list[str], is_live: bool) -> tuple[Place, dict[str, Original]]:
    """The first place where all `files` are as the snapshot saw them. This can block."""
    causes: list[Unusable] = []
    for place in _places(snapshot, [*files, *new], is_live, has_old_files=bool(files)):
        try:
            if not (files or os.path.isdir(place.root + place.folder)):
                raise Missing(f"There is no folder {place.folder}.")
            return place, {file: _read(snapshot, file, place) for file in files}
        except Missing as cause:
            causes.append(cause)
        except Unusable as cause:
            causes.insert(sum(not isinstance(each, Missing) for each in causes), cause)
    raise causes[0]


def _read(snapshot: Snapshot, file: str, place: Place) -> Original:
    path = place.paths[file]
    return read_original(snapshot, file, place.root + path, path if os.path.exists(place.root + path) else file)


def _places(snapshot: Snapshot, files: list[str], is_live: bool, has_old_files: bool) -> Iterator[Place]:
    here = Path.cwd()
    known = next((rank.config.folder for rank in snapshot.ranks if rank.config and rank.config.folder), None)
    folder = here / (known or "")
    paths = {file: Path(os.path.normpath(folder / file)) for file in files}
    rank, as_it_was = snapshot.ranks[0], [_place(folder, paths)]
    if is_live and rank.container and rank.pid and not snapshot.reach:
        as_it_was.insert(0, _in_container(rank.pid, known or "/", files))
    # Whoever works in a copy means to edit that. A new file alone cannot show that this is one.
    here_first = has_old_files and (not is_live or rank.container is not None)
    yield from [] if here_first else as_it_was
    # The current folder may stand for the job's own, or for any above its files.
    shared = Path(os.path.commonpath([path.parent for path in paths.values()]))
    for top in dict.fromkeys([folder, shared, *shared.parents]):
        moved = {file: here / os.path.relpath(path, top) for file, path in paths.items()}
        yield _place(here / folder.relative_to(top) if known and folder.is_relative_to(top) else here, moved)
    yield from as_it_was if here_first else []


def _place(folder: Path, paths: dict[str, Path]) -> Place:
    return Place(os.path.realpath(folder), {file: os.path.realpath(path) for file, path in paths.items()})


def _in_container(pid: int, folder: str, files: list[str]) -> Place:
    from hangdoc.collect.system import procfs

    root = procfs.through(pid, "root")
    return Place(folder, {file: procfs.reach(pid, file).removeprefix(root) for file in files}, root)
