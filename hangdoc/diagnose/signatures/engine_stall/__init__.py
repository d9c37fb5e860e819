"""An inference engine has a request or an update in hand and waits for a worker, and no narrower cause is known."""

from __future__ import annotations

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.model.result import Finding
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.diagnose.signatures.engine_stall import of_a_trainer, of_an_engine
from hangdoc.diagnose.signatures.engine_stall.advice import ID
from hangdoc.diagnose.signatures.engine_stall.logged import suggest

__all__ = ["ID", "TRAITS", "check", "suggest"]

TRAITS = Traits(Tier.ENGINE, is_default=True)


def check(case: Case) -> Finding | None:
    return of_an_engine.check(case) if case.is_an_engine else of_a_trainer.check(case)
