"""One module per signature id."""

from __future__ import annotations

from typing import Protocol

from hangdoc.diagnose.case import Case
from hangdoc.diagnose.result import Finding
from hangdoc.diagnose.signatures import zero3_divergent_module, zero3_unsynced_generate


class Signature(Protocol):
    ID: str

    def check(self, case: Case) -> Finding | None: ...


# Narrower ones first. `unknown` is not here: it speaks only when none of these does.
SIGNATURES: tuple[Signature, ...] = (zero3_unsynced_generate, zero3_divergent_module)
