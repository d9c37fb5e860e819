"""The files, folders and streams that `analyze` is given, as one snapshot."""

from __future__ import annotations

import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

from hangdoc.errors import CannotLook
from hangdoc.evidence import fileformat
from hangdoc.evidence.snapshot import Snapshot
from hangdoc.readers import Refused, Unreadable, plain_pickle
from hangdoc.readers.collection import Collection
from hangdoc.readers.excerpt import BLOCK, as_utf8, excerpt

MAX_FILES = 4096
MAX_DUMP_BYTES = 64 << 20
MAX_SNAPSHOT_BYTES = 1 << 30
MAX_UNPACKED_BYTES = 16 << 30
_BAR_FROM_BYTES = 32 << 20
_RECORDER_JSON = re.compile(rb'"(?:pg_config|profiling_name)"\s*:')
_REPORT = re.compile(rb'\{\s*"schema": ?\d+,\s*"verdict"')
_CONTROL = bytes(set(range(1, 32)) - set(b"\a\b\t\n\v\f\r\x1b"))
_WHAT_IS_READ = "Give logs, pasted stacks, Flight Recorder dumps, or a snapshot from `hangdoc dump --save FILE`."


def load(names: list[str], reports: list[Path]) -> Snapshot:
    paths = {path: path == name for name in names for path in _files_in(name)}
    if len(paths) > MAX_FILES:
        raise CannotLook(f"Got more than {MAX_FILES} files.", "Name the job's logs and dumps.")
    written = {path.resolve() for path in reports}
    for path in paths:
        if Path(path).resolve() in written:
            raise CannotLook(f"--report would overwrite the input {path}.", "Give the report another name.")
    collection, saved = Collection(), dict[str, Snapshot]()
    with _progress(sum(os.path.getsize(path) for path in paths if os.path.isfile(path))) as advance:
        for path, is_named in paths.items():
            try:
                if snapshot := _add(collection, path, advance):
                    saved[path] = snapshot
            except CannotLook as error:
                # One rank's empty log, or a checkpoint in the folder, must not cost the rest.
                if len(paths) == 1 or (is_named and not error.cause.endswith(" is empty.")):
                    raise
                collection.add_refused(path, error.cause.replace(path, "it", 1))
    if saved:
        return _of_snapshots(saved, [each.name for each in collection.files.transcripts if not each.refusal], paths)
    if all(each.refusal for each in collection.files.transcripts):
        raise CannotLook(f"Nothing in {', '.join(names[:3])} can be read.", _WHAT_IS_READ)
    return collection.snapshot()


def _of_snapshots(saved: dict[str, Snapshot], others: list[str], is_named: dict[str, bool]) -> Snapshot:
    """A folder of snapshots may hold the job's logs too. They would add nothing."""
    if any(is_named.get(path, True) for path in others):
        raise CannotLook(
            f"{next(iter(saved))} is a snapshot, and can be merged only with those of the job's other hosts.",
            "Analyze it without the other files.",
        )
    if len(saved) == 1:
        return next(iter(saved.values()))
    from hangdoc.supervise.cluster.saved import merged

    return merged(saved)


def _files_in(name: str) -> list[str]:
    """In a folder, only regular files: reading a job's pipe would steal its data."""
    if name == "-" or not os.path.isdir(name):
        return [name]

    def walk() -> Iterator[str]:
        for folder, folders, files in os.walk(name):
            folders[:] = sorted(each for each in folders if not each.startswith((".", "__pycache__")))
            paths = (os.path.join(folder, each) for each in sorted(files) if not each.startswith("."))
            yield from filter(os.path.isfile, paths)

    return list(islice(walk(), MAX_FILES + 1))


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    if total < _BAR_FROM_BYTES or not (sys.stderr and sys.stderr.isatty()):
        yield lambda count: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Reading", total=total)
        yield lambda count: bar.advance(task, count)


def _add(collection: Collection, path: str, advance: Callable[[int], None]) -> Snapshot | None:
    """Gives a saved snapshot, which is whole as it is."""
    shown = "Standard input" if path == "-" else path
    try:
        with open(0 if path == "-" else path, "rb") as file:
            return _sort(collection, "standard input" if path == "-" else path, as_utf8(_blocks(file, advance)))
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise CannotLook(f"{shown} is a damaged gzip file.", "Copy it again.") from None
    except OSError as error:
        raise CannotLook(f"Cannot read {shown}: {error.strerror}.", "Check the path.") from None
    except fileformat.NewerFormat as error:
        raise CannotLook(f"{shown} {error}.", "Upgrade hangdoc.") from None
    except fileformat.FormatError as error:
        raise CannotLook(f"{shown} {error}.", "Copy it again, or save a new one.") from None
    except Unreadable as error:
        why = error if isinstance(error, Refused) else "is not a whole Flight Recorder dump"
        raise CannotLook(f"{shown} {why}.", _WHAT_IS_READ) from None


def _blocks(file: io.BufferedReader, advance: Callable[[int], None]) -> Iterator[bytes]:
    stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    size = position = 0
    while block := stream.read(BLOCK):
        if (size := size + len(block)) > MAX_UNPACKED_BYTES:
            raise Refused(f"holds more than {MAX_UNPACKED_BYTES >> 30} GB")
        if file.seekable():
            advance(file.tell() - position)
            position = file.tell()
        yield block


def _sort(collection: Collection, name: str, blocks: Iterator[bytes]) -> Snapshot | None:
    first = list(islice(blocks, 2))
    start, blocks = b"".join(first), chain(first, blocks)
    is_json = start.lstrip()[:1] == b"{"
    if not start.strip() and len(first) < 2:
        raise Refused("is empty")
    if is_json and f'"{fileformat.FORMAT}"'.encode() in start:
        return fileformat.decode(_whole(blocks, MAX_SNAPSHOT_BYTES))
    if _REPORT.match(start):
        raise Refused("is a report of hangdoc's, which does not hold the evidence")
    if plain_pickle.is_pickle(start) or (is_json and _RECORDER_JSON.search(start)):
        collection.add_recorder_dump(name, _whole(blocks, MAX_DUMP_BYTES))
    elif start.startswith(b"PK\3\4") or len(start.translate(None, _CONTROL)) < 0.95 * len(start) - 8:
        raise Refused("is not text")
    else:
        collection.add_text(name, *excerpt(blocks))
    return None


def _whole(blocks: Iterator[bytes], most: int) -> bytes:
    data = bytearray()
    for block in blocks:
        data += block
        if len(data) > most:
            raise Refused(f"is larger than {most >> 20} MB, the limit for its kind")
    return bytes(data)
