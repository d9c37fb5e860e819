"""The stacks and errors in any number of files, each with the process that it is of."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace

from hangdoc.evidence import redaction
from hangdoc.evidence.files import Files, LogEvent, LogEventKind, LogFile, Raised
from hangdoc.evidence.snapshot import Frame, Rank, Sample, Snapshot, SourceFile, Thread, stack_key
from hangdoc.readers import Refused, captions, exceptions, messages, naming, titles, writers
from hangdoc.readers.cleanup import Line, phrase
from hangdoc.readers.frame_lines import RECORDED, TRACEBACK
from hangdoc.readers.processes import Process
from hangdoc.readers.traces import Trace

MAX_STACKS = 20_000
_MAX_ERRORS = 256
_WRITER = phrase(r"(?:between collectives on ranks\. rank|was aborted on rank|^\[rank) (\d{1,5})")
_OF_LAUNCHERS = ("ChildFailedError", "ProcessExitedException", "ProcessRaisedException")


class Stacks:
    def __init__(self, files: Files) -> None:
        self.files = files
        self._processes: list[Process] = []
        self._errors: list[tuple[Process, Raised]] = []
        self._logged: dict[naming.Pid, set[int]] = defaultdict(set)

    def read(self, lines: list[Line], traces: list[Trace], log_file: LogFile, rank: int | None) -> None:
        found, file = writers.read(lines, traces), len(self.files.logs)
        log_file.formats += [each.main.format for each in found if each.main.frames or each.main.native]
        _note(log_file, "launcher-stack", [each for each in found if each.is_launcher or each.is_front_end])
        found = [each for each in found if not (each.is_launcher or each.main.error in _OF_LAUNCHERS)]
        ended = [each for each in found if exceptions.gave_up(each.main) and each.main.error != "Empty"]
        _note(log_file, "raised", ended)
        is_of_one = len({each.pid for each in found if not each.is_worker}) == 1
        named = captions.in_name(log_file.name) if is_of_one else None
        for process in found:
            main, process.file, process.caption = process.main, file, process.caption or named
            stated = _stated(process, rank)
            if exceptions.is_own(main) or (process.helper == "child" and exceptions.gave_up(main)):
                # A front end raises when it finds a rank dead, and that rank has said why.
                if len(log_file.errors) < _MAX_ERRORS and not (process.is_front_end and log_file.errors):
                    self._raise(stated[0], log_file)
            elif process.is_worker:
                self.files.workers.append(main.frames)
            elif process.is_front_end or process.helper == "child":
                continue
            elif main.native or len(main.frames) > (main.format == TRACEBACK and not main.error):
                self._processes += stated
            if len(self._processes) > MAX_STACKS:
                raise Refused(f"brings the number of stacks past {MAX_STACKS:,}")
        for (_, logged), line in {(each.writer, each.rank): each for each in lines if each.writer}.items():
            if logged is not None and (pid := titles.of_writer(line)[1]):
                self._logged[file, pid].add(logged)

    def _raise(self, process: Process, log_file: LogFile) -> None:
        main, id = process.main, None if process.rank is None else str(process.rank)
        what = messages.meaning(main.message)
        error = Raised(id, main.error or "", main.start.number, main.frames, process.helper)
        error.what, error.may_be_a_childs = what, main.origin == "process" and main.start.rank is None
        log_file.errors.append(error)
        self._errors.append((process, error))

    def ranks(self, snapshot: Snapshot, world_size: int | None) -> dict[str, Rank]:
        """Adds their frames and source to the snapshot, and gives the errors their ids."""
        world_size = world_size or self.files.settings.launched or None
        raised = [process for process, _ in self._errors if not process.is_front_end]
        everyone = _without_helpers([*self._processes, *raised])
        failed = set(map(id, raised))
        stacks = [each for each in everyone if id(each) not in failed]
        naming.number(everyone, world_size, self._logged)
        named = dict(zip(map(id, everyone), naming.ids(everyone, len(stacks)), strict=True))
        chosen = self._chosen([(named[id(each)] or "", each) for each in stacks])
        for process, error in self._errors:
            error.id = named.get(id(process))
            # Whoever has a stack of its own outlived the error.
            if process.main.origin == "process" and (owner := chosen.get(error.id or "")):
                error.helper = "child" if owner.main.start is not process.main.start else error.helper
        for log_file in self.files.logs:
            log_file.errors = _each_once(log_file.errors)
        chosen = self._with_the_rest(chosen, world_size)
        self.files.gave_up = [name for name, process in chosen.items() if exceptions.gave_up(process.main)]
        ranks = {name: _rank(snapshot, name, process) for name, process in chosen.items()}
        uses = Counter(id(process.main) for process in chosen.values())
        for name, process in chosen.items():
            if uses[id(process.main)] > 1:
                ranks[name].pid = None  # it is of one of them only
        return ranks

    def _chosen(self, named: list[tuple[str, Process]]) -> dict[str, Process]:
        """Of several stacks of one process, the last of the most telling kind."""
        chosen: dict[str, Process] = {}
        stayed: dict[str, bool] = {}
        for name, process in sorted(named, key=lambda each: each[1].helper is not None):
            main, earlier = process.main, chosen.get(name)
            if earlier and process.helper and not exceptions.is_interrupt(main):
                self._raise(process, self.files.logs[process.file])  # its wait failed, and the rank lives on
            if earlier and earlier.main.frames and not (main.frames and _worth(main) >= max(1, _worth(earlier.main))):
                continue
            if earlier and earlier.main.format == main.format:
                stayed[name] = stayed.get(name, True) and earlier.main.frames == main.frames
            chosen[name] = process
        self.files.moved = [name for name in stayed if not stayed[name]]
        self.files.repeated = [name for name in stayed if stayed[name]]
        return chosen

    def _with_the_rest(self, chosen: dict[str, Process], world_size: int | None) -> dict[str, Process]:
        shared = [name for name, each in chosen.items() if each.caption and each.caption.is_the_rest]
        if len(shared) != 1:
            return chosen
        name, process = shared[0], chosen[shared[0]]
        others = {each: chosen[each] for each in chosen if each != name or name.isdecimal()}
        dead = {error.id for _, error in self._errors if not error.helper}
        is_everyone = bool(process.caption and process.caption.is_everyone)
        world = list(map(str, range(world_size))) if world_size and world_size <= MAX_STACKS else []
        rest = [each for each in world if each not in others and each not in dead]
        # Unless all that the caption leaves out are known by their numbers, the stack might go to one of them.
        if rest and others.keys() <= set(world) and (is_everyone or len(rest) < len(world)):
            return others | dict.fromkeys(rest, process)
        if name.isdecimal():
            return chosen
        self.files.the_rest = "all ranks" if is_everyone and not others else "other ranks"
        for names in (self.files.moved, self.files.repeated):
            names[:] = [self.files.the_rest if each == name else each for each in names]
        return others | {self.files.the_rest: process}


def _worth(trace: Trace) -> int:
    """The watchdog logs the call that timed out. py-spy tells work from sleep. A traceback may be of a clean-up."""
    return 3 if trace.format == RECORDED else 2 if trace.active is not None else int(trace.format != TRACEBACK)


def _note(log_file: LogFile, kind: LogEventKind, found: list[Process]) -> None:
    if numbers := [each.main.start.number for each in found]:
        log_file.events.append(LogEvent(kind, min(numbers), max(numbers), len(numbers)))


def _stated(process: Process, rank_of_file: int | None) -> list[Process]:
    """One for each rank that is said to have this stack."""
    main, caption = process.main, process.caption
    if (rank := main.start.rank if main.rank is None else main.rank) is not None:
        return [replace(process, rank=rank)]
    if caption and caption.ranks and caption.counts == "rank":
        return [replace(process, rank=each) for each in caption.ranks]
    if caption and caption.is_the_rest:
        return [process]
    rank = int(said[1]) if (said := _WRITER.search(main.message)) and rank_of_file is None else rank_of_file
    if caption and caption.ranks and rank is None:
        return [replace(process, local_rank=each) for each in caption.ranks]
    return [replace(process, rank=rank)]


def _without_helpers(found: list[Process]) -> list[Process]:
    """Those that only the other processes show to be no ranks."""
    if any(each.title and each.title.role == "worker" for each in found):
        found = [each for each in found if not (each.title and each.title.role == "core")]
    by_pid = {(each.file, each.pid): each for each in found if each.main.pid and each.main.frames}
    children: dict[tuple[int, int | None], list[Process]] = defaultdict(list)
    for each in found:
        if each.main.frames and each.main.parent:
            children[each.file, each.main.parent].append(each)
    helpers: set[tuple[int, int | None]] = set()
    for key, own in children.items():
        if parent := by_pid.get(key):
            helpers.update((each.file, each.pid) for each in parent.helpers_among(own))
    return [each for each in found if each.main.error or (each.file, each.pid) not in helpers]


def _each_once(errors: list[Raised]) -> list[Raised]:
    """A launcher's summary repeats what the rank printed."""
    first: dict[object, Raised] = {}
    for error in errors:
        first.setdefault((error.id or id(error), error.type, *map(repr, error.frames[:1])), error)
    return sorted(first.values(), key=lambda error: error.line)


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
    return Rank(id, int(id) if id.isdecimal() else None, pid=process.pid, source="file", samples=samples)


def rank_at(snapshot: Snapshot, id: str, frames: list[Frame]) -> Rank:
    return _rank(snapshot, id, Process([Trace("", Line(0, "", ""), frames, main=True)]))
