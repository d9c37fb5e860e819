"""What the user wants done about a hang, and in which order it is done."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from hangdoc.diagnose.model.result import Diagnosis
from hangdoc.diagnose.pipeline.diagnosis import ended
from hangdoc.evidence.snapshot import Snapshot
from hangdoc.supervise.ending import kill, last_snapshot
from hangdoc.supervise.ending.on_hang import Hook
from hangdoc.supervise.output.delivery import Output
from hangdoc.supervise.output.streams import tell


@dataclass
class Policy:
    stall: float | None
    kills: bool
    hook: Hook | None
    output: Output

    def run_the_hook(self, diagnosis: Diagnosis) -> None:
        if self.hook and diagnosis.verdict == "hung":
            self.hook.start(self.output.plain(diagnosis))
            self.hook.finish()

    def report_the_end(self, epitaph: tuple[Diagnosis, Snapshot] | None) -> int:
        """Of a job that has ended by itself. Gives the exit status."""
        diagnosis, snapshot = epitaph or (ended(self.stall), None)
        status = self.output.deliver_diagnosis(diagnosis, snapshot)
        self.run_the_hook(diagnosis)
        return status

    def report_and_end(self, snapshot: Snapshot, end: Callable[[], str]) -> int:
        """`end` ends the job, and says how that went. `run` has its supervisor do that."""
        ends = self.kills and not kill.is_forbidden(snapshot)
        diagnosis = self.output.diagnose(snapshot, job_runs_on=not ends)
        if self.output.lacks_a_way_to_patch(diagnosis):
            diagnosis = last_snapshot.keep(diagnosis, snapshot)
        status = self.output.deliver_diagnosis(diagnosis, snapshot)
        if self.hook:
            self.hook.start(self.output.plain(diagnosis))
            self.hook.wait(kill.AFTER_THE_REPORT_SECONDS)
        if self.kills:
            tell(end() if ends else kill.SPARED)
        if self.hook:
            self.hook.finish()
        if ends:
            self.output.repeat(diagnosis, snapshot)
        return status
