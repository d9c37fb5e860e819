"""The collectives that a log says a rank did not get through, and how far it says the ranks had come."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from hangdoc.evidence.files import LogFile, LoggedOp, LoggedStatus
from hangdoc.evidence.history import OF_ONE_SIZE
from hangdoc.evidence.operations import operation
from hangdoc.evidence.outside import Timeout
from hangdoc.readers import desync, watchdog
from hangdoc.readers.cleanup import MAX_RANKS, Line, Squeezed, phrase
from hangdoc.readers.timeouts import timeouts_in
from hangdoc.readers.watchdog import Group

_FINGERPRINT = phrase(
    r"rank (\d{1,5}) is running (?:inconsistent)? collective: (?:collectivefingerprint\("
    r"(?:sequencenumber=(\d{1,18}),?)? optype=)? (\w{1,40}) (?:,tensorshape=\[([\d,]{0,200})\])?"
)
_RAN = phrase(r"\) ran for (\d{1,12}) milliseconds")
_C10D_FRAME = re.compile(r'distributed_c10d\.py", line \d{1,7}, in (\w{1,40})')
_LINES_TO_THE_FRAME = 40
_BARE_PREFIX = re.compile(r"(?:\]|Rank \d{1,5})$")


def read(text: Squeezed, rank: int | None, log_file: LogFile) -> None:
    """In the order of their lines, each once. `rank` is that of the whole file."""
    timeouts = [(text.claim(offset, offset + 100), offset, each) for offset, each in timeouts_in(text.text)]
    unprefixed = {(each.sequence, each.group_rank) for line, _, each in timeouts if line.rank is None}
    if len(unprefixed) > len(dict(unprefixed)):  # several ranks write to it, whatever its name
        rank = None
    calls = _Calls(rank)
    for line, offset, timeout in timeouts:
        calls.add_timeout(text, line, offset, timeout)
    for remark in watchdog.remarks(text):
        calls.add_remark(remark)
    reports = [(each, calls.writer_of(text, each)) for each in desync.read(text)]
    calls.settle_groups()
    for report, writer in reversed(reports):
        calls.add_report(report, writer)
    fingerprints = {(each.id, each.sequence): each for each in reversed(list(_fingerprints(text)))}
    ops = [*calls.ops(), *reversed(fingerprints.values())]
    log_file.ops = sorted(ops, key=lambda each: each.line)
    log_file.statuses = calls.statuses()


class _Calls:
    """One file's. A rank tells of a call in several lines, each with a part of the facts."""

    def __init__(self, rank_of_the_file: int | None) -> None:
        self._rank = rank_of_the_file
        self._ops: dict[tuple[object, ...], LoggedOp] = {}
        self._latest: dict[tuple[str | None, int | None], LoggedOp] = {}  # by id and sequence
        self._of_member: dict[tuple[int | None, int | None], LoggedOp] = {}  # by member and sequence
        self._counted: list[tuple[LoggedOp, int, dict[str, int]]] = []  # with the line of the counts
        self._reported: list[LoggedStatus] = []
        self._ids: dict[str, dict[int, str]] = {}  # by the group's name and the member

    def _written(self, line: Line, group: Group, sequence: int | None) -> LoggedOp:
        rank = line.rank_or(None if group.is_world else self._rank, group.member, line.label)
        call = LoggedOp(None, "timeout", sequence=sequence, line=line.number)
        if rank is not None and rank < MAX_RANKS:
            call.id, call.is_stated = str(rank), rank in (line.rank, self._rank)
        _put_in(call, group)
        return call

    def add_timeout(self, text: Squeezed, line: Line, offset: int, timeout: Timeout) -> None:
        # The exception that ends the process quotes the line, after the group's prefix.
        group = watchdog.group_before(text, offset)
        if not (group.name or group.is_world):
            group = Group(member=timeout.group_rank)
        call = self._written(line, group, timeout.sequence)
        call.operation = _of_the_frame(text, line) if timeout.backend == "gloo" else timeout.operation
        call.seconds, call.is_batch = timeout.seconds or None, "optype=coalesced," in text.text[offset : offset + 130]
        if ran := _RAN.search(text.text, offset, offset + 400):
            call.ran_seconds = int(ran[1]) / 1000
        if timeout.elements and timeout.operation in OF_ONE_SIZE:
            part, call.elements = sorted(timeout.elements)
            if 0 < part < call.elements < part * MAX_RANKS and call.elements % part == 0:
                call.group_size = call.elements // part
        call = self._ops.setdefault((call.id, call.sequence, call.operation, call.elements), call)
        call.line, self._latest[call.id, call.sequence] = line.number, call
        _put_in(call, group)
        if call.member is not None:
            self._of_member.setdefault((call.member, call.sequence), call)

    def add_remark(self, remark: watchdog.Remark) -> None:
        call = self._written(remark.line, remark.group, remark.failed)
        if remark.failed is not None:
            call = self._known(call, remark.group)
        # Transfers are numbered apart, and write their numbers into the same counts.
        if remark.counts and call.operation not in ("send", "recv") and not call.is_batch:
            self._counted.append((call, remark.line.number, remark.counts))

    def writer_of(self, text: Squeezed, report: desync.Report) -> LoggedOp:
        """The report begins on a line of its own, beneath the one that has the rank's prefix."""
        above = text.claim(max(0, report.offset - 1), report.offset)
        rank = above.rank if report.line.rank is None and _BARE_PREFIX.search(above.text[-20:]) else report.line.rank
        if rank is None and (call := self._of_member.get((report.writer, report.call))):
            return call
        line = Line(report.line.number, "", "", rank)
        group = watchdog.group_before(text, report.offset)._replace(member=report.writer)
        call = self._written(line, group, report.call)
        if report.call is not None and report.writer is not None:
            call = self._known(call, group)
            call.operation = call.operation or report.operation
        return call

    def _known(self, call: LoggedOp, group: Group) -> LoggedOp:
        key = call.id, call.sequence
        if key not in self._latest:
            self._latest[key] = self._ops[key] = call
        _put_in(self._latest[key], group)
        return self._latest[key]

    def settle_groups(self) -> None:
        calls = [*self._ops.values(), *(call for call, _, _ in self._counted)]
        parts = {each.group[1:] for each in calls if each.group.startswith("?")} - {""}
        for each in calls:
            each.group = "?" * (each.group in parts) + each.group
        # Not every rank's status line is pasted.
        named: dict[int | None, dict[str, LoggedOp]] = {}
        for each in self._ops.values():
            if each.is_world or each.group.strip("?"):
                named.setdefault(each.sequence, {})[each.group] = each
        for each in self._ops.values():
            others = list(named.get(each.sequence, {}).values())
            if not (each.group or each.is_world) and len(others) == 1 and not others[0].group.startswith("?"):
                each.group, each.is_world, each.purpose = others[0].group, others[0].is_world, others[0].purpose
        for each in calls:
            if each.group.strip("?") and each.is_stated and each.id and each.member is not None:
                self._ids.setdefault(each.group, {})[each.member] = each.id

    def add_report(self, report: desync.Report, writer: LoggedOp) -> None:
        ids = self._ids.get(writer.group, {})
        if writer.is_stated and writer.id and writer.member is not None:
            ids = {**ids, writer.member: writer.id}
        # Rank 0 is member 0 of all its groups, and so does not show whether the others follow it in order.
        is_in_order = not writer.group.startswith("?") and (not writer.purpose or max(ids, default=0) > 0)
        name = f"group {writer.group.strip('?')[:8]}" if writer.group.strip("?") else f"rank {writer.id}'s group"
        for member, state in report.states.items():
            id = ids.get(member) or (str(member) if is_in_order else f"member {member} of {name}")
            self._reported.append(LoggedStatus(id, writer.group, None, *state, report.line.number))

    def ops(self) -> list[LoggedOp]:
        """A message that is quoted in another's has lost its writer, or has only its rank within the group."""
        calls = self._ops.values()
        told = {(None, each.sequence, each.operation, each.elements) for each in calls if each.id}
        stated = {(each.member, each.sequence, each.operation, each.elements) for each in calls if each.is_stated}
        return [
            each
            for each in calls
            if each.is_stated
            or (each.member, each.sequence, each.operation, each.elements) not in (stated if each.id else told)
        ]

    def statuses(self) -> list[LoggedStatus]:
        """One for each rank and group, with the last of each count."""
        said = list(self._reported)
        for call, line, counts in self._counted:
            if call.id is not None:
                numbers = counts.get("issued"), counts.get("started"), counts.get("completed")
                said.append(LoggedStatus(call.id, call.group, *numbers, line=line))
        merged: dict[tuple[str, str], LoggedStatus] = {}
        for each in sorted(said, key=lambda each: each.line):
            if earlier := merged.get((each.id, each.group)):
                for name in ("issued", "started", "operation"):
                    setattr(each, name, getattr(earlier, name) if getattr(each, name) is None else getattr(each, name))
            merged[each.id, each.group] = each
        return list(merged.values())


