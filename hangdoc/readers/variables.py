"""The little that is kept of `py-spy dump --locals`: whole numbers, and which variables are None or a tensor."""

from __future__ import annotations

import re

from hangdoc.evidence import redaction
from hangdoc.evidence.snapshot import Frame
from hangdoc.evidence.values import Value

_MAX_VARIABLES = 64
_SHOWN = re.compile(r"([A-Za-z_]\w{0,60}): (?:(\d{1,9})|(None)|<Tensor at 0x\w{1,16}>)")
_PLUMBING = ("torch/", "deepspeed/", "<")
_PEERS = ("src", "dst")


def keep(variables: dict[int, dict[str, Value]], frames: list[Frame], text: str) -> None:
    """A line of the last of these frames."""
    found = _SHOWN.fullmatch(text) if frames else None
    if not found or redaction.is_secret_name(found[1]):
        return
    if found[1] in _PEERS or not frames[-1].short_file.startswith(_PLUMBING):
        own = variables.setdefault(len(frames) - 1, {})
        if len(own) < _MAX_VARIABLES:
            own[found[1]] = Value("int", scalar=int(found[2])) if found[2] else Value("none" if found[3] else "tensor")
