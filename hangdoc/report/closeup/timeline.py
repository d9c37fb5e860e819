"""What the recorders kept, with like ranks in one lane, around the place where they parted."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from hangdoc.diagnose.core import match
from hangdoc.diagnose.facts import clues
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.dumps import by_group
from hangdoc.diagnose.facts.held_up import recorded_divergence
from hangdoc.diagnose.facts.history.calls import first_mismatch
from hangdoc.diagnose.facts.records import as_op
from hangdoc.diagnose.frameworks import is_user_code
from hangdoc.diagnose.model.result import Finding
from hangdoc.evidence.history import OF_ONE_SIZE, IssuedOp, Pass
from hangdoc.evidence.outside import GroupRecord
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.snapshot import Snapshot
from hangdoc.report.closeup.views import Event, Moment, Track
from hangdoc.report.wording import file_line

_BEFORE, _AFTER = 8, 4
_MOST_LANES = 6
_MOST_TRACKS = 6
_FIRST_DIVERGENCE = "First divergence"
_NOT_REACHED = Event("not reached", happened=False)
_NOT_KEPT = Event("not kept", happened=False)
_ENDED = "ended"

# A rank's event, by its number.
Record = Callable[[int], Event]


def of(case: Case, findings: list[Finding], suspects: set[str]) -> list[Track]:
    """A divergence is marked only where a finding rests on it. Healthy ranks differ too."""
    told = {finding.id for finding in findings if finding.first_divergence}
    lanes = _Lanes(suspects)
    tracks = [
        *_passes(case, lanes, marked=bool(told - {"collective-mismatch"})),
        *_calls(case, lanes, marked="collective-mismatch" in told),
        *_flight(case, lanes, marked=bool(findings)),
    ]
    tracks.sort(key=lambda track: (not any(each.mark for each in track.moments), len(track.lanes) == 1))
    if len(tracks) > _MOST_TRACKS:
        tracks[_MOST_TRACKS - 1].remark += f" {len(tracks) - _MOST_TRACKS:,} more records are not shown."
    return tracks[:_MOST_TRACKS]


@dataclass
class _Lanes:
    suspects: set[str]

    def track(
        self, title: str, ranks: dict[str, Record], known: range, focus: int, mark: str, name: Callable[[int], str]
    ) -> Track:
        numbers = range(max(known.start, focus - _BEFORE), min(known.stop, focus + _AFTER + 1))
        alike: dict[tuple[Event, ...], list[str]] = {}
        for id, record in ranks.items():
            alike.setdefault(tuple(map(record, numbers)), []).append(id)
        lanes = sorted(alike.items(), key=lambda lane: -len(lane[1]))
        lanes[1:] = sorted(lanes[1:], key=lambda lane: self.suspects.isdisjoint(lane[1]))
        shown, hidden = lanes[:_MOST_LANES], [id for _, ids in lanes[_MOST_LANES:] for id in ids]
        moments = []
        for at, number in enumerate(numbers):
            events = [lane[at] for lane, _ in shown]
            differs = len({event.what for event in events if event != _NOT_KEPT}) > 1
            moments.append(Moment(name(number), events, differs, mark if number == focus else ""))
        remark = f"The records go from {name(known[0])} to {name(known[-1])}." if len(numbers) < len(known) else ""
        remark += f" Not shown, and different again: {name_ranks(hidden)}." if hidden else ""
        return Track(title, [ids for _, ids in shown], moments, remark.strip())


def _passes(case: Case, lanes: _Lanes, marked: bool) -> Iterator[Track]:
    snapshot, parted = case.snapshot, recorded_divergence(case) if marked else None
    by_model: dict[str, dict[str, dict[int, Pass]]] = {}
    for rank in case.ranks:
        for each in rank.rank.history.passes if rank.rank.history else ():
            by_model.setdefault(each.model, {}).setdefault(rank.id, {})[each.number] = each
    for model, ranks in by_model.items():
        here = parted if parted and parted.during.model == model else None
        mark = _FIRST_DIVERGENCE if here else ""
        steps = {number: each.step for passes in ranks.values() for number, each in passes.items()}
        number = here.during.number if here else min(map(max, ranks.values()))
        name, kind = partial(_pass_name, steps), snapshot.models[model].modules[0].type
        paths: dict[tuple[int, ...], int] = {}
        whole: dict[str, Record] = {id: partial(_pass, snapshot, paths, passes) for id, passes in ranks.items()}
        track = lanes.track(f"Forward passes of {kind}", whole, range(min(steps), max(steps) + 1), number, mark, name)
        track.remark += " Passes on one path entered the same modules in the same order." * bool(paths)
        yield track
        inside = {id: passes[number] for id, passes in ranks.items() if number in passes}
        lengths = [len(snapshot.routes[each.route].modules) for each in inside.values()]
        focus = here.position + 1 if here else min(lengths) + 1
        modules: dict[str, Record] = {id: partial(_module, snapshot, each) for id, each in inside.items()}
        title = f"Modules entered in {name(number)}"
        yield lanes.track(title, modules, range(1, max(lengths) + 1), focus, mark, "call {}".format)


def _pass_name(steps: dict[int, int | None], number: int) -> str:
    return f"pass {number}" if steps.get(number) is None else f"pass {number} (step {steps[number]})"


def _pass(snapshot: Snapshot, paths: dict[tuple[int, ...], int], passes: dict[int, Pass], number: int) -> Event:
    if number not in passes:
        return _absent(number, max(passes))
    modules = snapshot.routes[passes[number].route].modules
    count = f"{len(modules):,} module{'s' * (len(modules) != 1)}"
    if not passes[number].ended:
        return Event("begun", f"{count} entered")
    return Event(f"path {paths.setdefault(tuple(modules), len(paths) + 1)}", count)


def _module(snapshot: Snapshot, during: Pass, number: int) -> Event:
    route, modules = snapshot.routes[during.route], snapshot.models[during.model].modules
    if number > len(route.modules):
        return Event("had ended the pass", happened=False) if during.ended else _NOT_REACHED
    site = route.sites[number - 1] if number <= len(route.sites) else None
    return Event(modules[route.modules[number - 1]].path or "the model", _site(snapshot, site))


def _calls(case: Case, lanes: _Lanes, marked: bool) -> Iterator[Track]:
    mismatch = first_mismatch(case) if marked else None
    groups: dict[str, dict[str, dict[int, IssuedOp]]] = {}
    for rank in case.ranks:
        for call in rank.rank.history.calls if rank.rank.history else ():
            groups.setdefault(call.group, {}).setdefault(rank.id, {})[call.number] = call
    for group, ranks in groups.items():
        here = mismatch.first.sequence if mismatch and mismatch.first.queue == group else None
        known = range(min(map(min, ranks.values())), max(map(max, ranks.values())) + 1)
        made: dict[str, Record] = {id: partial(_call, case.snapshot, calls) for id, calls in ranks.items()}
        focus, mark = (min(map(max, ranks.values())), "") if here is None else (here, _FIRST_DIVERGENCE)
        yield lanes.track(f"Collectives on group {group[:8]}", made, known, focus, mark, "call {}".format)


def _call(snapshot: Snapshot, calls: dict[int, IssuedOp], number: int) -> Event:
    if (call := calls.get(number)) is None:
        return _absent(number, max(calls))
    elements = call.elements if call.operation in OF_ONE_SIZE else None
    return Event(_sized(call.operation, elements), _site(snapshot, call.site))


def _flight(case: Case, lanes: _Lanes, marked: bool) -> Iterator[Track]:
    """PyTorch's own recorder. Of a call that has ended, at most a hash is kept."""
    groups = list(by_group(case.snapshot.outside).values()) if case.snapshot.outside else []
    for count, group in enumerate(groups, 1):
        drifts = any(record.has_transfers for record in group.values())
        parts = _parting(case, list(group.values())) if marked and not drifts else None
        lasts = [record.last_sequence for record in group.values()]
        oldest_open = min((record.pending[0].sequence for record in group.values() if record.pending), default=None)
        focus, mark = parts or (min(lasts) if oldest_open is None else oldest_open, "")
        kinds: dict[int, int] = {}
        made: dict[str, Record] = {id: partial(_flown, kinds, record) for id, record in group.items()}
        title = "PyTorch's Flight Recorder" + f", group {count} of {len(groups)}" * (len(groups) > 1)
        track = lanes.track(title, made, range(min(1, *lasts), max(lasts) + 1), focus, mark, "call {}".format)
        track.remark += " Calls of one kind have the same operation, size and stack." * bool(kinds)
        track.remark += " Sends and receives may be counted too, so the ranks' numbers may drift." * drifts
        yield track


