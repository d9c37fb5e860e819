"""A rank's last error, in words."""

from __future__ import annotations

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.frameworks.pytorch import LOST_ITS_PEERS
from hangdoc.diagnose.model.result import Finding, Fix, Location
from hangdoc.diagnose.model.roles import CALLS, Role
from hangdoc.evidence.lifecycle import Error
from hangdoc.evidence.snapshot import Frame
from hangdoc.evidence.values import MASK

ID = "rank-died"
_COMMUNICATES = {*CALLS, Role.RENDEZVOUS, Role.AUTOGRAD, Role.ZERO3_FETCH}
# Memory, files, the network and the GPU raise others.
_MISTAKES = {"AssertionError", "AttributeError", "IndexError", "KeyError", "NameError", "TypeError", "ValueError"}
_MISTAKES |= {"NotImplementedError", "StopIteration", "UnboundLocalError", "ZeroDivisionError"}


def add_fault(finding: Finding, error: Error) -> None:
    if error.type in _MISTAKES:
        finding.fault = "code"


def told(error: Error) -> str:
    return f"{error.type} ({error.message})" if error.message.strip(MASK) else error.type


def user_frames(error: Error) -> list[Frame]:
    return list(filter(frameworks.is_user_code, error.traceback))


def place(error: Error) -> Location | None:
    return next(map(Location.of, user_frames(error)), None)


def is_a_symptom(error: Error) -> bool:
    communicates = frameworks.resting_role(error.traceback) in _COMMUNICATES
    return error.type.startswith("Dist") or (communicates and bool(LOST_ITS_PEERS.search(error.message)))


def mend(error: Error) -> Fix:
    at = f" at {found.file}:{found.line}" if (found := place(error)) else ""
    whole = f"Its whole traceback is in {error.file}." if error.file else ""
    return Fix(f"Fix the {error.type}{at}, and start the job again.", whole, "The work since the last checkpoint.")
