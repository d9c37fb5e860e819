"""The way through: states, groups, verdict, signatures."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from hangdoc.diagnose import frameworks, signatures
from hangdoc.diagnose.core import ranking
from hangdoc.diagnose.core.divergence import by_key
from hangdoc.diagnose.core.ranking import Candidate
from hangdoc.diagnose.core.verdict import PROOFS, Claim, Ground
from hangdoc.diagnose.facts import commands, describe, other_callers, timeouts
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.held_up import all_held
from hangdoc.diagnose.facts.leaving import has_returned
from hangdoc.diagnose.facts.rewinding import at_their_calls
from hangdoc.diagnose.findings import chain, ray, stackless
from hangdoc.diagnose.findings.engines import add_the_waiting_engine
from hangdoc.diagnose.model.result import Diagnosis, Ending, Finding, RankSummary, Verdict
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.model.traits import Tier
from hangdoc.diagnose.pipeline import claims, files, pace, peers
from hangdoc.diagnose.pipeline.cluster import absence, apart, crowds
from hangdoc.diagnose.pipeline.fault import add_fault
from hangdoc.diagnose.pipeline.packaged import adapt
from hangdoc.diagnose.signatures import Signature, collective_mismatch, unknown
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.snapshot import MissingRanks, Snapshot

_MAX_UNWOUND = 2
_TO_RECORD = "To have each collective's size and line recorded, restart with: TORCH_NCCL_TRACE_BUFFER_SIZE=2000"


def diagnose(snapshot: Snapshot, job_runs_on: bool = True) -> Diagnosis:
    """A job that is about to be ended gets no next steps that need it alive."""
    if snapshot.outside and snapshot.outside.files:
        diagnosis = files.diagnose(case := Case(snapshot))
    else:
        case, status = Case(crowds.folded(snapshot)), snapshot.exit_status
        diagnosis = _of_a_live_job(case, job_runs_on) if status is None else _after_the_end(case, status)
        pace.add_pace(case, diagnosis, job_runs_on)
        crowds.unfold(diagnosis, case.snapshot)
        if snapshot.reach or len(case.by_host) > 1:
            _across_hosts(case, diagnosis)
    for finding in diagnosis.findings:
        add_fault(case, finding, diagnosis.of_several_hosts)
    return diagnosis


def _across_hosts(case: Case, diagnosis: Diagnosis) -> None:
    diagnosis.of_several_hosts = True
    diagnosis.gaps = [replace(gap, ranks=gap.ranks or absence.sole_ranks(case, gap)) for gap in case.snapshot.gaps]
    apart.add_doubts(case, diagnosis)


def _of_a_live_job(case: Case, job_runs_on: bool) -> Diagnosis:
    snapshot = case.snapshot
    claim = claims.decide(case)
    decided = claim.verdict
    notes = _notes(case)
    findings = _findings(case, claim, notes)
    ages = [rank.output_age_seconds for rank in snapshot.ranks if rank.output_age_seconds is not None]
    return Diagnosis(
        verdict=decided,
        reason=_reason(claim, findings),
        stall_seconds=timeouts.stall_seconds(case),
        still_seconds=round(min(rank.still_seconds for rank in case.readable), 1) if case.settled else None,
        working=any(rank.busy for rank in case.ranks) or case.is_an_idle_engine or decided == "progressing",
        test=snapshot.test,
        output_age_seconds=min(ages, default=None),
        # GPU ranks count on past the step that holds them up.
        step=findings[0].step if findings and case.runs_ahead else case.step,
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
        next_steps=_next_steps(case, decided, findings, job_runs_on),
        rerun=f"hangdoc dump {target}" if job_runs_on and (target := commands.target(snapshot, True)) else None,
    )


def _reason(claim: Claim, findings: list[Finding]) -> str:
    if claim.ground is Ground.REST and any(finding.confidence == "high" for finding in findings):
        return "The cause is seen, but nothing proves that the ranks will wait for ever."
    return claim.reason


def _after_the_end(case: Case, status: int) -> Diagnosis:
    found = without_ranks(Ending("job", status), case.snapshot.stall_seconds)
    found.notes = _notes(case)
    found.findings = _by_signatures(
        case, (each for each in signatures.SIGNATURES if each.TRAITS.reads_histories), found.notes
    )
    if found.findings and not status:
        found.reason += " But its ranks' calls did not pair up, so it may have trained on the wrong weights."
    found.world_size = case.snapshot.world_size
    found.ranks = [RankSummary(rank.rank, rank.state, "ended", None) for rank in case.ranks]
    return found


def ended(stall_seconds: float | None) -> Diagnosis:
    """Of a job that hangdoc did not start, it cannot learn the exit status."""
    reason = "The job has ended, and hangdoc did not start it. Its own log says whether it succeeded."
    return Diagnosis("finished", reason, stall_seconds or timeouts.MINIMUM_STALL_SECONDS)


def without_ranks(ending: Ending, stall_seconds: float | None) -> Diagnosis:
    """Of a command under `run` that has ended, or in which nothing could be read."""
    decided: Verdict = "inconclusive" if ending.by != "job" else "failed" if ending.status else "finished"
    reason = f"The job ended with exit status {ending.status}." if ending.by == "job" else "No rank could be read."
    return Diagnosis(decided, reason, stall_seconds or timeouts.MINIMUM_STALL_SECONDS, ending=ending)


def ranks_to_unwind(snapshot: Snapshot) -> list[str]:
    """Ranks whose native frames would decide whether they wait in a collective: one for each stack.

    Unwinding pauses a rank, so there are none unless the whole job is asleep, and these ranks in a lock's wait.
    """
    return _to_unwind(Case(snapshot))


def _to_unwind(case: Case) -> list[str]:
    opaque = [rank for rank in case.ranks if not rank.waits and not has_returned(case, rank)]
    asleep = all(rank.asleep and not rank.busy for rank in case.ranks)
    if not (case.settled and asleep and case.sees_everything and len(case.ranks) > 1):
        return []
    for rank in opaque:
        hides_a_wait = rank.readable and (
            frameworks.role(rank.frames[0]) is Role.AUTOGRAD or frameworks.is_user_code(rank.frames[0])
        )
        if not (hides_a_wait and rank.state == "blocked" and rank.last and "futex" in rank.last.kernel_wait):
            return []
    # A group's status shows DDP's ops. Only a request of the user's is not in it.
    told = {rank.id for rank in opaque if rank.phase == "backward" and rank.last and rank.last.calls}
    ids = {rank.id for rank in opaque if not rank.native} - told
    return [group.ids[0] for group in case.groups if group.ids[0] in ids][:_MAX_UNWOUND]


def _findings(case: Case, claim: Claim, notes: list[str]) -> list[Finding]:
    if claim.ground is Ground.NOT_OF_NOW and not case.suspended:
        return []
    moves = claim.verdict == "progressing"
    findings = _by_signatures(
        case, (each for each in signatures.SIGNATURES if each.TRAITS.of_a_job_that_moves == moves), notes
    )
    if moves:
        return findings
    if findings and all_held(case) and claim.ground not in PROOFS and (doubt := other_callers.doubt(case)):
        other_callers.add_doubt(findings, doubt)
    fallback = None if findings else stackless.explain(case) or ray.explain(case, claim.verdict, unknown.ID)
    fallback = None if findings else fallback or unknown.explain(case, claim.verdict)
    return absence.add_finding(case, [fallback] if fallback else findings)


def _by_signatures(case: Case, asked: Iterable[Signature], notes: list[str]) -> list[Finding]:
    candidates = []
    for signature in asked:
        traits = signature.TRAITS
        try:
            seen = at_their_calls(case) if traits.reads_calls else case
            if finding := peers.check(seen, signature):
                chain.add_where_they_rest(seen, finding)
                add_the_waiting_engine(case, finding)
                adapt(case, finding)
                # One that has seen the ranks part outside the model is no default.
                is_default = traits.is_default and not (finding.tier is Tier.BRANCH and finding.confidence == "high")
                finding.tier = finding.tier or traits.tier
                candidates.append(Candidate(finding, finding.tier, is_default))
        except Exception as error:
            notes.append(signatures.failure(signature, error))
    if other_callers.with_outsiders(case):  # nothing says that the other ranks belong in such a call
        candidates = [each for each in candidates if not each.tier.is_a_divergence]
    return ranking.choose(candidates)


def _missing(case: Case) -> list[MissingRanks]:
    """While the others have not joined up yet, nothing shows that an absent rank ever ran."""
    joining = bool(case.readable) and all(rank.state == "rendezvous" for rank in case.readable)
    return [
        MissingRanks(missing.ranks, "never-started" if joining and missing.reason == "dead" else missing.reason)
        for missing in case.snapshot.missing
    ]


def _notes(case: Case) -> list[str]:
    notes = absence.notes(case) + ray.notes(case)
    problems = by_key((rank.rank.problem, rank.id) for rank in case.ranks if rank.rank.problem)
    for problem, ids in problems.items():
        notes.append(f"Could not read {name_ranks(ids)}: {problem}.")
    notes += stackless.seen(case)
    for file, source in case.snapshot.sources.items():
        if source.changed_since_start:
            notes.append(f"{file} has changed since the job started, so the lines shown may not be those that run.")
    return notes


def _from_inside_the_container(case: Case) -> list[str]:
    """py-spy cannot unwind a process in another PID namespace."""
    apart = {rank.id for rank in case.snapshot.ranks if rank.container and rank.container.pid not in (None, rank.pid)}
    if not (apart and apart.intersection(_to_unwind(case))):
        return []
    return ["Look from inside the container, where native frames can be read: hangdoc portable collect.py"]


def _next_steps(case: Case, decided: Verdict, findings: list[Finding], job_runs_on: bool) -> list[str]:
    snapshot = case.snapshot
    steps = _remedies(case) + absence.remedies(case) + (ray.next_steps(case) if job_runs_on else [])
    if case.unseen and not (snapshot.gaps or snapshot.only_rank_asked_for):
        steps.append(_widen_the_view(snapshot, job_runs_on))
    if decided in ("waiting", "inconclusive") and job_runs_on:
        steps += _from_inside_the_container(case)
    if case.is_an_idle_engine or decided == "progressing" or any(finding.confidence == "high" for finding in findings):
        return steps
    the_job, whole = commands.target(snapshot), commands.target(snapshot, whole_job=True)
    if snapshot.only_rank_asked_for:
        return [*steps, f"Look at the whole job: hangdoc dump {whole}"]
    stopped = [(rank.rank.host, rank.rank.pid) for rank in case.ranks if rank.state == "stopped" and job_runs_on]
    if lines := commands.signalling(snapshot, "kill -CONT", stopped):
        steps.append("If nobody stopped the job on purpose, let it go on: " + "\n".join(lines))
    if case.dead:
        steps.append(f"The job's log says why {name_ranks(case.dead)} ended; if it says nothing: dmesg | grep -i oom")
    if not job_runs_on:
        steps.append("To keep the whole stacks, to read or to share, give hangdoc: -v --save hang.json")
    elif commands.is_from_inside(snapshot):
        steps += ["See whether it moves again: take another snapshot in a few minutes."] * (decided != "hung")
    elif decided != "hung" and not stopped:
        again = f"watch {the_job}" if case.readable else f"dump {whole}"
        steps.append(f"See whether it moves again: hangdoc {again}")
    elif decided == "hung" and case.readable:
        steps.append(f"Keep the whole stacks, to read or to share: hangdoc dump {whole} -v --save hang.json")
    groups = [group for rank in case.ranks for group in rank.rank.process_groups if group.has_an_open_call]
    if case.all_wait and not case.dead and case.on_gpus and not any(group.pending for group in groups):
        steps.append(_TO_RECORD if groups else collective_mismatch.TO_COMPARE)
    return steps


def _remedies(case: Case) -> list[str]:
    """For ranks that could not be read. Each host words its own, with its own PIDs, so one host's has to do."""
    told = [rank.rank for rank in case.ranks if rank.rank.remedy]
    where = f"On {told[0].host}: " if told and case.snapshot.reach else ""
    return list(dict.fromkeys(f"{where}{rank.remedy}" for rank in told if rank.host == told[0].host))


def _widen_the_view(snapshot: Snapshot, job_runs_on: bool) -> str:
    if reach := snapshot.reach:
        by_way = {"files": "Add the snapshots of the job's other hosts.", "folder": "Give every node the same --share."}
        return by_way.get(reach.by, "Name the job's other hosts too.")
    if not job_runs_on:
        return "For one report of all hosts, start each with: hangdoc run --share FOLDER -- COMMAND"
    return f"See the job's other hosts too: {commands.to_see_the_rest(snapshot)}"