def _parting(case: Case, group: list[GroupRecord]) -> tuple[int, str] | None:
    known = [record for record in group if record.recent]
    if len(known) > 1 and clues.left_their_order(case) and (number := clues.first_difference(known)):
        return number, _FIRST_DIVERGENCE
    ops = [as_op(call, record.key, on_device=False) for record in group for call in record.pending]
    least = min(record.last_sequence for record in group)
    found = [(each.first.sequence or 0, _FIRST_DIVERGENCE) for each in match.mismatches(("", op) for op in ops)]
    found += [(op.sequence, "First call that not all have made") for op in ops if op.sequence and op.sequence > least]
    return min(found, key=lambda each: each[0], default=None)


def _flown(kinds: dict[int, int], record: GroupRecord, number: int) -> Event:
    if number > record.last_sequence:
        return _NOT_REACHED
    if call := next((call for call in record.pending if call.sequence == number), None):
        own = next(filter(is_user_code, call.frames), None)
        return Event(
            _sized(call.operation or "a collective", call.elements), f"open{f', {file_line(own)}' if own else ''}"
        )
    if (back := record.last_sequence - number) < len(record.recent):
        kind = f"call of kind {kinds.setdefault(record.recent[-1 - back], len(kinds) + 1)}"
    else:
        kind = "a call"
    # Only the oldest open calls are listed.
    return Event(kind, "" if record.pending and number > record.pending[-1].sequence else _ENDED)


def _absent(number: int, last: int) -> Event:
    return _NOT_REACHED if number > last else _NOT_KEPT


def _sized(operation: str, elements: int | None) -> str:
    return operation if elements is None else f"{operation} of {elements:,}"


def _site(snapshot: Snapshot, site: int | None) -> str:
    return "" if site is None else file_line(snapshot.sites[site])
