"""What logs, pastes and dumps say for the verdict."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoc.diagnose.core.roots import At
from hangdoc.diagnose.core.verdict import Claim, Ground
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import sentence
from hangdoc.diagnose.facts.logs import AT_THE_STORE, CHECKS, FROM_OUTSIDE
from hangdoc.diagnose.facts.roots import gave_up_on_a_first_call, has_crashed, has_stalled, roots_of, was_at_work
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.findings.hints import raised, silence
from hangdoc.diagnose.findings.stackless import launches, records
from hangdoc.diagnose.model.ops import Basis
from hangdoc.evidence.outside import Outside


def is_at_work(case: Case) -> bool:
    """After whatever else the files show."""
    return case.logs.outlived_its_timeouts or _launches_grow(case) or _only_idles(case)


def _only_idles(case: Case) -> bool:
    return case.is_an_idle_engine and not (case.logs.timed_out or case.logs.engine_waits or has_crashed(case))


def _launches_grow(case: Case) -> bool:
    return not case.logs.timed_out and launches.progress(case, case.snapshot.outside or Outside()) is not None


def of(case: Case, has_findings: bool) -> Iterator[Claim]:
    yield from _of_its_end(case)
    yield from _of_its_waits(case, has_findings)
    if _only_idles(case):
        yield Claim(Ground.REST, "The engine's workers wait for their next request, as those of a healthy one do.")
    elif any(rank.last for rank in case.ranks) or case.logs.read.profile:
        is_twice = len(case.logs.read.repeated) == len(case.readable) > 0
        reason = "Every stack is the same in two dumps, but a slow step would be too."
        yield Claim(Ground.REST, reason if is_twice else "One look at a stack cannot show that it stays where it is.")
    elif has_findings:
        quiet = f"The job {silence(case)}, which may have been quiet work." * bool(
            silence(case) and case.logs.has_paused
        )
        yield Claim(Ground.REST, quiet or "The files do not show for how long the job has stood still.")
    else:
        yield from _of_the_last_lines(case)


def _of_its_end(case: Case) -> Iterator[Claim]:
    logs = case.logs
    if logs.outlived_its_timeouts:
        yield Claim(Ground.NOT_OF_NOW, "A collective timed out, but the log goes on with more steps.")
    if logs.timed_out or gave_up_on_a_first_call(case):
        said = "" if logs.timeouts else logs.says("gave-up", "engine-timeout")
        yield Claim(Ground.TIMEOUT, f"{sentence(said)}." if said else "The log ends in a collective's timeout.")
    if logs.has_fingerprints or logs.events(*CHECKS):
        yield Claim(Ground.CRASH, "A check ended the job, since its ranks are out of step. Without one, they hang.")
    if logs.events("heartbeat", *AT_THE_STORE):
        yield Claim(Ground.CRASH, "The job gave up waiting, outside any collective.")
    if has_crashed(case):
        how = f" with {raised(logs.deaths[0])}" if logs.deaths else ""
        said = "" if how else logs.says("killed", "gpu-fault")
        no_hang = " The files show no hang." * (not logs.events("network", "interface", "loader-timeout", "peer-lost"))
        yield Claim(Ground.CRASH, f"The job crashed{how}{f': {said}' * bool(said)}.{no_hang}")
    if has_stalled(case):
        until = f", and then {_ended(case)}" * bool(logs.events(*FROM_OUTSIDE))
        yield Claim(Ground.STALL, f"The job {silence(case)}{until}.")
    elif was_at_work(case) and not logs.has_finished:
        yield Claim(Ground.CRASH, f"{sentence(_ended(case))}. It was at work until then, and not hung.")


def _ended(case: Case) -> str:
    return case.logs.says(*FROM_OUTSIDE) or "the job was ended"


def _of_its_waits(case: Case, has_findings: bool) -> Iterator[Claim]:
    graph, root = wait_graph(case), roots_of(case)[0]
    is_counted = (
        found for queue, found in graph.mismatches.items() if queue in graph.ranks[found.sides[0][1][0]].counts
    )
    if any(found.first.is_recorded and found.is_hopeless for found in is_counted):
        yield Claim(Ground.DEADLOCK, records.DO_NOT_MATCH)
    if root.at in (At.APART, At.CIRCLE) and root.op and root.op.is_recorded:
        yield Claim(Ground.UNCLEAR_WAIT, "The open calls do not pair up. The dumps do not show for how long.")
    if any(rank.state == "prompt" for rank in case.ranks) or case.logs.ends_in("prompt", "finished"):
        yield Claim(Ground.AWAITED, "The job waits for somebody to type.")
    if case.logs.engine_waits:
        yield Claim(Ground.AWAITED, "The engine waits for its workers, which may yet answer.")
    if root.at in (At.ABSENT, At.BEHIND) and root.op and root.op.is_recorded and root.basis > Basis.GUESSED:
        yield Claim(Ground.AWAITED, "Some ranks wait for others. The dumps do not show for how long.")
    waits = case.waiting or any(rank.state in ("engine", "weights") for rank in case.ranks)
    if waits and any(not rank.waits for rank in case.readable) and has_findings:
        yield Claim(Ground.AWAITED, "One dump cannot show that the awaited ranks never come.")


def _of_the_last_lines(case: Case) -> Iterator[Claim]:
    logs = case.logs
    if logs.has_finished:
        yield Claim(Ground.END, "The log says that training ended.")
    if logs.events(*FROM_OUTSIDE):
        ended = sentence(_ended(case))
        after = f" after it had {silence(case)}, which may have been quiet work" * bool(silence(case))
        yield Claim(Ground.REST, f"{ended}{after or '. The log does not show whether it was at work until then'}.")
    elif _launches_grow(case) or (
        sum(each.count for each in logs.events("step")) > 1 and not logs.events("launcher-stack")
    ):
        yield Claim(Ground.MOTION, "The job runs well up to the last line. If it fell silent since, look at it live.")
    if logs.events("engine-wait"):
        yield Claim(Ground.REST, "The engine waited for its workers, and they logged more work after that.")
    if logs.events("launcher-stack"):
        yield Claim(Ground.REST, "The only stack is the launcher's, which waits for the ranks. Theirs would show why.")
    if case.snapshot.outside and case.snapshot.outside.records:
        yield Claim(Ground.REST, "No rank has a collective open in its Flight Recorder.")
    yield Claim(Ground.REST, "The files hold no stack, timeout or error of a job.")
