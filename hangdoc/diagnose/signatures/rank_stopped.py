"""A signal, a tracer, the terminal or a freezer has stopped some ranks."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from hangdoc.diagnose.core.divergence import by_key
from hangdoc.diagnose.core.roots import Root
from hangdoc.diagnose.facts import commands
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import are, verb
from hangdoc.diagnose.facts.leaving import life_of
from hangdoc.diagnose.facts.roots import in_state
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.chain import chain_start, while_they_wait
from hangdoc.diagnose.findings.hints import HOLDS_UP, Hints
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Finding, Fix, Hint, Support
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.evidence.host import STOPPED_STATES
from hangdoc.evidence.lifecycle import Stop

ID = "rank-stopped"
TRAITS = Traits(Tier.STOP)


def check(case: Case) -> Finding | None:
    # A profiler stops a rank for a moment.
    stopped = [rank for rank in case.ranks if rank.state == "stopped" and case.is_settled(rank)]
    if not stopped or case.suspended:
        return None
    ids = draft.ids(stopped)
    by_cause = by_key((_cause(_stop(rank)), rank) for rank in stopped)
    cause = f" {next(iter(by_cause))}" if len(by_cause) == 1 else ""
    finding = draft.new_finding(
        ID,
        "high",
        f"{are(ids)} stopped{cause}{while_they_wait(case, ids)}",
        "A stopped process runs no code, and its connections stay open, so the others get no error.",
        case,
        stopped,
    )
    finding.chain = chain_start(case, ids)
    for cause, ranks in by_cause.items():
        finding.chain.append(draft.link(ranks, f"{verb(ranks, 'is', 'are')} stopped {cause}"))
        finding.evidence.append(_evidence(ranks))
        finding.fixes.append(_fix(case, ranks))
    return finding


def _stop(rank: RankState) -> Stop:
    state = rank.last.state if rank.last else "T"
    return life_of(rank).stop or Stop("signal" if state == "T" else "tracer" if state == "t" else "freezer")


def _cause(stop: Stop) -> str:
    if stop.by == "tracer":
        return f"by {stop.tracer.name} (process {stop.tracer.pid})" if stop.tracer else "by a tracer"
    if stop.by == "terminal":
        return f"for {'reading from' if stop.signal == 'SIGTTIN' else 'writing to'} the terminal in the background"
    return "by its cgroup's freezer" if stop.by == "freezer" else f"by {stop.signal or 'a signal'}"


def _evidence(ranks: list[RankState]) -> str:
    stop, last = _stop(ranks[0]), ranks[0].last
    seen = f"Process {ranks[0].rank.pid} was in state {last.state if last else '?'} in every sample"
    return f"{seen}. The kernel does not record who sent a signal." if stop.by == "signal" else f"{seen}."


def _fix(case: Case, ranks: list[RankState]) -> Fix:
    stop, there = _stop(ranks[0]), partial(commands.on_host, case.snapshot, ranks[0].rank.host)
    in_time = "None, if no collective has timed out meanwhile."
    if stop.by == "tracer":
        tracer = (
            stop.tracer.pid if stop.tracer else f"$(awk '/TracerPid/ {{print $2}}' /proc/{ranks[0].rank.pid}/status)"
        )
        detail = "In gdb, type `detach`. If nobody is at it, end the tracer:"
        return Fix("Detach the tracer.", detail, "That debugging session ends.", example=[there(f"kill {tracer}")])
    if stop.by == "terminal":
        remedy = "< /dev/null" if stop.signal == "SIGTTIN" else "> job.log 2>&1 < /dev/null"
        detail = f"`kill -CONT` would only stop it again. Next time, start it with: {remedy}"
        return Fix(
            "Bring the job to the foreground in its shell.", detail, "It takes up that terminal.", example=["fg"]
        )
    if stop.by == "freezer":
        detail = "Use what froze it: `docker unpause`, `scontrol resume` or `systemctl thaw`. This names the cgroup:"
        return Fix("Thaw its cgroup.", detail, in_time, example=[there(f"cat /proc/{ranks[0].rank.pid}/cgroup")])
    go_on = commands.signalling(case.snapshot, "kill -CONT", ((rank.rank.host, rank.rank.pid) for rank in ranks))
    return Fix("If nobody stopped it on purpose, let it go on.", "", in_time, example=go_on)


_hint = Hints(ID, HOLDS_UP, [Fix("If nobody stopped it on purpose, let it go on: kill -CONT PID", "", "None.")])


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    if (ids := in_state(case, *STOPPED_STATES)) and len(ids) < len(case.logs.read.states):
        support = Support.STATED if case.waiting else Support.HINTED
        yield _hint(case, support, f"{are(ids)} stopped.", ids, "So says the process table.")
