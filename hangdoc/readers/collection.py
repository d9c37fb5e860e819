"""Gathers what any number of files hold into one snapshot. A file's kind is found from its content."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hangdoc.evidence import redaction
from hangdoc.evidence.lifecycle import Place
from hangdoc.evidence.outside import Files, LogEvent, LogFile, LoggedOp, Outside, Raised
from hangdoc.evidence.snapshot import (
    MissingRanks,
    Rank,
    Sample,
    Snapshot,
    SourceFile,
    Thread,
    as_frames,
    as_places,
    stack_key,
)
from hangdoc.readers import (
    Refused,
    Unreadable,
    attempts,
    faults,
    flight_recorder,
    gdb,
    messages,
    nccl_calls,
    process_table,
    processes,
    progress,
    pyspy,
    ras,
    ras_text,
    settings,
    tracebacks,
)
from hangdoc.readers.cleanup import MAX_RANKS, Line, Squeezed, clean, phrase
from hangdoc.readers.processes import Process
from hangdoc.readers.traces import Trace, frame
from hangdoc.readers.versions import Versions

MAX_STACKS = 20_000
_MAX_ERRORS = 256
_MAX_BROKEN_JSON = 20
_RANK_IN_NAME = re.compile(r"(?<![a-z])(?<!local_)(?<!node_)rank[_.=-]?(\d{1,5})(?!\d)", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"(?<!\d)(\d{1,5})(?:\.[a-z]{1,8}){0,2}$")
_JSON_START = re.compile(
    r'\[\s{0,40}\{\s{0,40}"(?:pid|thread_\w{2,4}|os_thread_id|active|owns_gil|frames|process_info)"'
    r'|\{\s{0,40}"(?:nccl_version|communicators)"'
)
# Errors that only follow from another rank's trouble, or from somebody ending the job.
_FROM_WAITING = phrase(
    r"[nh]ccl|gloo|timed? out|connection (?:closed|reset)|broken pipe|mismatch between collectives|monitoredbarrier"
    r"|disagreement|finished reduction|got signal"
)
_WRITER = phrase(r"(?:between collectives on ranks\. rank|was aborted on rank|^\[rank) (\d{1,5})")
_OF_WAITING = re.compile(r"Dist\w+Error|Rendezvous\w+|KeyboardInterrupt|SignalException|SystemExit|Empty")
_NO_FAILURES = (None, "KeyboardInterrupt", "SignalException", "SystemExit", "Empty")
_OF_LAUNCHERS = ("ChildFailedError", "ProcessExitedException", "ProcessRaisedException")
_LIKE_AN_ERROR = re.compile(r"\b(?:ERROR|FATAL|WARN)\b|\[[EF]\d* |Error\b")


class Collection:
    def __init__(self) -> None:
        self.files = Files()
        self._outside = Outside(files=self.files)
        self._processes: list[Process] = []
        self._recorded: dict[str, list[Place]] = {}
        self._ranks: set[int] = set()
        self._world = 0
        self._nccl_calls = nccl_calls.Calls()
        self._versions = Versions()

    def add_refused(self, name: str, why: str) -> None:
        self.files.transcripts.append(LogFile(redaction.path(name), refusal=why))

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
        transcript = LogFile(redaction.path(name), ["Flight Recorder dump"])
        for group in groups:
            for call in group.pending:
                call.frames = as_places([frame(each.function, each.file, each.line) for each in call.frames])
            for call in group.pending[:1]:
                key = "?" if group.has_transfers else group.key
                transcript.attempts.append(LoggedOp(id, "recorder", call.operation, call.sequence, call.elements, key))
                self._recorded.setdefault(id, call.frames)
        self.files.transcripts.append(transcript)

    def add_text(self, name: str, text: str, skimmed: bool = False, lost_trouble: bool = False) -> None:
        lines, rank = clean(text), _rank_in(name)
        transcript = LogFile(redaction.path(name), skimmed=skimmed, lost_trouble=lost_trouble)
        traces = self._json(lines, transcript)
        squeezed = Squeezed(lines)
        transcript.attempts = attempts.read(squeezed, rank)
        transcript.signs, formats = messages.read(squeezed, rank)
        transcript.faults = faults.read(squeezed, rank)
        has_gaps = skimmed or any(sign.kind == "folded" for sign in transcript.signs)
        self._nccl_calls.read(lines, len(self.files.transcripts), has_gaps)
        self._stacks(lines, traces, transcript, rank)
        progress.read(lines, transcript)
        self._versions.read(lines)
        has_settings, world = settings.read(lines, self.files.settings)
        profile, states, queries = pyspy.read_top(lines), process_table.read(lines), ras_text.read(lines)
        self.files.profile += profile
        self.files.states |= states
        self._outside.ras += queries
        self._world = max(self._world, world or 0)
        self._ranks.update(line.rank for line in lines if line.rank is not None)
        sources = {each.source for each in transcript.attempts}
        others = {
            "collective timeouts": "timeout" in sources,
            "collective fingerprints": "fingerprint" in sources,
            "driver messages": any(each.fault.xid for each in transcript.faults),
            "py-spy top": profile,
            "process table": states,
            "NCCL RAS status": queries,
            "training progress": transcript.bar or any(sign.kind == "step" for sign in transcript.signs),
            "settings": has_settings,
        }
        transcript.formats = list(dict.fromkeys([*transcript.formats, *filter(others.get, others), *formats]))
        written = {line.number for line in lines if line.text.strip()}
        unknown = written - {line.number for line in lines if line.known}
        transcript.lines, transcript.unknown_lines = len(written), len(unknown)
        suspicious = (line.number for line in lines if line.number in unknown and _LIKE_AN_ERROR.search(line.text))
        transcript.unknown_errors = list(dict.fromkeys(suspicious))[:3]
        self.files.transcripts.append(transcript)

    def _json(self, lines: list[Line], transcript: LogFile) -> list[Trace]:
        """Documents of py-spy and RAS, wherever they stand in the text. Their lines are then emptied."""
        text, traces = "\n".join(line.text for line in lines), []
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
                    transcript.formats.append("NCCL RAS status")
            except RecursionError:
                raise Refused("is nested too deep") from None
            except (ValueError, Unreadable):
                position, broken = found.end(), broken + 1
                continue
            for line in lines[row : row + data.count(b"\n") + 1]:
                line.text, line.raw, line.known = "", "", True
        return traces

    def _stacks(self, lines: list[Line], traces: list[Trace], transcript: LogFile, rank: int | None) -> None:
        writers: dict[object, list[Line]] = {}
        for line in lines:
            is_a_caption = line.writer.startswith("rank") and not line.text
            writers.setdefault((line.rank, line.label, "" if is_a_caption else line.writer), []).append(line)
        found = processes.of_one_writer(traces)
        for own in writers.values():
            found += processes.of_one_writer([*pyspy.read_dumps(own), *tracebacks.read(own), *gdb.read(own)])
        transcript.formats += [each.main.format for each in found if each.main.frames or each.main.native]
        if launchers := [each.main.start.number for each in found if each.is_launcher]:
            transcript.signs.append(LogEvent("launcher-stack", min(launchers), max(launchers), len(launchers)))
        found = [each for each in found if not (each.is_launcher or each.main.error in _OF_LAUNCHERS)]
        mains = (each.main for each in found)
        if ended := [each.start.number for each in mains if each.error not in _NO_FAILURES and not _is_its_own(each)]:
            transcript.signs.append(LogEvent("raised", min(ended), max(ended), len(ended)))
        for process in found:
            main = process.main
            process.file = len(self.files.transcripts)
            captioned = next((each.ranks for each in process.threads if each.ranks), None)
            writer = int(said[1]) if (said := _WRITER.search(main.message)) and rank is None else rank
            stated: Sequence[int | None] = [main.start.rank] if main.start.rank is not None else captioned or [writer]
            if main.error and _is_its_own(main):
                id = None if stated[0] is None else str(stated[0])
                if len(transcript.errors) < _MAX_ERRORS:
                    transcript.errors.append(Raised(id, main.error, main.start.number, as_places(main.frames)))
            elif process.is_worker:
                self.files.workers.append(as_places(main.frames))
            elif main.native or len(main.frames) > (main.format == tracebacks.TRACEBACK and not main.error):
                self._processes += [replace(process, rank=each) for each in stated]
            if len(self._processes) > MAX_STACKS:
                raise Refused(f"brings the number of stacks past {MAX_STACKS:,}")

    def snapshot(self) -> Snapshot:
        snapshot = Snapshot([], outside=self._outside)
        ranks = {id: _rank(snapshot, id, process) for id, process in self._named()}
        for id, places in self._recorded.items():
            if places and id not in ranks:
                ranks[id] = _rank(snapshot, id, Process([Trace("", Line(0, "", ""), as_frames(places), main=True)]))
        for file, attempt in self._nccl_calls.first_difference():
            self.files.transcripts[file].attempts.append(attempt)
        tried = [each for transcript in self.files.transcripts for each in transcript.attempts]
        for id in [*(each.id for each in tried if each.id), *self._outside.records, *map(str, self._ranks)]:
            ranks.setdefault(id, Rank(id, int(id) if id.isdecimal() else None, source="file"))
        versions = self._versions.agreed()
        python = versions.pop("Python", None)
        for rank in ranks.values():
            rank.uses_cuda, rank.python, rank.versions = not self.files.settings.gloo, python, versions
        snapshot.ranks = sorted(ranks.values(), key=lambda rank: (rank.rank is None, rank.rank or 0))
        numbers = {rank.rank for rank in snapshot.ranks if rank.rank is not None}
        given = self.files.settings
        launched = (given.processes or 0) * (given.hosts or 1)
        world = max([self._world or launched, *(each.group_size or 0 for each in tried)])
        if max(numbers, default=0) < world <= MAX_RANKS:
            snapshot.world_size = world
            if len(numbers) == len(ranks) and 0 < len(numbers) < world:
                snapshot.missing = [MissingRanks(sorted(set(range(world)) - numbers), "out-of-sight")]
        return snapshot

    def _named(self) -> Iterator[tuple[str, Process]]:
        """Of several stacks of one process, the last that a tool dumped. A traceback may be of its clean-up."""
        processes.number(self._processes)
        chosen: dict[str, Process] = {}
        by_pid: dict[tuple[int, int, str], str] = {}
        for process in self._processes:
            main = process.main
            id = f"stack {len(chosen) + 1}"
            if process.rank is not None:
                id = str(process.rank)
            elif main.pid:  # hosts repeat each other's PIDs
                unused = id if f"pid {main.pid}" in chosen else f"pid {main.pid}"
                id = by_pid.setdefault((main.pid, process.file, main.start.writer), unused)
            earlier = chosen.get(id)
            if earlier and (main.format == tracebacks.TRACEBACK or not main.frames) and earlier.main.frames:
                continue
            if earlier and earlier.main.format == main.format and earlier.main.frames != main.frames:
                self.files.moved.append(id)
            chosen[id] = process
        return iter(chosen.items())


def _rank_in(name: str) -> int | None:
    found = _RANK_IN_NAME.findall("/".join(name.split("/")[-2:]))
    return int(found[-1]) if found else None


def _is_its_own(trace: Trace) -> bool:
    waits = _OF_WAITING.fullmatch(trace.error or "") or _FROM_WAITING.search(trace.message)
    return not waits or "outofmemory" in trace.message


def _rank(snapshot: Snapshot, id: str, process: Process) -> Rank:
    threads = []
    for trace in process.threads:
        key = stack_key(trace.frames)
        snapshot.stacks[key] = trace.frames
        name = redaction.thread_name(trace.name)
        threads.append(Thread(key, name, trace is process.main, locals=trace.locals, native=trace.native))
        for place, text in trace.sources.items():
            snapshot.sources.setdefault(place.file, SourceFile()).lines[place.line] = text
    state = {True: "R", False: "S", None: ""}[process.main.active]
    samples = [Sample(0.0, state, threads=threads)]
    return Rank(id, int(id) if id.isdecimal() else None, pid=process.main.pid, source="file", samples=samples)
