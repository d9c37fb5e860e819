"""What the job's log files show."""

from __future__ import annotations

import os

from hangdoc.diagnose.core.verdict import Claim, Ground
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import in_order, sentence
from hangdoc.diagnose.findings.stackless.account import UNKNOWN, Account
from hangdoc.diagnose.findings.stackless.processes import ASLEEP, condition
from hangdoc.diagnose.model.result import Finding
from hangdoc.evidence.outside import Log, Outside, Timeout
from hangdoc.evidence.ranges import name_ranks


def seen(outside: Outside) -> list[str]:
    if not outside.logs:
        return ["No log file with output is in reach. Pipes and terminals are never read."]
    newest = min(outside.logs, key=lambda log: log.silent_seconds)
    which = os.path.basename(newest.path)
    which = f"The log {which}" if len(outside.logs) == 1 else f"Of {len(outside.logs)} logs the newest, {which},"
    if newest.grew:
        return [f"{which} grew while hangdoc looked."]
    seconds = newest.silent_seconds
    return [f"{which} has been silent for {f'{seconds:.0f} s' if seconds < 120 else f'{seconds / 60:.0f} min'}."]


def timeout(case: Case, outside: Outside) -> Account | None:
    found = [(log, each) for log in outside.logs for each in log.timeouts]
    if not found:
        return None
    writers = [_writer(log, each) for log, each in found]
    gave_up = in_order(filter(None, writers))
    logged = {id for log in outside.logs for id in log.ids}
    # A rank that was in the collective would have timed out too.
    silent = in_order(logged.difference(gave_up)) if None not in writers else []
    log, first = found[0]
    call = (first.operation or "a collective") + (f" (call {first.sequence})" if first.sequence is not None else "")
    who = sentence(name_ranks(gave_up)) if gave_up else "A rank"
    summary = f"{who} gave up on {call} after {first.seconds:g} s"
    summary += f", and {name_ranks(silent)} logged no timeout." if silent else "."
    explanation = "A rank that times out was waiting. The cause is more likely a rank that did not."
    finding = Finding(UNKNOWN, "low", summary, explanation, silent, evidence=[f"{log.path} ends in that timeout."])
    if _nothing_follows(case, outside):
        return Account(
            Claim(Ground.TIMEOUT, "The log ends in a collective's timeout, and no rank has moved since."),
            finding,
        )
    return Account(Claim(Ground.REST, "The log ends in a collective's timeout, but the job may have gone on."), finding)


def _writer(log: Log, timeout: Timeout) -> str | None:
    if timeout.rank is not None:
        return str(timeout.rank)
    return log.ids[0] if len(log.ids) == 1 else None


def _nothing_follows(case: Case, outside: Outside) -> bool:
    """A job can catch the error and work on in silence, or sleep before it tries again."""
    if case.snapshot.only_rank_asked_for or any(log.grew for log in outside.logs):
        return False
    # The kernel hides where a process sleeps from some readers.
    waits = [rank.last.kernel_wait if rank.last else "" for rank in case.ranks]
    at_rest = all(condition(case, rank) == ASLEEP and case.is_settled(rank) for rank in case.ranks)
    return at_rest and all(wait and "nanosleep" not in wait for wait in waits)
