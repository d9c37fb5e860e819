"""What can be said of ranks whose stacks could not be read. Without a stack, no cause is ever certain."""

from __future__ import annotations

from hangdoc.diagnose.core.verdict import Claim, Ground
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.findings.stackless import launches, logs, processes, records
from hangdoc.diagnose.findings.stackless.account import Account
from hangdoc.diagnose.model.result import Finding
from hangdoc.evidence.outside import Outside


def claims(case: Case) -> list[Claim]:
    found = [each.claim for each in _accounts(case)]
    return found if case.readable else [*found, Claim(Ground.REST, "No rank's stack could be read.")]


def explain(case: Case) -> Finding | None:
    return next((each.finding for each in _accounts(case) if each.finding), None)


def seen(case: Case) -> list[str]:
    """A sentence for each way in, whether or not it showed anything."""
    if case.readable or case.has_ended:
        return []
    outside = case.snapshot.outside
    others = [*logs.seen(outside), launches.seen(outside), *records.seen(outside)] if outside else []
    return list(filter(None, [processes.seen(case), *others]))


def _accounts(case: Case) -> list[Account]:
    """The most telling first."""
    outside = case.snapshot.outside or Outside()
    if case.readable:  # RAS sees other hosts too, and communicators that are not torch's
        beyond = (launches.progress(case, outside), launches.unresponsive(outside), launches.difference(outside))
        return [each for each in beyond if each and case.all_wait]
    found = (
        launches.progress(case, outside),
        records.mismatch(outside),
        launches.unresponsive(outside),
        records.lag(outside),
        launches.difference(outside),
        logs.timeout(case, outside),
    )
    return [each for each in found if each]
