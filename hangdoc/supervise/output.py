"""Where a result goes. The terminal gets it first, so that no file can stand between the user and the diagnosis."""

from __future__ import annotations

import io
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from hangdoc.diagnose.diagnosis import diagnose
from hangdoc.diagnose.result import Diagnosis
from hangdoc.errors import CannotLook
from hangdoc.evidence import fileformat
from hangdoc.evidence.snapshot import Snapshot
from hangdoc.report import as_json, terminal
from hangdoc.report.printable import printable
from hangdoc.supervise import files

EXIT_CANNOT_LOOK = 2
EXIT_HUNG = 3
_FORMATS = (".json", ".txt")


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def complain(error: CannotLook) -> None:
    for line in (f"hangdoc: {error.cause}", *error.remedy.split("\n")):
        tell(line)


@dataclass
class Output:
    json: bool = False
    verbose: bool = False
    reports: list[Path] = field(default_factory=list)
    save: Path | None = None

    def __post_init__(self) -> None:
        for path in self.reports:
            if path.suffix.lower() not in _FORMATS:
                raise CannotLook(
                    f"Cannot tell a report format from {path}.", f"End the name in {' or '.join(_FORMATS)}."
                )
        paths = [*self.reports, *filter(None, [self.save])]
        if self.save and self.save.resolve() in (path.resolve() for path in self.reports):
            raise CannotLook(f"--save and --report both name {self.save}.", "Give each a file of its own.")
        for path in paths:
            files.check_writable(path)

    def deliver(self, snapshot: Snapshot) -> int:
        """Gives the exit status."""
        try:
            diagnosis = diagnose(snapshot)
        except Exception:
            if self.save:  # the evidence of a fault in hangdoc is worth the most
                files.write(self.save, fileformat.encode(snapshot))
            raise
        return self.deliver_diagnosis(diagnosis, snapshot)

    def deliver_diagnosis(self, diagnosis: Diagnosis, snapshot: Snapshot | None) -> int:
        self._print(diagnosis)
        wanted = [(path, self._rendered(diagnosis, path).encode()) for path in self.reports]
        if self.save and snapshot:
            wanted.insert(0, (self.save, fileformat.encode(snapshot)))
        elif self.save:
            tell(f"The job ended without a hang, so there is nothing to save in {self.save}.")
        status = 0
        for path, data in wanted:
            try:
                files.write(path, data)
            except CannotLook as error:
                complain(error)
                status = EXIT_CANNOT_LOOK
        return EXIT_HUNG if diagnosis.verdict == "hung" else status

    def _rendered(self, diagnosis: Diagnosis, path: Path) -> str:
        return as_json.render(diagnosis) if path.suffix.lower() == ".json" else terminal.render(diagnosis, self.verbose)

    def _print(self, diagnosis: Diagnosis) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        try:
            if self.json:
                sys.stdout.write(as_json.render(diagnosis))
            else:
                terminal.write(diagnosis, sys.stdout, self.verbose)
            sys.stdout.flush()
        except OSError as error:
            # Or Python would fail once more, on its own flush at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if not isinstance(error, BrokenPipeError):
                tell(f"hangdoc: Cannot write to standard output: {error.strerror}.")
