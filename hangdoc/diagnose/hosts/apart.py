"""Doubts about evidence from several hosts."""

from __future__ import annotations

from hangdoc.diagnose.case import Case
from hangdoc.diagnose.fsdp import fsdp_divergence
from hangdoc.diagnose.result import Diagnosis


def add_doubts(case: Case, diagnosis: Diagnosis) -> None:
    differing = [file for file, source in case.snapshot.sources.items() if source.differs_between_hosts]
    diagnosis.notes += [
        f"{file} is not the same on all hosts, which can itself cause a hang." for file in differing[:2]
    ]
    is_doubtful = bool(differing)
    if case.snapshot.reach and case.snapshot.reach.by == "files" and diagnosis.verdict != "progressing":
        steps = [step for rank in case.readable if (step := case.steps_of(rank)) is not None]
        if steps and max(steps) - min(steps) > 1 and diagnosis.verdict in ("hung", "waiting"):
            diagnosis.verdict, diagnosis.findings = "inconclusive", []
            diagnosis.reason = "The snapshots are of different steps, so the job may have moved between them."
        elif not _shows_in_a_state(case):
            is_doubtful = True
            diagnosis.notes.append("The snapshots were taken apart. This holds if the job did not move between them.")
    for finding in diagnosis.findings if is_doubtful else []:
        finding.confidence = "medium" if finding.confidence == "high" else finding.confidence


def _shows_in_a_state(case: Case) -> bool:
    """ZeRO-3's and FSDP's own records of a step hold whenever they are read."""
    return bool(case.parting or ((parted := fsdp_divergence(case)) and parted.skip.in_state))
