"""What may be shown of a rank's error. A library can put any variable into its message."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hangdoc.evidence import redaction
from hangdoc.evidence.values import MASK

_SHORTEST_SECRET, _SHORTEST_UNNAMED_SECRET = 3, 8
_LONGEST = 300
_SOURCE_PLACE = re.compile(r"\[(?:enforce fail at )?\S+\.(?:cc|cpp|h):\d+\] ?")


def shown(error: str, environment: Mapping[str, str]) -> str:
    for value in sorted(_to_hide(environment), key=len, reverse=True):
        error = error.replace(value, MASK)
    first, *rest = error.strip().splitlines() or [""]
    # torch's first line only says that NCCL failed. NCCL's own words come last.
    if "Last error:" in rest[:-1]:
        first = rest[rest.index("Last error:") + 1]
    line = redaction.path(_SOURCE_PLACE.sub("", first))
    return line if len(line) <= _LONGEST else line[:_LONGEST] + MASK


def _to_hide(environment: Mapping[str, str]) -> set[str]:
    return {
        part
        for name, value in environment.items()
        for part in (value, *value.splitlines())
        if (redaction.is_secret_name(name) and len(part) >= _SHORTEST_SECRET)
        or (len(part) >= _SHORTEST_UNNAMED_SECRET and not part.startswith("/"))
    }
