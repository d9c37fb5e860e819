"""The files, folders and streams that `analyze` is given, as one snapshot."""

from __future__ import annotations

import io
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, count, dropwhile, islice
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from hangdoc.errors import CannotLook
from hangdoc.evidence import fileformat
from hangdoc.evidence.outline import outline_of
from hangdoc.evidence.snapshot import Snapshot
from hangdoc.readers import Refused, Unreadable, plain_pickle
from hangdoc.readers.archives import MAX_FILES, Member, Unpacker, is_hidden
from hangdoc.readers.collection import Collection
from hangdoc.readers.decoding import as_utf8
from hangdoc.readers.excerpt import BLOCK, excerpt

MAX_DUMP_BYTES = 64 << 20
MAX_SNAPSHOT_BYTES = 1 << 30
_BAR_FROM_BYTES = 32 << 20
_RECORDER_JSON = re.compile(rb'"(?:pg_config|profiling_name)"\s*:')
_SNAPSHOT = re.compile(rb'\{\s*"format": ?"%b"' % fileformat.FORMAT.encode())
_REPORT = re.compile(rb'\{\s*"schema": ?\d+,\s*"verdict"')
_CONTROL = bytes(set(range(1, 32)) - set(b"\a\b\t\n\v\f\r\x1b"))
_HOLE = bytes(8)
_WHAT_IS_READ = "Give logs, pasted stacks, Flight Recorder dumps, or a snapshot from `hangdoc dump --save FILE`."


class _Content(NamedTuple):
    """An archive is unpacked to its end before any of it is parsed, so that one past a limit is refused at once."""

    kind: Literal["snapshot", "dump", "text"]
    data: bytes | bytearray
    skimmed: bool = False
    lost_trouble: bool = False
    is_packed: bool = True


def load(names: list[str], reports: list[Path]) -> Snapshot:
    paths = {path: path == name for name in names for path in _files_in(name)}
    _check_count(len(paths))
    written = {path.resolve() for path in reports}
    for path in paths:
        if Path(path).resolve() in written:
            raise CannotLook(f"--report would overwrite the input {path}.", "Give the report another name.")
    collection, saved = Collection(), dict[str, Snapshot]()
    logs, has_named_logs = collection.files.logs, False

    @contextmanager
    def leaving_out(name: str, is_named: bool, is_alone: bool) -> Iterator[None]:
        """One rank's empty log, or a checkpoint in the folder, must not cost the rest."""
        try:
            yield
        except (OSError, fileformat.FormatError, Unreadable) as error:
            if is_alone or (is_named and str(error) != "is empty"):
                raise _explained(error, "Standard input" if name == "standard input" else name) from None
            collection.add_refused(name, _explained(error, "it").cause)

    with _progress(sum(os.path.getsize(path) for path in paths if os.path.isfile(path))) as advance:
        for path, is_named in paths.items():
            name, members = "standard input" if path == "-" else path, list[Member[_Content]]()
            with leaving_out(name, is_named, len(paths) == 1), open(0 if path == "-" else path, "rb") as file:
                keep = partial(_keep, snapshots=count())
                members = Unpacker(keep, os.fstat(file.fileno()).st_size or None, advance).members(name, file)
            _check_count(len(logs) + len(saved) + len(members))
            is_alone = len(paths) == len(members) == 1
            for member in members:
                with leaving_out(member.name, is_named and member.name == name, is_alone):
                    if snapshot := _add(collection, member, is_alone):
                        saved[member.name] = snapshot
                    has_named_logs |= is_named and member.name == name and not snapshot
    if saved:
        return _of_snapshots(saved, has_named_logs)
    if all(each.refusal for each in logs):
        raise CannotLook(f"Nothing in {', '.join(names[:3])} can be read.", _WHAT_IS_READ)
    return collection.snapshot()


def _check_count(files: int) -> None:
    if files > MAX_FILES:
        raise CannotLook(f"Got more than {MAX_FILES} files.", "Name the job's logs and dumps.")


def _of_snapshots(saved: dict[str, Snapshot], has_named_logs: bool) -> Snapshot:
    """A folder of snapshots may hold the job's logs too. They would add nothing."""
    if has_named_logs:
        raise CannotLook(
            f"{next(iter(saved))} is a snapshot, and can be merged only with those of the job's other hosts.",
            "Analyze it without the other files.",
        )
    if len(saved) == 1:
        return next(iter(saved.values()))
    from hangdoc.supervise.cluster.saved_parts import merged

    return merged(saved)


