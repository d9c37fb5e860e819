"""A metric that Lightning is to average over all ranks, and that only some have logged."""

from __future__ import annotations

import ast

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import named
from hangdoc.diagnose.facts.hooks import LoneMetric
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.chain import chain_start
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.model.result import Finding, Fix
from hangdoc.diagnose.signatures.collective_mismatch.fixes import ID
from hangdoc.diagnose.source.syntax import last_line

_WHY = "Lightning averages each such metric with a collective of its own, so all ranks must log the same ones."
_EVERYWHERE = Fix(
    "Or log it on every rank in each step: a sum and a count, both 0 where there is nothing to report.",
    'Give both reduce_fx="sum", and divide them afterwards.',
    "One more tiny collective.",
)


def finding(case: Case, metric: LoneMetric) -> Finding:
    ranks, scope = metric.logged_on, metric.deed.level.scope
    summary = f"Only {named(ranks)} logged a metric with sync_dist=True, which needs {named(metric.others)} too."
    found = draft.new_finding(ID, "high" if metric.is_sure else "medium", summary, _WHY, case, ranks)
    draft.point_at(found, case, scope.location(metric.guard.line), last_line(metric.deed.node))
    found.related_locations = [each.level.scope.location(each.node.lineno) for each in metric.logs]
    found.chain = [*chain_start(case, draft.ids(ranks)), draft.at_their_activities(case, ranks)]
    calls = {each.node: each.level.scope.file for each in metric.logs if isinstance(each.node, ast.Call)}
    written = [
        edits.with_keyword(case.code, file, call, "sync_dist", "False", in_place=True) for call, file in calls.items()
    ]
    alone = Fix(
        "Log it without sync_dist.",
        "No checkpoint, scheduler or early stop may then go by it, since the ranks' values differ.",
        "The logger gets rank 0's own value, and not the mean of all ranks.",
        edits.merged([each for each in written if each]) if all(written) else [],
    )
    found.fixes = [alone, _EVERYWHERE]
    return found
