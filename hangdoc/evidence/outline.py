"""A saved snapshot whose ranks are decoded one at a time. As objects they take five times the room of their JSON.

Not in fileformat.py, since the portable collector has no `Raw`.
"""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Raw, Struct
from msgspec.structs import asdict, replace

from hangdoc.evidence import fileformat
from hangdoc.evidence.snapshot import Rank, Snapshot


class _Unread(Snapshot):
    ranks: list[Raw]  # type: ignore[assignment]


class _File(fileformat.Header):
    snapshot: _Unread


class _Label(Struct):
    id: str
    host: str | None = None


def outline_of(data: bytes | bytearray) -> tuple[Snapshot, Callable[[Rank], Rank]]:
    """Its ranks have only id and host. The function gives one whole, and only then is that checked."""
    fields = asdict(fileformat.opened(data, _File).snapshot)
    unread = fields.pop("ranks")
    labels = (fileformat.parsed(each, _Label) for each in unread)
    blank = Rank("")  # all share its empty lists
    outline = Snapshot([replace(blank, id=label.id, host=label.host) for label in labels], **fields)
    fileformat.check_references(outline)
    by_id = {rank.id: each for rank, each in zip(outline.ranks, unread, strict=True)}

    def read(label: Rank) -> Rank:
        rank = fileformat.parsed(by_id[label.id], Rank)
        fileformat.admit(outline, rank)
        return rank

    return outline, read
