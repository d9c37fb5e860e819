"""Versions that the frameworks log, or that a paste of `ds_report`, `collect_env` or `pip freeze` gives."""

from __future__ import annotations

import re

from hangdoc.readers.cleanup import Line

_NUMBER = r"(\d{1,3}\.\d{1,3}[\w.+]{0,40})"
_STATED = {
    "Python": rf"^Python (?:v|version: ){_NUMBER}",
    "torch": rf"(?:^PyTorch version:|^torch version \.+|^torch==) ?{_NUMBER}",
    "deepspeed": rf"(?:DeepSpeed info: version=|^deepspeed info \.+ |^deepspeed==){_NUMBER}",
    "transformers": rf"^(?:- `transformers` version: |transformers==){_NUMBER}",
    "accelerate": rf"^(?:- `?Accelerate`? version: |accelerate==){_NUMBER}",
    "NCCL": rf"\bNCCL version {_NUMBER}",
}
_PATTERNS = {name: re.compile(pattern, re.ASCII) for name, pattern in _STATED.items()}
_MENTIONS = re.compile(r"version|==|^Python v|^deepspeed info")


class Versions:
    def __init__(self) -> None:
        self._found: dict[str, set[str]] = {}

    def read(self, lines: list[Line]) -> None:
        for text in filter(_MENTIONS.search, (line.text.strip() for line in lines)):
            for name, pattern in _PATTERNS.items():
                if found := pattern.search(text):
                    self._found.setdefault(name, set()).add(found[1])

    def agreed(self) -> dict[str, str]:
        """A line seldom says which rank it is about, so two versions of one package give none."""
        return {name: min(versions) for name, versions in self._found.items() if len(versions) == 1}
