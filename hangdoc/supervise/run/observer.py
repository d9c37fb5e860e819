"""The process that looks and reports for `hangdoc run`. It never signals the job."""

from __future__ import annotations

import math
import os
import time
import traceback
from dataclasses import replace
from multiprocessing.connection import Connection

from hangdoc.collect.agent.hub import Hub
from hangdoc.collect.discovery.follow import Follower
from hangdoc.collect.system import procfs
from hangdoc.diagnose.model.result import Diagnosis, Ending
from hangdoc.diagnose.pipeline.diagnosis import diagnose, without_ranks
from hangdoc.diagnose.pipeline.ending import allowed_in
from hangdoc.errors import is_debugging, own_fault
from hangdoc.evidence import fileformat
from hangdoc.evidence.snapshot import Snapshot
from hangdoc.report import terminal, wording
from hangdoc.supervise.cluster.share_node import ShareNode
from hangdoc.supervise.ending import kill, last_snapshot
from hangdoc.supervise.output.streams import STDERR, tell
from hangdoc.supervise.run import handoff
from hangdoc.supervise.run.agents import Agents
from hangdoc.supervise.run.last_look import last_look
from hangdoc.supervise.run.processes import adopt_orphans, without_variables
from hangdoc.supervise.run.protocol import (
    CANCELLED_SECONDS,
    READER_SECONDS,
    Close,
    Ended,
    Report,
    Request,
    Settings,
    Started,
    Word,
)
from hangdoc.supervise.run.scope import Scope, scope_of, takes_a_ray_cluster_along
from hangdoc.supervise.watch.stall import DYING_SECONDS
from hangdoc.supervise.watch.watcher import TICK_SECONDS, Hang, Watcher

_NO_RANK = "No rank was seen. Those of a job that lasts only a few seconds can come and go between two searches."
_START_SECONDS = 8.0
# Until all nodes have heard of the hang. One that ended its ranks sooner would make the others' crash.
_ALL_NODES_SECONDS = 3.0
_SHARED_REPORT = "report.txt"
_NO_RANKS = "No rank of a distributed job is in sight, so only --timeout ends this command."
_NOT_PROVEN = (
    "The job runs on: the hang is not proven, and its own timeout acts first. "
    "To have a job ended after so long without progress, give --stall SECONDS."
)
_CANCELLED = (
    f"The job runs on, since it was cancelled and may be saving. It has {CANCELLED_SECONDS / 60:g} min for that."
)


def say(message: str) -> None:
    tell(f"hangdoc: {message}")


