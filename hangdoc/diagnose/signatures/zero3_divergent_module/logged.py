"""What logs and pastes suggest of ranks that ran different modules under ZeRO-3."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoc.diagnose.core.roots import Root
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.logs import first_line, last_line
from hangdoc.diagnose.facts.roots import ends_without_a_stack
from hangdoc.diagnose.facts.workload import model_shows
from hangdoc.diagnose.findings import sharded
from hangdoc.diagnose.findings.hints import Hints
from hangdoc.diagnose.fixes import data
from hangdoc.diagnose.frameworks import pasted
from hangdoc.diagnose.model.result import Fix, Hint, Support
from hangdoc.diagnose.signatures.zero3_divergent_module import fixes

ID = "zero3-divergent-module"


def _fixes(case: Case) -> list[Fix]:
    """Nothing that the files show to be in place already."""
    dummy, leaf, zero2 = fixes.in_general()
    if case.logs.settings.leaf_modules:
        return [dummy, data.SAME_BATCHES, zero2]
    return [leaf, dummy, zero2] if model_shows(case, pasted.EXPERTS) else [dummy, data.SAME_BATCHES, leaf, zero2]


_hint = Hints(ID, sharded.WHY, _fixes)


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    logs = case.logs
    if logs.events("order-differs"):
        yield _hint(case, Support.STATED, "ZeRO-3 found that the ranks ran different modules.")
    seen = "ZeRO-3 logged that a rank left the recorded order of modules." * logs.ends_in("trace-left")
    yield from sharded.suggest(_hint, case, root, "zero3", seen)
    # Many healthy jobs log that at every step.
    only_at_last = (0 < first_line(each, "trace-left") >= last_line(each, "step", "finished") for each in logs.files)
    if any(only_at_last) and ends_without_a_stack(case, root):
        yield _hint(case, Support.HINTED, "The log stops where a rank left ZeRO-3's recorded order of modules.")
