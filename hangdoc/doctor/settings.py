"""The variables that a job started from here would get. Only those that a check asks for by name are ever shown."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hangdoc.collect.system import deadline
from hangdoc.evidence import redaction
from hangdoc.evidence.values import MASK

_SECONDS = 3.0
_LONGEST_FILE = 65536
_PLAIN_VALUE = re.compile(r"[\w^=,.:@ -]{0,120}", re.ASCII)
_HOST_COUNTS = ("SLURM_JOB_NUM_NODES", "SLURM_NNODES", "PET_NNODES", "NNODES")


@dataclass
class Settings:
    environment: Mapping[str, str]
    from_files: dict[str, tuple[str, str]] = field(default_factory=dict)  # the value, and the file
    unread_files: list[str] = field(default_factory=list)

    def get(self, name: str) -> str | None:
        return self.environment.get(name, self.from_files[name][0] if name in self.from_files else None)

    def number(self, name: str) -> int | None:
        """As C reads it: what follows the digits is ignored."""
        digits = re.match(r"\s*[+-]?\d{1,18}", self.get(name) or "", re.ASCII)
        return int(digits[0]) if digits else None

    def file_of(self, name: str) -> str | None:
        return self.from_files[name][1] if name in self.from_files and name not in self.environment else None

    def told(self, name: str) -> str:
        value = self.get(name) or ""
        shown = redaction.path(value) if _PLAIN_VALUE.fullmatch(value) else MASK
        return f"{name}={shown}" + (f" (in {file})" if (file := self.file_of(name)) else "")

    @property
    def spans_hosts(self) -> bool:
        """Whether a scheduler or launcher says so. Otherwise it is not known."""
        return any((self.number(name) or 0) > 1 for name in _HOST_COUNTS)

    @property
    def peer_to_peer_limit(self) -> str | None:
        """The setting that keeps NCCL's direct copies off the PCIe bus."""
        if self.number("NCCL_P2P_DISABLE") == 1:
            return "NCCL_P2P_DISABLE"
        return "NCCL_P2P_LEVEL" if self.get("NCCL_P2P_LEVEL") in ("LOC", "0", "NVL", "NVB") else None


def read(environment: Mapping[str, str], root: Path) -> Settings:
    """NCCL takes what the environment lacks from the user's file, and then from the system's."""
    found = Settings(environment)
    own = environment.get("NCCL_CONF_FILE") or os.path.join(environment.get("HOME", "/"), ".nccl.conf")
    files = [own, str(root / "etc/nccl.conf")]
    for file, text in zip(files, deadline.each(_text, files, _SECONDS), strict=True):
        if text is None:
            found.unread_files.append(redaction.path(file))
        for line in (text or "").splitlines():
            name, equals, value = line.partition("=")
            if equals and not name.startswith("#"):
                found.from_files.setdefault(name, (value, redaction.path(file)))
    return found


def _text(path: str) -> str | None:
    try:
        if not Path(path).is_file():
            return ""
        with open(path, errors="replace") as file:
            return file.read(_LONGEST_FILE)
    except OSError:
        return None
