"""Gathers what any number of files hold into one snapshot. A file's kind is found from its content."""

from __future__ import annotations

import json
import re

from msgspec.structs import replace

from hangdoc.evidence import redaction
from hangdoc.evidence.files import Files, LogFile
from hangdoc.evidence.outside import Outside
from hangdoc.evidence.snapshot import Frame, MissingRanks, Rank, Snapshot
from hangdoc.readers import (
    Refused,
    Unreadable,
    faults,
    flight_recorder,
    logged_ops,
    messages,
    nccl_calls,
    process_table,
    progress,
    pyspy,
    ras,
    ras_text,
    runs,
    settings,
)
from hangdoc.readers.cleanup import MAX_RANKS, Line, Squeezed, clean
from hangdoc.readers.clock import Clock
from hangdoc.readers.stacks import Stacks, rank_at
from hangdoc.readers.traces import Trace, frame
from hangdoc.readers.versions import Versions

_MAX_BROKEN_JSON = 20
_DUMP = "Flight Recorder dump"
_RANK_IN_NAME = re.compile(r"(?<![a-z])(?<!local_)(?<!node_)rank[_.=-]?(\d{1,5})(?!\d)", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"(?<!\d)(\d{1,5})(?:\.[a-z][a-z\d]{0,7}){0,2}$")
_JSON_START = re.compile(
    r'\[\s{0,40}\{\s{0,40}"(?:pid|thread_\w{2,4}|os_thread_id|active|owns_gil|frames|process_info)"'
    r'|\{\s{0,40}"(?:nccl_version|communicators)"'
)
_LIKE_AN_ERROR = re.compile(r"\b(?:ERROR|FATAL|WARN)\b|\[[EF]\d* |Error\b")


