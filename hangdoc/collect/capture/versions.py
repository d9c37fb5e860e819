"""Which releases of the frameworks a rank has installed. Nothing of them is imported or run."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from hangdoc.collect.rank import RankReader
from hangdoc.collect.system import deadline, procfs
from hangdoc.evidence import paths

_SECONDS = 1.0
_FRAMEWORKS = (
    "torch|deepspeed|transformers|accelerate|lightning|pytorch_lightning|megatron_core|ray|llamafactory|ms_swift"
    r"|trl|peft|nvidia_nccl_cu\d\d"
)
_INSTALLED = re.compile(rf"({_FRAMEWORKS})-(\d[\w.+!]{{0,63}})\.dist-info", re.ASCII)
_PACKAGES = re.compile(rf"/\S*?/{paths.PACKAGES_FOLDER}(?=/)")
_MAX_FOLDERS = 8


def add_versions(readers: list[RankReader]) -> None:
    """Once for each rank. While a read is stuck there is no new try: the packages may be on a dead mount."""
    # For a rank with no state, not even /proc answers.
    wanting = [each for each in readers if not each.rank.versions and each.rank.samples and each.rank.samples[-1].state]
    if not deadline.any_still_stuck():
        for reader, found in zip(wanting, deadline.each(installed, wanting, _SECONDS), strict=True):
            reader.rank.versions = found or {}


def installed(reader: RankReader) -> dict[str, str]:
    """From the names of pip's records, in the folders that the rank runs code from. None where two disagree."""
    files = {frame.file for frames in list(reader.stacks.values()) for frame in frames}
    folders = set(_PACKAGES.findall("\n".join([*files, procfs.read(reader.pid, "maps") or ""])))
    found: dict[str, set[str]] = {}
    for folder in sorted(folders)[:_MAX_FOLDERS]:
        with suppress(OSError, ValueError):
            for record in filter(None, map(_INSTALLED.fullmatch, os.listdir(procfs.reach(reader.pid, folder)))):
                found.setdefault(record[1].replace("_", "-"), set()).add(record[2])
    return {name: versions.pop() for name, versions in sorted(found.items()) if len(versions) == 1}
