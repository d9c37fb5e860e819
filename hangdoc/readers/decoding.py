"""Bytes in whichever encoding, as UTF-8."""

from __future__ import annotations

import codecs
import json
from collections.abc import Iterator
from itertools import chain


def as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """PowerShell's `>` writes UTF-16. What programs log is ASCII, so the encodings that extend it need no guess."""
    first = next(blocks, b"")
    encoding, blocks = json.detect_encoding(first), chain([first], blocks)
    return blocks if encoding == "utf-8" else map(str.encode, codecs.iterdecode(blocks, encoding, "replace"))
