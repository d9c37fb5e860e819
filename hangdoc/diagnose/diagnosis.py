"""The way through: states, groups, verdict, signatures."""

from __future__ import annotations

from hangdoc.diagnose import describe, meaning, verdict
from hangdoc.diagnose.case import Case
from hangdoc.diagnose.meaning import Role
from hangdoc.diagnose.result import Diagnosis, Finding, RankSummary, Verdict
from hangdoc.diagnose.signatures import SIGNATURES, unknown
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.snapshot import MissingRanks, Snapshot

_MAX_UNWOUND = 2


def diagnose(snapshot: Snapshot) -> Diagnosis:
    case = Case(snapshot)
    decided, reason = verdict.decide(case)
    notes = _notes(case)
    findings = _findings(case, decided, notes)
    ages = [rank.output_age_seconds for rank in snapshot.ranks if rank.output_age_seconds is not None]
    return Diagnosis(
        verdict=decided,
        reason=reason,
        stall_seconds=verdict.stall_seconds(snapshot),
        still_seconds=round(min(rank.still_seconds for rank in case.readable), 1) if case.settled else None,
        output_age_seconds=min(ages, default=None),
        step=case.step,
        world_size=snapshot.world_size,
        ranks=[
            RankSummary(rank.rank, rank.state, describe.doing(snapshot, rank), case.steps_of(rank))
            for rank in case.ranks
        ],
        missing=_missing(case),
        only_rank_asked_for=snapshot.only_rank_asked_for,
        groups=case.groups,
        findings=findings,
        notes=notes,
        next_steps=_next_steps(case, decided, findings),
    )


def ended(stall_seconds: float | None) -> Diagnosis:
    """Of a job that hangdoc did not start, it cannot learn the exit status."""
    reason = "The job ended without a hang. Its own log says whether it succeeded."
    return Diagnosis("finished", reason, stall_seconds or verdict.MINIMUM_STALL_SECONDS)


def ranks_to_unwind(snapshot: Snapshot) -> list[str]:
    """Ranks whose native frames would decide whether they wait in a collective: one for each stack.

    Unwinding pauses a rank, so there are none unless the whole job is asleep, and these ranks in a lock's wait.
    """
    case = Case(snapshot)
    opaque = [rank for rank in case.ranks if not rank.waits]
    asleep = all(rank.asleep and not rank.busy for rank in case.ranks)
    if not (case.settled and asleep and case.sees_everything and len(case.ranks) > 1):
        return []
    for rank in opaque:
        hides_a_wait = rank.readable and (
            meaning.role(rank.frames[0]) is Role.AUTOGRAD or meaning.is_user_code(rank.frames[0])
        )
        if not (hides_a_wait and rank.state == "blocked" and rank.last and "futex" in rank.last.kernel_wait):
            return []
    ids = {rank.id for rank in opaque}
    return [group.ids[0] for group in case.groups if group.ids[0] in ids][:_MAX_UNWOUND]


def _findings(case: Case, decided: Verdict, notes: list[str]) -> list[Finding]:
    if decided == "progressing":
        return []
    for signature in SIGNATURES:
        try:
            if finding := signature.check(case):
                return [finding]
        except Exception as error:  # one signature's fault must not cost the user the stacks
            notes.append(f"The check for {signature.ID} failed ({type(error).__name__}). That is a fault in hangdoc.")
    fallback = unknown.explain(case, decided)
    return [fallback] if fallback else []


def _missing(case: Case) -> list[MissingRanks]:
    """While the others have not joined up yet, nothing shows that an absent rank ever ran."""
    joining = bool(case.readable) and all(rank.state == "rendezvous" for rank in case.readable)
    return [
        MissingRanks(missing.ranks, "never-started" if joining and missing.reason == "dead" else missing.reason)
        for missing in case.snapshot.missing
    ]


def _notes(case: Case) -> list[str]:
    notes = []
    problems: dict[str, list[str]] = {}
    for rank in case.ranks:
        if rank.rank.problem:
            problems.setdefault(rank.rank.problem, []).append(rank.id)
    for problem, ids in problems.items():
        notes.append(f"Could not read {name_ranks(ids)}: {problem}.")
    for file, source in case.snapshot.sources.items():
        if source.changed_since_start:
            notes.append(f"{file} has changed since the job started, so the lines shown may not be those that run.")
    return notes


def _next_steps(case: Case, decided: Verdict, findings: list[Finding]) -> list[str]:
    pid = case.ranks[0].rank.pid
    steps = list(dict.fromkeys(rank.rank.remedy for rank in case.ranks if rank.rank.remedy))
    if decided == "progressing" or any(finding.confidence == "high" for finding in findings):
        return steps
    if case.snapshot.only_rank_asked_for:
        return [*steps, f"Look at the whole job: hangdoc dump {pid} --all-ranks"]
    if any(missing.reason == "out-of-sight" for missing in case.snapshot.missing):
        steps.append("Run this on each of the job's other hosts: hangdoc dump --all-ranks")
    if stopped := [str(rank.rank.pid) for rank in case.ranks if rank.state == "stopped"]:
        steps.append(f"If nobody stopped the job on purpose, let it go on: kill -CONT {' '.join(stopped)}")
    if case.dead:
        steps.append(f"The job's log says why {name_ranks(case.dead)} ended; if it says nothing: dmesg | grep -i oom")
    if decided != "hung" and not stopped:
        steps.append(f"See whether it moves again: hangdoc watch {pid}")
    if decided == "hung":
        steps.append(f"Keep the whole stacks, to read or to share: hangdoc dump {pid} --all-ranks -v --save hang.json")
    # On the CPU, torch 2.13 can crash under this setting.
    if case.all_wait and not case.dead and any(rank.rank.uses_cuda for rank in case.ranks):
        steps.append(
            "To have PyTorch name the first collective that differs, restart with: TORCH_DISTRIBUTED_DEBUG=DETAIL"
        )
    return steps
