"""The ranks' Flight Recorders, side by side."""

from __future__ import annotations

from hangdoc.diagnose.case import SETTLED_SECONDS
from hangdoc.diagnose.describe import are, conjugate, listed
from hangdoc.diagnose.meaning import is_user_code
from hangdoc.diagnose.outside.account import MISMATCH, SAME_ORDER, Account, Lag, in_order, lagging
from hangdoc.diagnose.result import Confidence, Finding, Link, Location
from hangdoc.evidence.outside import Call, GroupRecord, Outside, RecorderGap
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.snapshot import as_frames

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
        oldest = max((call for group in groups for call in group.pending), key=_age, default=None)
        states.setdefault(f"{_name(oldest)} open" if oldest else "no collective open", []).append(id)
    told = [f"{state} on {name_ranks(ids)}" for state, ids in states.items()]
    gaps: dict[RecorderGap, list[str]] = {}
    for id, gap in outside.recorder_gaps.items():
        gaps.setdefault(gap, []).append(id)
    lines = [f"The Flight Recorder shows {listed(told, 4)}."] if told else []
    return lines + [_GAPS[gap].format(name_ranks(ids)) for gap, ids in gaps.items()]


def mismatch(outside: Outside) -> Account | None:
    for group in by_group(outside):
        oldest = {id: lasting[0] for id, record in group.items() if (lasting := _lasting(record))}
        for sequence in sorted({call.sequence for call in oldest.values()}):
            calls = {id: call for id, call in oldest.items() if call.sequence == sequence and call.operation}
            sizes = {call.elements for call in calls.values() if call.elements}
            if len({call.operation for call in calls.values()}) > 1 or len(sizes) > 1:
                return _mismatch(calls, any(record.has_transfers for record in group.values()))
    return None


def _mismatch(calls: dict[str, Call], numbers_may_drift: bool) -> Account:
    operations = {call.operation for call in calls.values()}
    sides: dict[str, list[str]] = {}
    for id, call in calls.items():
        what = f"{call.operation} of {call.elements} elements" if len(operations) == 1 else str(call.operation)
        sides.setdefault(what, []).append(id)
    ordered = sorted(sides.items(), key=lambda side: len(side[1]))
    usual = ordered[-1][1] if len(ordered[-1][1]) > len(ordered[-2][1]) else []
    (what, ids), *others = ordered
    rest = listed([f"{name_ranks(ids)} {conjugate(ids, 'is', 'are')} in {what}" for what, ids in others])
    confidence: Confidence = "low" if numbers_may_drift else "medium"
    summary = f"{are(ids)} in {what}, while {rest}."
    finding = Finding(MISMATCH, confidence, summary, SAME_ORDER, in_order(calls.keys() - usual))
    finding.evidence = [
        f"The Flight Recorder has each as call {calls[ids[0]].sequence} of one group, "
        f"open for at least {min(map(_age, calls.values())):.0f} s."
    ]
    if places := list(dict.fromkeys(filter(None, (_place(calls[ids[0]]) for _, ids in ordered)))):
        finding.location, finding.related_locations = places[0], places[1:8]
        finding.chain = [
            Link(name_ranks(ids), f"called {what}", _place(calls[ids[0]])) for what, ids in ordered[:_MAX_SIDES]
        ]
    # NCCL's barrier is an all_reduce, and calls of different sizes can end with wrong data.
    if len(operations) == 1 or operations == {"barrier", "all_reduce"} or numbers_may_drift:
        return Account("inconclusive", "The ranks' open collectives differ, but they might still end.", finding)
    return Account("hung", "The ranks have collectives open that do not match.", finding)


def lag(outside: Outside) -> Account | None:
    """The dumps are not of one instant. But a call that was old when they were asked for is older than all of them."""
    lags, drifts = [], False
    for group in by_group(outside):
        least = min(record.last_sequence for record in group.values())
        waits = {id: [call for call in _lasting(record) if call.sequence > least] for id, record in group.items()}
        if ahead := in_order(id for id, calls in waits.items() if calls):
            call = min((waits[id][0] for id in ahead), key=lambda call: call.sequence)
            behind = in_order(id for id, record in group.items() if record.last_sequence < call.sequence)
            place = f", from {found.file}:{found.line}" if (found := _place(call)) else ""
            evidence = f"The Flight Recorder has had {_name(call)} open for {call.age_seconds:.0f} s{place}."
            ahead = [id for id in ahead if waits[id][0].sequence == call.sequence]
            lags.append(Lag(behind, ahead, _name(call), evidence))
            drifts = drifts or any(record.has_transfers for record in group.values())
    account = lagging(lags) if lags else None
    if account and account.finding and drifts:
        account.finding.confidence = "low"
    return account


def by_group(outside: Outside) -> list[dict[str, GroupRecord]]:
    groups: dict[str, dict[str, GroupRecord]] = {}
    for id, records in outside.records.items():
        for record in records:
            groups.setdefault(record.key, {})[id] = record
    return list(groups.values())


def _lasting(record: GroupRecord) -> list[Call]:
    return [call for call in record.pending if call.age_seconds >= SETTLED_SECONDS]


def _age(call: Call) -> float:
    return call.age_seconds


def _name(call: Call) -> str:
    return f"call {call.sequence}" + (f" ({call.operation})" if call.operation else "")


def _place(call: Call) -> Location | None:
    return next((Location.of(frame) for frame in as_frames(call.frames) if is_user_code(frame)), None)
