"""Where a result goes. The terminal gets it first, so that no file can stand between the user and the diagnosis."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from hangdoc.diagnose.model.result import Diagnosis
from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.errors import EXIT_CANNOT_LOOK, CannotLook
from hangdoc.evidence import fileformat
from hangdoc.evidence.snapshot import Snapshot
from hangdoc.report import as_json, github, junit, markdown, terminal
from hangdoc.report.fixes import first_fix
from hangdoc.supervise.output import files
from hangdoc.supervise.output.originals.unmasking import unmasked
from hangdoc.supervise.output.patch import patch_file
from hangdoc.supervise.output.patch.from_edits import make_patch
from hangdoc.supervise.output.streams import STDERR, STDOUT, Stream, complain, on_github, tell

EXIT_HUNG = 3


def _page(diagnosis: Diagnosis, snapshot: Snapshot | None) -> str:
    from hangdoc.report.closeup.views import Closeup
    from hangdoc.report.closeup.whole import close_up, fault
    from hangdoc.report.html import document

    try:
        # It is kept: `run` may write the report again, when the ranks in the snapshot have moved on.
        diagnosis.closeup = diagnosis.closeup or close_up(diagnosis, snapshot)
        return document.render(diagnosis, diagnosis.closeup)
    except Exception as error:  # that must not cost the user the diagnosis, the other files, or the job's end
        return document.render(diagnosis, Closeup(faults=[fault("ranks", error)]))


# From the diagnosis, its snapshot, and whether to be verbose.
_FORMATS: dict[str, Callable[[Diagnosis, Snapshot | None, bool], str]] = {
    ".html": lambda diagnosis, snapshot, _: _page(diagnosis, snapshot),
    ".json": lambda diagnosis, *_: as_json.render(diagnosis),
    ".md": lambda diagnosis, _, verbose: markdown.render(diagnosis, verbose),
    ".xml": lambda diagnosis, _, verbose: junit.render(diagnosis, verbose),
    ".txt": lambda diagnosis, _, verbose: terminal.render(diagnosis, verbose),
}
_PATCH = ".patch"


@dataclass
class Output:
    json: bool = False
    verbose: bool = False
    reports: list[Path] = field(default_factory=list)
    save: Path | None = None
    stream: Stream = STDOUT
    for_ci: bool = False  # a hang also goes to the pages of the CI service that runs us
    inputs: list[str] | None = None  # of `analyze`. Its snapshot may be a stranger's, and its PIDs mean nothing here.
    offers_a_patch: bool = True
    _told: list[str] = field(default_factory=list)  # `run` may write the files several times

    def __post_init__(self) -> None:
        for path in self.reports:
            if path.suffix.lower() not in (endings := [*_FORMATS, _PATCH]):
                raise CannotLook(
                    f"Cannot tell a report format from {path}.", f"End the name in one of {', '.join(endings)}."
                )
        files.check_writable(self.reports, self.save)

    @property
    def _patches(self) -> list[Path]:
        return [path for path in self.reports if path.suffix.lower() == _PATCH]

    def diagnose(self, snapshot: Snapshot, job_runs_on: bool = True) -> Diagnosis:
        try:
            return diagnose(snapshot, job_runs_on)
        except Exception:
            if self.save:  # the evidence of a fault in hangdoc is worth the most
                files.write([files.Content(self.save, fileformat.encode(snapshot))])
            raise

    def deliver(self, snapshot: Snapshot) -> int:
        """Gives the exit status."""
        return self.deliver_diagnosis(self.diagnose(snapshot), snapshot)

    def deliver_diagnosis(self, diagnosis: Diagnosis, snapshot: Snapshot | None) -> int:
        self._add_patch(diagnosis, snapshot)
        self._print(diagnosis, snapshot)
        written = self.write_files(diagnosis, snapshot, self._for_github(diagnosis))
        return EXIT_HUNG if diagnosis.verdict == "hung" else 0 if written else EXIT_CANNOT_LOOK

    def show(self, diagnosis: Diagnosis, snapshot: Snapshot | None) -> None:
        """Without the report files."""
        self._add_patch(diagnosis, snapshot)
        self._print(diagnosis, snapshot)
        if summary := self._for_github(diagnosis):
            files.write([summary])

    @property
    def repeats(self) -> bool:
        """Only for a person: a program may read standard output, and a log can be searched."""
        return not self.json and (self.stream.is_a_screen or (self.stream is STDERR and STDERR.is_piped_from_a_screen))

    def repeat(self, diagnosis: Diagnosis, snapshot: Snapshot | None) -> None:
        """After a kill, below the launcher's tracebacks. The report came before it too, since a kill can hang."""
        if self.repeats:
            refused = [] if diagnosis.patch and diagnosis.patch.diff else self._told
            for line in [*refused, "hangdoc: Here is the report again.", ""]:
                tell(line)
            self._print(diagnosis, snapshot)

    def write_files(self, diagnosis: Diagnosis, snapshot: Snapshot | None, more: files.Content | None = None) -> bool:
        self._add_patch(diagnosis, snapshot)
        reports = (path for path in self.reports if path not in self._patches)
        texts = {path: _FORMATS[path.suffix.lower()](diagnosis, snapshot, self.verbose) for path in reports}
        wanted = [files.Content(path, text.encode(errors="replace")) for path, text in texts.items()]
        if data := patch_file.content(diagnosis):
            wanted += [files.Content(path, data) for path in self._patches]
        if self.save and snapshot:
            wanted.append(files.Content(self.save, fileformat.encode(snapshot)))
        elif self.save:
            tell(f"hangdoc: There are no stacks to save in {self.save}.")
        failures = files.write([*wanted, *filter(None, [more])])
        for failure in failures:
            complain(failure)
        if not (data and failures):
            told = [line for path in self._patches for line in patch_file.settle(path, diagnosis)]
            for line in told if told != self._told else []:
                tell(line)
            self._told = told
        return not failures

    def lacks_a_way_to_patch(self, diagnosis: Diagnosis) -> bool:
        """The first fix is an edit, and no later command could write it as a patch."""
        fix = first_fix(diagnosis)
        return bool(fix and fix.edits and not self._patches and not self._rerun(diagnosis))

    def _rerun(self, diagnosis: Diagnosis) -> str | None:
        if self.inputs is not None:
            return f"hangdoc analyze {'FILE...' if self.inputs[3:] or '-' in self.inputs else shlex.join(self.inputs)}"
        return diagnosis.rerun or (f"hangdoc analyze {shlex.quote(str(self.save))}" if self.save else None)

    def _add_patch(self, diagnosis: Diagnosis, snapshot: Snapshot | None) -> None:
        fix = first_fix(diagnosis)
        if not (fix and fix.edits and snapshot):
            return
        patch = diagnosis.patch or make_patch(fix.edits, snapshot, is_live=self.inputs is None)
        commands = []
        if self._patches and patch.diff:
            commands = [patch_file.command(self._patches[0], patch)]
        elif (patch.diff or patch.lacks_source) and (rerun := self._rerun(diagnosis)):
            commands = [f"{rerun} --report fix.patch", patch_file.command(Path("fix.patch"), patch)]
        diagnosis.patch = replace(patch, commands=commands * self.offers_a_patch)

    def plain(self, diagnosis: Diagnosis) -> str:
        return as_json.render(diagnosis) if self.json else terminal.render(diagnosis, self.verbose)

    def _for_github(self, diagnosis: Diagnosis) -> files.Content | None:
        """Prints the annotation, and gives the step summary."""
        if not (self.for_ci and on_github() and (diagnosis.verdict == "hung" or diagnosis.ending)):
            return None
        STDERR.write(github.annotation(diagnosis, os.environ.get("GITHUB_WORKSPACE")))
        summary = os.environ.get("GITHUB_STEP_SUMMARY")
        text = f"\n{markdown.render(diagnosis)}".encode(errors="replace")
        return files.Content(Path(summary), text, appends=True) if summary else None

    def _print(self, diagnosis: Diagnosis, snapshot: Snapshot | None) -> None:
        self.stream.write(self._text(diagnosis, snapshot, self.stream, self.json))
        if self.stream.error and self.stream is not STDERR:
            tell(f"hangdoc: Cannot write to standard output: {self.stream.error.strerror}. The report follows here.")
            STDERR.write(self._text(diagnosis, snapshot, STDERR, json=False))

    def _text(self, diagnosis: Diagnosis, snapshot: Snapshot | None, stream: Stream, json: bool) -> str:
        if json:
            return as_json.render(diagnosis).replace("##[", "#\\u0023[")  # the same JSON, and no command to GitHub
        if snapshot and stream.is_a_screen:
            diagnosis = unmasked(diagnosis, snapshot, is_live=self.inputs is None)
        text = terminal.render_for(stream.file, diagnosis, self.verbose)
        return github.defused(text) if on_github() else text