class Observer:
    def __init__(
        self, settings: Settings, supervisor: Connection[Word | Scope, Request], spared: set[int], hub: Hub | None
    ) -> None:
        self._agents = Agents(hub) if hub else None
        self._settings, self._output, self._supervisor = settings, settings.output, supervisor
        parent = os.getppid()
        started = procfs.read_stat(parent)
        self._follower = Follower({parent: started.start_ticks} if started else {}, spared={os.getpid(), *spared})
        self._watcher = Watcher(self._follower, settings.stall, say)
        self._watcher.announces_each_job = False
        self._node = settings.share and ShareNode(settings.share, self._watcher, settings.stall, say)
        self._began = time.monotonic()
        self._looks = False  # not before the job starts, nor while it is being ended
        self._files_are_final = False
        self._hung_at = -math.inf  # when a hang was last seen to last
        self._notes: list[str] = []  # said once, and repeated in the report files
        self._reported: tuple[Diagnosis, Snapshot | None] | None = None
        self._hang: Hang | None = None
        self._ended: list[tuple[Diagnosis, Snapshot]] = []  # the hung jobs that were ended
        self._kept: list[str] = []  # where the evidence of each is, in words, and then that of a timeout
        self._cancelled_until = -math.inf
        self._has_put_off_an_end = False

    def run(self) -> None:
        adopt_orphans()  # what the hook leaves behind must not be taken for the job's
        while True:
            seconds = (self._node.collector if self._node else self._watcher).seconds_to_next_poll()
            request = self._supervisor.recv() if self._supervisor.poll(seconds) else None
            if isinstance(request, Close):
                self._close(request.ending)
                self._supervisor.send("written")
                return STDERR.finish(READER_SECONDS if request.ending.by in ("hang", "timeout") else TICK_SECONDS)
            if isinstance(request, Started):
                self._follower.command, self._looks = request.pid, True
                continue
            if isinstance(request, Ended):
                self._looks, self._hang, self._hung_at = True, None, -math.inf
                continue
            try:
                if request:
                    self._report(request)
                else:
                    self._poll()
            except Exception as error:
                self._give_up(error)
            if request:
                self._supervisor.send("reported")

    def _give_up(self, error: Exception) -> None:
        self._looks = False
        if is_debugging():
            traceback.print_exc()
        self._note(f"{own_fault(error)}, which has stopped looking for hangs.")
        self._note("--timeout still holds. Please report it, with the traceback that HANGDOC_DEBUG=1 gives.")

    def _note(self, *sentences: str) -> None:
        for sentence in sentences:
            if sentence not in self._notes:
                self._notes.append(sentence)
                say(sentence)

    def _poll(self) -> None:
        if not self._looks:
            return
        if not (self._node and self._node.collector.is_held) and (hang := self._watcher.poll()):
            self._report_hang(hang)
        elif self._node and (of_all_nodes := self._node.serve()) and (watch := self._watcher.latest):
            hang = Hang(watch, of_all_nodes, may_end=not allowed_in(of_all_nodes), is_repeated=watch.reported)
            watch.mark_reported()
            self._report_hang(hang, self._node)
        elif self._has_put_off_an_end and time.monotonic() > self._cancelled_until:
            self._has_put_off_an_end = False
            if self._hang and self._is_still_hung() and self._hang.watch in self._watcher.watches:
                self._report_hang(self._hang)
        if self._is_still_hung():
            self._hung_at = time.monotonic()
        self._warn_if_blind()
        if self._agents:
            self._note(*self._agents.absences(self._watcher.watches))

    def _warn_if_blind(self) -> None:
        waited = time.monotonic() - self._began
        if self._watcher.latest is None:
            program = handoff.carrier(process.program for process in self._follower.family)
            if program and (waited > _START_SECONDS or program not in handoff.MAY_RUN_HERE):
                self._note(*handoff.advice(program))
            elif self._settings.stall is not None and waited > max(self._settings.stall, _START_SECONDS):
                self._note(_NO_RANKS)
        for watch in self._watcher.watches:
            if watch.case and watch.capture.is_refused:
                rank = watch.case.ranks[0].rank
                if rank.problem and rank.remedy:
                    self._note(f"Cannot read the job's stacks: {rank.problem}.", *rank.remedy.split("\n"))
                    self._note("Without them, only --stall or --timeout ends a hang.")

    def _why_it_runs_on(self, hang: Hang) -> str | None:
        """None if this hang ends its job."""
        if not self._settings.kills:
            return "The job runs on, because of --no-kill."
        if kill.is_forbidden(hang.snapshot):
            if self._settings.timeout is None:
                return kill.SPARED
        elif not hang.may_end:
            return _NOT_PROVEN
        if takes_a_ray_cluster_along(hang.watch.job):
            return kill.SPARED_FOR_RAY
        return _CANCELLED if time.monotonic() <= self._cancelled_until else None

    def _report_hang(self, hang: Hang, node: ShareNode | None = None) -> None:
        """With `node`, every node comes here with the same evidence."""
        why_not = self._why_it_runs_on(hang)
        self._has_put_off_an_end, self._files_are_final = why_not == _CANCELLED, False
        if why_not and hang.is_repeated:
            self._hang = hang
            return
        diagnosis = self._output.diagnose(hang.snapshot, job_runs_on=bool(why_not))
        diagnosis = replace(diagnosis, ending=Ending(None), notes=[*diagnosis.notes, *self._earlier_ends()])
        if not why_not:
            scope = scope_of(hang.watch.job, self._watcher)
            self._looks = False
            self._supervisor.send(scope)
            diagnosis = self._keep(diagnosis, hang.snapshot)
            diagnosis.ending = Ending(None if scope.restarts else "hang")
            self._ended.append((diagnosis, hang.snapshot))
        self._hang, began = hang, time.monotonic()
        if node and not node.leads:
            say(f"The nodes have found the job hung. Their report is in {node.folder}/{_SHARED_REPORT}")
            self._write_files(diagnosis, hang.snapshot)
        else:
            if node:
                node.keep(_SHARED_REPORT, terminal.render(diagnosis).encode(errors="replace"))
                node.keep("snapshot.json", fileformat.encode(hang.snapshot))
            self._deliver(diagnosis, hang.snapshot)
        if why_not:
            say(why_not)
        else:
            time.sleep(max(0.0, began + _ALL_NODES_SECONDS - time.monotonic()) if node else 0)
            self._supervisor.send("reported")

    def _report(self, request: Report) -> None:
        self._files_are_final = False
        if is_ended := request.ending.by == "timeout":
            self._looks = False
        else:
            self._cancelled_until = request.asked_at + CANCELLED_SECONDS
        if self._is_still_hung() and self._reported:
            diagnosis, snapshot = self._reported
            diagnosis = self._keep(diagnosis, snapshot) if is_ended else diagnosis
            self._write_files(replace(diagnosis, ending=request.ending), snapshot)
            return
        diagnosis, snapshot = last_look(self._watcher, request, self._settings)
        diagnosis = self._keep(diagnosis, snapshot) if is_ended else diagnosis
        if self._node and snapshot:  # `hangdoc analyze` merges those of all nodes
            self._node.keep_own(fileformat.encode(snapshot))
        diagnosis = replace(diagnosis, ending=request.ending, notes=[*diagnosis.notes, *self._earlier_hangs()])
        if request.by_keyboard and not diagnosis.findings:  # whoever stops a healthy job by hand wants no report
            self._reported = diagnosis, snapshot
        else:
            self._deliver(diagnosis, snapshot)

    def _deliver(self, diagnosis: Diagnosis, snapshot: Snapshot | None) -> None:
        self._reported = diagnosis, snapshot
        STDERR.write("\n")  # the job may be in the middle of a line
        self._output.deliver_diagnosis(diagnosis, snapshot)
        self._note_written(diagnosis.ending)
        if not (self._hang and self._hang.is_repeated and self._hang.snapshot is snapshot):
            self._settings.run_the_hook(diagnosis)

    def _write_files(self, diagnosis: Diagnosis, snapshot: Snapshot | None) -> None:
        self._reported = diagnosis, snapshot
        self._output.write_files(diagnosis, snapshot)
        self._note_written(diagnosis.ending)

    def _note_written(self, ending: Ending | None) -> None:
        if ending and ending.by in ("hang", "timeout"):  # the job will have no status of its own to add
            self._files_are_final = True
            self._supervisor.send("written")

    def _is_still_hung(self) -> bool:
        return self._hang is not None and self._hang.watch.reported

    def _has_not_recovered(self) -> bool:
        if self._node:  # the leader holds the evidence of the stall
            return time.monotonic() - self._hung_at < DYING_SECONDS
        return self._hang is not None and (self._hang.watch.reported or self._hang.watch.held is not None)

    def _earlier_hangs(self) -> list[str]:
        moved = ["Earlier, hangdoc reported a hang, and the job then moved again."] if self._hang else []
        return [*self._earlier_ends(), *moved]

    def _earlier_ends(self) -> list[str]:
        ends = zip(self._ended, self._kept, strict=False)
        return [f"Earlier, hangdoc ended a job. {wording.gist(each)} {kept}" for (each, _), kept in ends]

    def _keep(self, diagnosis: Diagnosis, snapshot: Snapshot | None) -> Diagnosis:
        """Before the report, whose files may block until the job has gone."""
        if snapshot:
            diagnosis = last_snapshot.keep(diagnosis, snapshot)
            self._kept.append(diagnosis.next_steps[0])
        return diagnosis

    def _post_mortem(self, ending: Ending) -> tuple[Diagnosis, Snapshot] | None:
        """Of a job that has ended by itself: the stall that it died in, or else where its ranks parted."""
        if ending.by != "job" or ending.status is None:
            return None
        try:
            found = self._watcher.epitaph(ending.status)
            if not (found and found[0].verdict == "hung"):
                found = self._where_the_ranks_parted(ending.status) or found
        except Exception as error:
            self._give_up(error)
            return None
        if found:
            STDERR.write("\n")
            self._output.show(*found)
            self._settings.run_the_hook(found[0])
        return found

    def _where_the_ranks_parted(self, status: int) -> tuple[Diagnosis, Snapshot] | None:
        """A mismatch can end as a crash, or not at all, with the ranks training on each other's weights."""
        snapshot = self._agents.remains(status, self._watcher.latest) if self._agents else None
        diagnosis = diagnose(snapshot, job_runs_on=False) if snapshot else None
        return (diagnosis, snapshot) if snapshot and diagnosis and diagnosis.findings else None

    def _close(self, ending: Ending) -> None:
        if self._node:
            self._node.leave()
        if self._watcher.latest is None and (program := handoff.carrier(without_variables(self._settings.command)[:1])):
            self._note(*handoff.advice(program))
        died_of_it = bool(ending.status) and self._has_not_recovered()
        reported = self._ended[-1] if ending.by == "hang" and self._ended else self._reported
        # Once more, below all that the dying job has printed.
        said: list[str] = []
        if reported and ending.by in ("hang", "timeout") and self._output.repeats:
            self._output.repeat(*reported)
        elif ending.by == "hang":
            said = [*self._kept, *(wording.gist(each) for each, _ in self._ended)]
        else:
            said = [*self._earlier_ends(), *self._kept[len(self._ended) :]]
            said += [wording.gist(self._reported[0])] if self._reported and died_of_it and ending.by == "job" else []
        for sentence in said:
            say(sentence)
        if reported and (ending.by != "job" or died_of_it):
            diagnosis, snapshot = reported
            if self._files_are_final:
                return
        elif found := self._post_mortem(ending):
            diagnosis, snapshot = found
        else:
            diagnosis, snapshot = without_ranks(ending, self._settings.stall), None
            diagnosis.world_size = self._watcher.latest.job.world_size if self._watcher.latest else None
            if self._watcher.latest and diagnosis.verdict == "finished":  # or they would pass for why it failed
                diagnosis.findings = self._watcher.latest.stragglers.found
            diagnosis.notes += self._earlier_hangs() if self._watcher.latest else [_NO_RANK]
        notes = list(dict.fromkeys([*diagnosis.notes, *self._notes]))
        self._output.write_files(replace(diagnosis, ending=ending, notes=notes), snapshot)
