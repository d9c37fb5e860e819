"""For the user's own terminal: a diagnosis with their lines as they wrote them, short of secrets."""

from __future__ import annotations

from dataclasses import replace

from hangdoc.collect.system import deadline
from hangdoc.diagnose.model.result import Diagnosis, Finding, ShownFrame
from hangdoc.evidence.snapshot import Snapshot
from hangdoc.supervise.output.originals import lookup
from hangdoc.supervise.output.originals.original import Unusable

_SECONDS = 2.0
_LONGEST_LINE = 500


def unmasked(diagnosis: Diagnosis, snapshot: Snapshot, is_live: bool) -> Diagnosis:
    """A copy. Lines stay masked where the file is not at hand as the snapshot saw it, or is slow to read."""
    wanted: dict[str, set[int]] = {}
    for finding in diagnosis.findings:
        if finding.location:
            wanted.setdefault(finding.location.file, set()).update(number for number, _ in finding.excerpt)
    for shown in (shown for group in diagnosis.groups for shown in group.frames if shown.origin == "user"):
        wanted.setdefault(shown.frame.file, set()).add(shown.frame.line)
    real: dict[tuple[str, int], str] = {}

    def read() -> None:
        for file in (file for file in wanted if file in snapshot.sources):
            real.update(_real_lines(snapshot, file, wanted[file], is_live))

    def of_finding(finding: Finding) -> Finding:
        file = finding.location.file if finding.location else ""
        return replace(finding, excerpt=[(number, real.get((file, number), text)) for number, text in finding.excerpt])

    def of_frame(shown: ShownFrame) -> ShownFrame:
        return replace(shown, source=real.get((shown.frame.file, shown.frame.line), shown.source))

    deadline.within(_SECONDS, read)
    groups = [replace(group, frames=[*map(of_frame, group.frames)]) for group in diagnosis.groups]
    return replace(diagnosis, findings=[*map(of_finding, diagnosis.findings)], groups=groups)


def _real_lines(snapshot: Snapshot, file: str, numbers: set[int], is_live: bool) -> dict[tuple[str, int], str]:
    try:
        original = lookup.find(snapshot, [file], [], is_live)[1][file]
    except (Unusable, OSError, ValueError):  # no current folder, or a name that cannot be a path
        return {}
    short = (number for number in numbers & original.seen.keys() if len(original.lines[number - 1]) <= _LONGEST_LINE)
    return {(file, number): original.lines[number - 1] for number in short if not original.may_hold_a_secret(number)}
