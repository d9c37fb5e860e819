"""What a file's path says of whose code it is. The agent, which imports nothing of ours, has its own test."""

from __future__ import annotations

import re

PACKAGES_FOLDER = r"(?:site|dist)-packages"
_INSTALLED = re.compile(rf".*{PACKAGES_FOLDER}/")
_STANDARD = re.compile(r".*/lib(?:64)?/python\d\.\d+t?/")


def is_installed(file: str) -> bool:
    return bool(_INSTALLED.match(file))


def in_packages(file: str) -> str:
    """An installed file's path from the top of its package, as in `torch/nn/modules/module.py`. Else empty."""
    return file[found.end() :] if (found := _INSTALLED.match(file)) else ""


def short_file(file: str) -> str:
    return in_packages(file) or file.rpartition("/")[2]


def in_standard_library(file: str) -> str:
    """A standard module's path from the top of that library, as in `asyncio/events.py`. Else empty."""
    return file[found.end() :] if (found := _STANDARD.match(file)) and not is_installed(file) else ""
