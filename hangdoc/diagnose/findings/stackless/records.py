"""The ranks' Flight Recorders, side by side."""

from __future__ import annotations

from hangdoc.diagnose.core.divergence import by_key
from hangdoc.diagnose.core.verdict import Claim, Ground
from hangdoc.diagnose.facts.case import SETTLED_SECONDS
from hangdoc.diagnose.facts.describe import are, in_order, listed, verb
from hangdoc.diagnose.facts.dumps import by_group, graph_of_dumps
from hangdoc.diagnose.findings.stackless.account import MISMATCH, SAME_ORDER, Account, lagging
from hangdoc.diagnose.frameworks import own_frame
from hangdoc.diagnose.model.ops import Op
from hangdoc.diagnose.model.result import Finding, Link, Location
from hangdoc.evidence.outside import Call, GroupRecord, Outside, RecorderGap
from hangdoc.evidence.ranges import name_ranks

DO_NOT_MATCH = "The ranks have collectives open that do not match."
_MAX_SIDES = 4
_GAPS: dict[RecorderGap, str] = {
    "hidden": "The Flight Recorder of {} was not asked: the environment or the open files may not be read.",
    "absent": "The environment of {} names no Flight Recorder pipe.",
    "not-held": "The Flight Recorder pipe that is named for {} is not open there.",
    "not-asked": "The Flight Recorder of {} was left alone.",
    "silent": "The Flight Recorder of {} wrote no dump in time.",
    "garbled": "The Flight Recorder of {} wrote a dump in no known format.",
}


def seen(outside: Outside) -> list[str]:
    states: dict[str, list[str]] = {}
    for id, groups in outside.records.items():
        oldest = max(
            (call for group in groups for call in group.pending), key=lambda call: call.age_seconds, default=None
        )
        states.setdefault(f"{name(oldest)} open" if oldest else "no collective open", []).append(id)
    told = [f"{state} on {name_ranks(ids)}" for state, ids in states.items()]
    gaps = by_key((gap, id) for id, gap in outside.recorder_gaps.items())
    lines = [f"The Flight Recorder shows {listed(told, 4)}."] if told else []
    return lines + [_GAPS[gap].format(name_ranks(ids)) for gap, ids in gaps.items()]


def mismatch(outside: Outside) -> Account | None:
    groups = by_group(outside)
    found = next(iter(graph_of_dumps(groups.values(), SETTLED_SECONDS).mismatches.values()), None)
    if found is None:
        return None
    group, by_size = groups[found.first.queue or ""], "operation" not in found.differences
    may_drift = any(record.has_transfers for record in group.values())
    sides = [
        (f"{op.operation} of {op.elements} elements" if by_size else str(op.operation), op, ids)
        for op, ids in sorted(found.sides, key=lambda side: len(side[1]))
    ]
    (what, _, ids), *others = sides
    rest = listed([f"{name_ranks(ids)} {verb(ids, 'is', 'are')} in {what}" for what, _, ids in others])
    finding = Finding(MISMATCH, "low" if may_drift else "medium", f"{are(ids)} in {what}, while {rest}.", SAME_ORDER)
    finding.suspect_ids = in_order(found.outvoted)
    least = min(_age_of(group[id], op) for op, ids in found.sides for id in ids)
    finding.evidence = [
        f"The Flight Recorder has each as call {found.first.sequence} of one group, open for at least {least:.0f} s."
    ]
    if places := list(dict.fromkeys(filter(None, (_place(op) for _, op, _ in sides)))):
        finding.location, finding.related_locations = places[0], places[1:8]
        finding.chain = [Link(name_ranks(ids), f"called {what}", _place(op)) for what, op, ids in sides[:_MAX_SIDES]]
    if may_drift or not found.is_hopeless:
        return Account(
            Claim(Ground.UNCLEAR_WAIT, "The ranks' open collectives differ, but they might still end."), finding
        )
    return Account(Claim(Ground.DEADLOCK, DO_NOT_MATCH), finding)


def lag(outside: Outside) -> Account | None:
    """The dumps are not of one instant. But a call that was old when they were asked for is older than all of them."""
    groups = by_group(outside)
    graph = graph_of_dumps(groups.values(), SETTLED_SECONDS)

    def evidence(id: str, op: Op) -> str:
        place = f", from {found.file}:{found.line}" if (found := _place(op)) else ""
        return (
            f"The Flight Recorder has had {name(op)} open for {_age_of(groups[op.queue or ''][id], op):.0f} s{place}."
        )

    account = lagging(graph, name, evidence)
    awaited_in = (groups[wait.op.queue or ""] for wait in graph.waits.values())
    if account and account.finding and any(record.has_transfers for group in awaited_in for record in group.values()):
        account.finding.at_most("low")
    return account


def _age_of(record: GroupRecord, op: Op) -> float:
    return next(call.age_seconds for call in record.pending if call.sequence == op.sequence)


def name(call: Call | Op) -> str:
    return f"call {call.sequence}" + (f" ({call.operation})" if call.operation else "")


def _place(op: Op) -> Location | None:
    return Location.of_any(own_frame(op.frames))
