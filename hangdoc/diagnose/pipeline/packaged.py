"""What every finding needs where the code is a package's."""

from __future__ import annotations

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.fixes.config.packages import kept_outside
from hangdoc.diagnose.fixes.config.switches import turning_off
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Finding
from hangdoc.evidence import paths
from hangdoc.evidence.snapshot import Frame

# In these the suspect is held by what its own stack shows.
_ON_ITS_HOST = frozenset({"blocking-io", "busy-rank", "debugger-prompt", "thread-deadlock"})


def adapt(case: Case, finding: Finding) -> None:
    ids = set(finding.suspect_ids)
    suspects = [rank for rank in case.readable if rank.id in ids]
    finding.fixes = kept_outside(case, finding.fixes)
    if finding.id in _ON_ITS_HOST and suspects and not suspects[0].busy:
        finding.fixes[:0] = turning_off(case, suspects[0])
    if finding.location is None and len(ids) < len(case.ranks):
        without_code = (rank for rank in suspects if not rank.user_frames)
        draft.locate(finding, case, map(_in_the_program, without_code))


def _in_the_program(rank: RankState) -> Frame | None:
    """The innermost frame of the installed package that the rank was started in."""
    installed = [frame for frame in rank.frames if paths.is_installed(frame.file)]
    if not installed or frameworks.origin(installed[-1]) != "library":
        return None
    return next(frame for frame in installed if frameworks.package(frame) == frameworks.package(installed[-1]))
