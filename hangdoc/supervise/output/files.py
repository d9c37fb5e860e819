"""Writes snapshots and reports."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hangdoc.collect.system import deadline
from hangdoc.errors import CannotLook

_WRITE_SECONDS = 10.0


@dataclass
class Content:
    path: Path
    data: bytes
    appends: bool = False


def check_writable(reports: list[Path], save: Path | None) -> None:
    """Before the look, so that a week of watching does not end in a typo or a full disk."""
    paths = [*reports, *filter(None, [save])]
    for failure in _attempt(paths, lambda index: _check(paths[index])):
        raise failure
    if save and save.resolve() in (path.resolve() for path in reports):
        raise CannotLook(f"--save and --report both name {save}.", "Give each a file of its own.")


def check_folder(folder: Path) -> None:
    """Makes it, if need be."""

    def check(_: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        _check(folder / f".probe-{os.urandom(8).hex()}")

    for failure in _attempt([folder], check):
        raise CannotLook(f"Cannot use {folder} for --share: {failure.cause.rpartition(': ')[2]}", failure.remedy)


def _check(path: Path) -> None:
    if path.is_dir():
        raise CannotLook(f"Cannot write {path}: it is a folder.", "Give the name of a file.")
    if not path.parent.is_dir():
        raise CannotLook(
            f"Cannot write {path}: there is no folder {path.parent}.", "Create it, or choose another path."
        )
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise CannotLook(f"Cannot write {path}: permission denied.", "Choose another path.")
    if _is_replaced(path):
        with tempfile.TemporaryFile(dir=path.resolve().parent, buffering=0) as probe:
            probe.write(b"\n")


def write(contents: list[Content]) -> list[CannotLook]:
    """All at once, so that one path that blocks costs no other. Gives the failures."""
    return _attempt([content.path for content in contents], lambda index: _write(contents[index]))


def _attempt(paths: list[Path], work: Callable[[int], None]) -> list[CannotLook]:
    def attempt(index: int) -> list[CannotLook]:
        try:
            work(index)
        except OSError as error:
            return [CannotLook(f"Cannot write {paths[index]}: {error.strerror}.", "Choose another path.")]
        except CannotLook as error:
            return [error]
        return []

    failures = []
    for path, outcome in zip(paths, deadline.each(attempt, range(len(paths)), _WRITE_SECONDS), strict=True):
        late = CannotLook(f"Writing {path} did not finish in {_WRITE_SECONDS:g} s.", "Choose a path on a local disk.")
        failures += [late] if outcome is None else outcome
    return failures


def _is_replaced(path: Path) -> bool:
    """Not /dev/stdout or a pipe, nor a file in a folder that is closed to us."""
    return not path.exists() or (path.is_file() and os.access(path.resolve().parent, os.W_OK))


def _write(content: Content) -> None:
    if content.appends or not (_is_replaced(content.path) and _replace(content.path.resolve(), content.data)):
        with content.path.open("ab" if content.appends else "wb") as file:
            file.write(content.data)


def _replace(path: Path, data: bytes) -> bool:
    """An earlier file of that name survives a failed write. False if a new one cannot get the same readers."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".hangdoc-") as folder:
        draft = Path(folder, "draft")
        draft.touch()
        if path.exists():
            try:
                earlier = path.stat()
                os.chown(draft, earlier.st_uid, earlier.st_gid)
                shutil.copystat(path, draft)  # the mode and the ACL
            except OSError:
                return False
        draft.write_bytes(data)
        draft.replace(path)
    return True