def _put_in(call: LoggedOp, group: Group) -> None:
    """What a later line leaves out stays as it was."""
    is_named = bool(group.name or group.is_world)
    if group.member is not None and (is_named or call.member is None):
        call.member = group.member
    name = group.name if is_named else call.group.lstrip("?")
    call.is_world, call.purpose = group.is_world if is_named else call.is_world, group.purpose or call.purpose
    call.group = "?" * (call.member is not None and call.id != str(call.member) and not call.is_world) + name


def _of_the_frame(text: Squeezed, line: Line) -> str | None:
    """gloo names only the transfer that a collective was waiting in. The traceback above has the collective."""
    end = text.lines_up_to(line.number - 1)
    for each in reversed(text.lines[max(0, end - _LINES_TO_THE_FRAME) : end]):
        if (each.rank, each.label, each.writer) == (line.rank, line.label, line.writer) and 'File "' in each.text:
            found = _C10D_FRAME.search(each.text)
            return operation(found[1]) if found else None
    return None


def _fingerprints(text: Squeezed) -> Iterator[LoggedOp]:
    for line, found in text.find(_FINGERPRINT):
        shape = [int(size) for size in re.findall(r"\d{1,18}", found[4] or "")]
        elements = math.prod(shape) if shape and math.prod(shape) < 1 << 63 else None
        sequence, member = int(found[2]) if found[2] else None, int(found[1])
        yield LoggedOp(
            str(member), "fingerprint", operation(found[3]), sequence, elements, line=line.number, member=member
        )