def _files_in(name: str) -> list[str]:
    """In a folder, only regular files: reading a job's pipe would steal its data."""
    if name == "-" or not os.path.isdir(name):
        return [name]

    def walk() -> Iterator[str]:
        for folder, folders, files in os.walk(name):
            folders[:] = sorted(each for each in folders if not is_hidden(each))
            paths = (os.path.join(folder, each) for each in sorted(files) if not is_hidden(each))
            yield from filter(os.path.isfile, paths)

    return list(islice(walk(), MAX_FILES + 1))


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    if total < _BAR_FROM_BYTES or not (sys.stderr and sys.stderr.isatty()):
        yield lambda size: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Reading", total=total)
        yield lambda size: bar.advance(task, size)


def _explained(error: Exception, shown: str) -> CannotLook:
    if isinstance(error, OSError):
        return CannotLook(f"Cannot read {shown}: {error.strerror}.", "Check the path.")
    if isinstance(error, fileformat.NewerFormat):
        return CannotLook(f"{shown} {error}.", "Upgrade hangdoc.")
    if isinstance(error, fileformat.FormatError):
        return CannotLook(f"{shown} {error}.", "Copy it again, or save a new one.")
    if isinstance(error, Refused):
        return CannotLook(f"{shown} {error}.", error.remedy or _WHAT_IS_READ)
    return CannotLook(f"{shown} is not a whole Flight Recorder dump.", _WHAT_IS_READ)


def _keep(file: io.BufferedReader, snapshots: Iterator[int]) -> _Content:
    blocks: Iterator[bytes] = iter(partial(file.read, BLOCK), b"")
    if plain_pickle.is_pickle(file.peek(BLOCK)):
        return _Content("dump", zlib.compress(_whole(blocks, MAX_DUMP_BYTES), 1))
    if file.peek(BLOCK).startswith(_HOLE):  # a log that was emptied while the job went on writing at its old place
        blocks = dropwhile(lambda block: not block, (block.lstrip(b"\0") for block in blocks))
    blocks = as_utf8(blocks)
    first = list(islice(blocks, 2))
    start, blocks = b"".join(first), chain(first, blocks)
    is_json = start.lstrip()[:1] == b"{"
    if not start.strip() and len(first) < 2:
        raise Refused("is empty")
    if is_json and f'"{fileformat.FORMAT}"'.encode() in start:
        # Most streams hold one, and packing that would only cost time.
        whole, packs = _whole(blocks, MAX_SNAPSHOT_BYTES), next(snapshots) > 0
        return _Content("snapshot", zlib.compress(whole, 1) if packs else whole, is_packed=packs)
    if _SNAPSHOT.search(start, 0, 300):  # as in Markdown's fence. Further down, the log around it is worth reading.
        raise Refused("is a snapshot with other text around it", "Remove all that stands outside its braces.")
    if _REPORT.match(start):
        raise Refused("is a report of hangdoc's, which does not hold the evidence")
    if is_json and _RECORDER_JSON.search(start):
        return _Content("dump", zlib.compress(_whole(blocks, MAX_DUMP_BYTES), 1))
    # Any bytes pass for UTF-16, but then hold next to no ASCII.
    is_foreign = len(start.decode("ascii", "ignore")) < len(start) / 20
    if is_foreign or len(start.translate(None, _CONTROL)) < 0.95 * len(start) - 8:
        raise Refused("is not text")
    data, skimmed, lost_trouble = excerpt(blocks)
    return _Content("text", zlib.compress(data, 1), skimmed, lost_trouble)


def _whole(blocks: Iterator[bytes], most: int) -> bytearray:
    whole = bytearray()
    for block in blocks:
        whole += block
        if len(whole) > most:
            raise Refused(f"is larger than {most >> 20} MB, the limit for its kind")
    return whole


def _sampled(data: bytes | bytearray) -> Snapshot:
    """Of a large job, only the ranks that a diagnosis compares. It cannot be merged after that."""
    from hangdoc.diagnose.pipeline.cluster import crowds

    outline, read = outline_of(data)
    if crowds.is_too_large(outline) and not (outline.outside and outline.outside.files):
        return crowds.with_crowds(outline, read)
    return replace(outline, ranks=list(map(read, outline.ranks)))


def _add(collection: Collection, member: Member[_Content], is_alone: bool) -> Snapshot | None:
    """Gives a saved snapshot, which is whole as it is."""
    content = member.content
    if isinstance(content, Refused):
        raise content
    data = zlib.decompress(content.data) if content.is_packed else content.data
    if content.kind == "snapshot":
        return _sampled(data) if is_alone else fileformat.decode(data)
    if content.kind == "dump":
        collection.add_recorder_dump(member.name, bytes(data))
    else:
        collection.add_text(member.name, data.decode(errors="replace"), content.skimmed, content.lost_trouble)
    collection.files.logs[-1].cut_short = member.cut_short
    return None
