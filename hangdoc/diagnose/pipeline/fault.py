"""Whether a restart on other hosts would help, and which to leave out. `machine` is never a guess."""

from __future__ import annotations

from hangdoc.diagnose import signatures
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.model.result import Finding
from hangdoc.diagnose.pipeline.cluster import pattern

_TRAITS = {each.ID: each.TRAITS for each in signatures.FOR_FILES}


def add_fault(case: Case, finding: Finding, on_several_hosts: bool) -> None:
    """Once the finding's suspects are complete. A signature that has seen the fault has set it already."""
    suspects = pattern.Suspects(case, finding)
    if finding.fault == "unknown" and _TRAITS[finding.id].is_of_the_code:
        finding.fault = "code"
    elif finding.fault == "unknown" and _have_a_bad_mount(case, suspects):
        finding.fault = "machine"
    if finding.confidence == "low":
        finding.fault = "unknown"
    if on_several_hosts:
        finding.pattern = pattern.told(case, finding, suspects, _TRAITS[finding.id].tier.is_a_divergence)
    finding.suspect_hosts = suspects.hosts if finding.fault == "machine" and not suspects.are_everywhere else []


def _have_a_bad_mount(case: Case, suspects: pattern.Suspects) -> bool:
    """One rank in the kernel's wait may have met a bad file. All of a host's, and no other's, have a bad mount."""
    in_the_kernel = [rank.last and rank.last.state == "D" for rank in case.ranks if rank.rank.rank in suspects.ranks]
    return suspects.single_out_their_hosts and bool(in_the_kernel) and all(in_the_kernel)
