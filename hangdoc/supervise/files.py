"""Snapshots and reports on disk."""

from __future__ import annotations

import os
import sys
import tempfile
import zlib
from pathlib import Path

from hangdoc.collect import deadline
from hangdoc.errors import CannotLook
from hangdoc.evidence import fileformat
from hangdoc.evidence.snapshot import Snapshot

_WRITE_SECONDS = 20.0
_MAX_BYTES = 1 << 30
_SAVE_ONE = "Make one from a live job with `hangdoc dump --all-ranks --save FILE`."


def check_writable(path: Path) -> None:
    """Before the look, so that a week of watching does not end in a typo."""
    if path.is_dir():
        raise CannotLook(f"Cannot write {path}: it is a folder.", "Give the name of a file.")
    if not path.parent.is_dir():
        raise CannotLook(
            f"Cannot write {path}: there is no folder {path.parent}.", "Create it, or choose another path."
        )
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise CannotLook(f"Cannot write {path}: permission denied.", "Choose another path.")


def write(path: Path, data: bytes) -> None:
    try:
        done = deadline.within(_WRITE_SECONDS, lambda: _replace(path, data))
    except OSError as error:
        raise CannotLook(f"Cannot write {path}: {error.strerror}.", "Choose another path.") from None
    if not done:
        raise CannotLook(f"Writing {path} did not finish in {_WRITE_SECONDS:g} s.", "Choose a path on a local disk.")


def _replace(path: Path, data: bytes) -> bool:
    """An earlier file of that name survives a failed write."""
    if path.exists() and not path.is_file():  # /dev/stdout, or a pipe
        path.write_bytes(data)
        return True
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".hangdoc-") as folder:
        draft = Path(folder, "draft")
        draft.write_bytes(data)
        draft.replace(path)
    return True


def load_snapshot(name: str) -> Snapshot:
    shown = "Standard input" if name == "-" else name
    try:
        return fileformat.decode(_read(name))
    except IsADirectoryError:
        raise CannotLook(f"{shown} is a folder.", "Give the snapshot file in it.") from None
    except (EOFError, zlib.error):
        raise CannotLook(f"{shown} is a damaged gzip file.", "Copy it again.") from None
    except OSError as error:
        raise CannotLook(f"Cannot read {shown}: {error.strerror}.", "Check the path.") from None
    except fileformat.NewerFormat as error:
        raise CannotLook(f"{shown} {error}.", "Upgrade hangdoc.") from None
    except fileformat.NotASnapshot as error:
        raise CannotLook(
            f"{shown} {error}.", f"{_SAVE_ONE} Logs, pasted stacks and --json reports cannot be read."
        ) from None
    except fileformat.FormatError as error:
        raise CannotLook(f"{shown} {error}.", "Copy it again, or save a new one.") from None


def _read(name: str) -> bytes:
    with sys.stdin.buffer if name == "-" else open(name, "rb") as file:
        data = file.read(_MAX_BYTES)
    if data[:2] != b"\x1f\x8b":
        return data
    inflater = zlib.decompressobj(wbits=31)
    inflated = inflater.decompress(data, _MAX_BYTES)
    if not inflater.eof:
        raise EOFError
    return inflated