class Collection:
    def __init__(self) -> None:
        self.files = Files()
        self._outside = Outside(files=self.files)
        self._stacks = Stacks(self.files)
        self._recorded: dict[str, list[Frame]] = {}
        self._ranks: set[int] = set()
        self._world = 0
        self._nccl_calls = nccl_calls.Calls()
        self._versions = Versions()
        self._clock = Clock()

    def add_refused(self, name: str, why: str) -> None:
        self.files.logs.append(LogFile(redaction.path(name), refusal=why))

    def add_recorder_dump(self, name: str, data: bytes) -> None:
        """A dump does not hold its rank. PyTorch ends the file's name with it."""
        saved = flight_recorder.read_saved(data)
        groups, world = saved.groups, saved.world_size
        self.files.settings.gloo |= saved.on_gloo
        found = _RANK_IN_NAME.search(name.rpartition("/")[2]) or _LAST_NUMBER.search(name)
        rank = int(found[1]) if found else _rank_in(name)
        id = str(rank) if rank is not None and rank < (world or rank + 1) else ""
        if not id or id in self._outside.records:
            id = f"dump {len(self._outside.records) + 1}"
        self._outside.records[id], self._world = groups, max(self._world, world or 0)
        calls = [call for group in groups for call in (*group.pending, *group.transfers)]
        for call in calls:
            call.frames = [frame(each.function, each.file, each.line) for each in call.frames]
        self._recorded[id] = min(calls, key=lambda call: call.order or 0).frames if calls else []
        self.files.logs.append(LogFile(redaction.path(name), [_DUMP]))

    def add_text(self, name: str, text: str, skimmed: bool = False, lost_trouble: bool = False) -> None:
        lines, rank = clean(text), _rank_in(name)
        log_file = LogFile(redaction.path(name), skimmed=skimmed, lost_trouble=lost_trouble)
        traces = self._json(lines, log_file)
        self._versions.read(lines)
        has_settings, world = settings.read(lines, self.files.settings)
        squeezed, formats, reports = _read_its_course(lines, rank, log_file)
        steps = [lines[at] for at, report in reports.items() if report.is_step]
        if earlier := runs.earlier_lines(squeezed, steps, log_file):
            lines = lines[earlier:]
            log_file = replace(log_file, begins_at=lines[0].number, bar=None, steps_before_timeouts=[])
            squeezed, formats, reports = _read_its_course(lines, rank, log_file)
        log_file.faults = faults.read(squeezed, rank)
        has_gaps = skimmed or log_file.is_folded
        self._nccl_calls.read(lines, len(self.files.logs), has_gaps)
        self._stacks.read(lines, traces, log_file, rank)
        self._clock.read(lines, reports, log_file, rank)
        profile, states, queries = pyspy.read_top(lines), process_table.read(lines), ras_text.read(lines)
        self.files.profile += profile
        self.files.states |= states
        self._outside.ras += queries
        self._world = max(self._world, world or 0)
        self._ranks.update(line.rank for line in lines if line.rank is not None)
        sources = {each.source for each in log_file.ops}
        others = {
            "collective timeouts": "timeout" in sources,
            "collective fingerprints": "fingerprint" in sources,
            "driver messages": any(each.fault.xid for each in log_file.faults),
            "py-spy top": profile,
            "process table": states,
            "NCCL RAS status": queries,
            "training progress": log_file.bar or any(event.kind == "step" for event in log_file.events),
            "settings": has_settings,
        }
        log_file.formats = list(dict.fromkeys([*log_file.formats, *filter(others.get, others), *formats]))
        written = {line.number for line in lines if line.text.strip()}
        unknown = written - {line.number for line in lines if line.known}
        log_file.lines, log_file.unknown_lines = len(written), len(unknown)
        suspicious = (line.number for line in lines if line.number in unknown and _LIKE_AN_ERROR.search(line.raw))
        log_file.unknown_errors = list(dict.fromkeys(suspicious))[:3]
        self.files.logs.append(log_file)

    def _json(self, lines: list[Line], log_file: LogFile) -> list[Trace]:
        """Documents of py-spy and RAS, wherever they stand in the text. Their lines are then emptied."""
        text, traces = ras.mended("\n".join(line.text for line in lines)), []
        position = row = counted = broken = 0
        while broken < _MAX_BROKEN_JSON and (found := _JSON_START.search(text, position)):
            row, counted = row + text.count("\n", counted, found.start()), found.start()
            try:
                position = json.JSONDecoder().raw_decode(text, found.start())[1]
                data = text[found.start() : position].encode(errors="replace")
                if found[0][0] == "[":
                    traces += pyspy.read_json(data, lines[row])
                else:
                    self._outside.ras.append(ras.read_saved(data))
                    log_file.formats.append("NCCL RAS status")
            except RecursionError:
                raise Refused("is nested too deep") from None
            except (ValueError, Unreadable):
                position, broken = found.end(), broken + 1
                continue
            for line in lines[row : row + data.count(b"\n") + 1]:
                line.text, line.raw, line.known = "", "", True
        return traces

    def _drop_stale_dumps(self) -> None:
        """PyTorch's folder keeps those of an earlier run, which had not got as far as the call that timed out."""
        logged = (each for log_file in self.files.logs for each in log_file.ops if each.is_stated)
        numbered = (
            each for each in logged if each.sequence and not each.is_batch and each.operation not in ("send", "recv")
        )
        dumps = {
            id: max(group.last_sequence for group in groups) for id, groups in self._outside.records.items() if groups
        }
        if any(each.id in dumps and dumps[each.id] < (each.sequence or 0) for each in numbered):
            self._outside.records, self._recorded = {}, {}
            for log_file in (each for each in self.files.logs if each.formats == [_DUMP]):
                log_file.refusal = "it is older than the timeout in the log."

    def snapshot(self) -> Snapshot:
        self._clock.settle()
        self._drop_stale_dumps()
        pause = max((each.timing.longest_pause or 0 for each in self.files.logs), default=0)
        snapshot = Snapshot([], outside=self._outside, longest_pause_seconds=pause)
        ranks = self._stacks.ranks(snapshot, self._world or None)
        for id, places in self._recorded.items():
            if places and id not in ranks:
                ranks[id] = rank_at(snapshot, id, places)
        for file, op in self._nccl_calls.first_difference():
            self.files.logs[file].ops.append(op)
        tried = [each for log_file in self.files.logs for each in log_file.ops]
        counted = [each.id for log_file in self.files.logs for each in log_file.statuses]
        for id in [*(each.id for each in tried if each.id), *counted, *self._outside.records, *map(str, self._ranks)]:
            ranks.setdefault(id, Rank(id, int(id) if id.isdecimal() else None, source="file"))
        versions = self._versions.agreed()
        python = versions.pop("Python", None)
        for rank in ranks.values():
            rank.uses_cuda, rank.python, rank.versions = not self.files.settings.gloo, python, versions
        snapshot.ranks = sorted(ranks.values(), key=lambda rank: (rank.rank is None, rank.rank or 0))
        numbers = {rank.rank for rank in snapshot.ranks if rank.rank is not None}
        given = self.files.settings
        world = max([self._world or given.launched, *(each.group_size or 0 for each in tried)])
        if max(numbers, default=0) < world <= MAX_RANKS:
            snapshot.world_size = world
            if len(numbers) == len(ranks) and 0 < len(numbers) < world:
                snapshot.missing = [MissingRanks(sorted(set(range(world)) - numbers), "out-of-sight")]
        return snapshot


def _read_its_course(
    lines: list[Line], rank: int | None, into: LogFile
) -> tuple[Squeezed, list[str], dict[int, progress.Report]]:
    squeezed = Squeezed(lines)
    logged_ops.read(squeezed, rank, into)
    into.events, formats = messages.read(squeezed, rank)
    return squeezed, formats, progress.read(lines, into)


def _rank_in(name: str) -> int | None:
    found = _RANK_IN_NAME.findall("/".join(name.split("/")[-2:]))
    return int(found[-1]) if found else None
