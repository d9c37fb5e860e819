"""The snapshot that is kept of a job that hangdoc ends, whatever becomes of the terminal and the report files."""

from __future__ import annotations

import os
import shlex
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from hangdoc.collect.system import deadline
from hangdoc.diagnose.model.result import Diagnosis
from hangdoc.evidence import fileformat
from hangdoc.evidence.snapshot import Snapshot

_SECONDS = 2.0
_NOT_KEPT = "The evidence could not be kept: neither the home folder nor the temporary one takes a file."


def keep(diagnosis: Diagnosis, snapshot: Snapshot) -> Diagnosis:
    """The first next step then says where."""
    rerun = _keep(snapshot)
    said = f"The evidence is kept: {rerun}" if rerun else _NOT_KEPT
    return replace(diagnosis, rerun=rerun, next_steps=[said, *diagnosis.next_steps])


def _keep(snapshot: Snapshot) -> str | None:
    """At home if it can, since a node's or a container's temporary files go with the job."""
    data = fileformat.encode(snapshot)
    for folder in (_state_folder, tempfile.gettempdir):
        if path := deadline.within(_SECONDS, partial(_write, folder, data)):
            return f"hangdoc analyze {shlex.quote(path)}"
    return None


def _state_folder() -> str:
    state = os.environ.get("XDG_STATE_HOME", "")
    folder = (Path(state) if os.path.isabs(state) else Path.home() / ".local" / "state") / "hangdoc"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return str(folder)


def _write(folder: Callable[[], str], data: bytes) -> str | None:
    try:
        descriptor, path = tempfile.mkstemp(".json", time.strftime("hangdoc-%Y%m%d-%H%M%S-"), folder())
    except (OSError, RuntimeError):  # the latter for a user without a home
        return None
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
    except OSError:
        Path(path).unlink(missing_ok=True)
        return None
    return path
