"""What can be said of a job none of whose stacks could be read. Without a stack, no cause is ever certain."""

from __future__ import annotations

from hangdoc.diagnose.case import Case
from hangdoc.diagnose.outside import launches, logs, processes, records
from hangdoc.diagnose.outside.account import Account
from hangdoc.diagnose.result import Finding, Verdict
from hangdoc.evidence.outside import Outside


def decide(case: Case) -> tuple[Verdict, str]:
    accounts = _accounts(case)
    if any(rank.last and rank.last.traced for rank in case.ranks):  # whoever is at the debugger may yet act
        accounts = [each for each in accounts if each.verdict != "hung"]
    chosen = next((each for each in accounts if each.verdict == "hung"), next(iter(accounts), None))
    return (chosen.verdict, chosen.reason) if chosen else ("inconclusive", "No rank's stack could be read.")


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
    if case.readable:
        return []
    outside = case.snapshot.outside or Outside()
    found = (
        launches.progress(case, outside),
        records.mismatch(outside),
        launches.unresponsive(outside),
        records.lag(outside),
        launches.difference(outside),
        logs.timeout(case, outside),
    )
    return [each for each in found if each]
