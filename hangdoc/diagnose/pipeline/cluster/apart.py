"""Doubts about evidence from several hosts."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoc.diagnose.core.verdict import Claim, Ground
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.fsdp import fsdp_divergence
from hangdoc.diagnose.model.result import Diagnosis


def _were_taken_apart(case: Case) -> bool:
    return case.snapshot.reach is not None and case.snapshot.reach.by == "files"


def claims(case: Case) -> Iterator[Claim]:
    steps = (
        [step for rank in case.readable if (step := case.steps_of(rank)) is not None] if _were_taken_apart(case) else []
    )
    if steps and max(steps) - min(steps) > 1 and case.waiting:
        yield Claim(Ground.NOT_OF_NOW, "The snapshots are of different steps, so the job may have moved between them.")


def add_doubts(case: Case, diagnosis: Diagnosis) -> None:
    differing = [file for file, source in case.snapshot.sources.items() if source.differs_between_hosts]
    diagnosis.notes += [
        f"{file} is not the same on all hosts, which can itself cause a hang." for file in differing[:2]
    ]
    may_have_moved = _were_taken_apart(case) and bool(diagnosis.findings) and not _shows_in_a_state(case)
    if may_have_moved:
        diagnosis.notes.append("The snapshots were taken apart. This holds if the job did not move between them.")
    for finding in diagnosis.findings if differing or may_have_moved else []:
        finding.at_most("medium")


def _shows_in_a_state(case: Case) -> bool:
    """ZeRO-3's and FSDP's own records of a step hold whenever they are read."""
    return bool(case.zero3_divergence or ((parted := fsdp_divergence(case)) and parted.skip.in_state))
