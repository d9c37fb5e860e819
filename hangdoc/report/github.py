"""For the log of GitHub Actions, which reads some lines as commands."""

from __future__ import annotations

import os
import re

from hangdoc.diagnose.model.result import Diagnosis, Location
from hangdoc.evidence import paths
from hangdoc.report import wording
from hangdoc.report.printable import printable


def defused(text: str) -> str:
    """A path or a line of the job's source must not pass for a command."""
    return re.sub(r"(?m)^(\s*):(?=:)", r"\1: ", text).replace("##[", "## [")


def annotation(diagnosis: Diagnosis, workspace: str | None) -> str:
    """On the user's line, if that is in the checkout. GitHub drops an annotation on any other file from the diff."""
    finding = wording.first_finding(diagnosis)
    properties = {"title": f"hangdoc: {finding.id if finding and finding.fixes else diagnosis.verdict}"}
    message = [wording.gist(diagnosis), *wording.circumstances(diagnosis)]
    if place := _place(diagnosis, workspace):
        file = os.path.relpath(place.file, workspace) if workspace and _is_in(place, workspace) else place.file
        properties = {"file": file, "line": str(place.line), **properties}
    if finding and finding.fixes:
        message.append(f"Fix: {finding.fixes[0].title}")
    listed = ",".join(f"{name}={_escaped(value, '%:,')}" for name, value in properties.items())
    return f"::error {listed}::{'%0A'.join(_escaped(line, '%') for line in dict.fromkeys(message))}\n"


def _place(diagnosis: Diagnosis, workspace: str | None) -> Location | None:
    """Failing the finding's own, as for a branch inside a library, the user's call that leads there."""
    places = [place for finding in diagnosis.findings for place in (finding.location, *finding.related_locations)]
    places += [
        Location.of(shown.frame) for group in diagnosis.groups for shown in group.frames if shown.origin == "user"
    ]
    known = [place for place in places if place]
    return next((place for place in known if workspace and _is_in(place, workspace)), known[0] if known else None)


def _is_in(place: Location, workspace: str) -> bool:
    return place.file.startswith(f"{workspace.rstrip('/')}/") and not paths.is_installed(place.file)


def _escaped(text: str, special: str) -> str:
    return "".join(f"%{ord(char):02X}" if char in special else char for char in printable(text).replace("##[", "## ["))
