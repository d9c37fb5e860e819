"""Ranks wait in init_process_group for others that never come, or for a store that they cannot reach."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from hangdoc.diagnose.core.divergence import by_key
from hangdoc.diagnose.core.roots import Root
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import are, named, sentence, verb
from hangdoc.diagnose.facts.leaving import life_of
from hangdoc.diagnose.facts.logged_waits import attendance
from hangdoc.diagnose.facts.roots import absent, gave_up_on_a_first_call, just_stops
from hangdoc.diagnose.facts.workload import stops_in_start_up
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.hints import Hints
from hangdoc.diagnose.frameworks import makes_a_group
from hangdoc.diagnose.frameworks.pytorch import JOINS_THE_JOB
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Confidence, Finding, Fix, Hint, Link, Support
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.evidence.lifecycle import Meeting
from hangdoc.evidence.ranges import followers, name_ranks

ID = "rendezvous-incomplete"
TRAITS = Traits(Tier.START)
_SETTINGS = {"port": "MASTER_PORT", "world_size": "WORLD_SIZE", "address": "MASTER_ADDR"}
_RESTART = "A restart."


@dataclass
class _Cause:
    confidence: Confidence
    summary: str
    suspects: list[str]
    does: str  # what the suspects do, as the last link of the chain
    fixes: list[Fix]


def check(case: Case) -> Finding | None:
    joining = [rank for rank in case.waiting if any(frame.function == JOINS_THE_JOB for frame in rank.frames)]
    # A rank that is on its way, or stuck on it, has a signature of its own.
    if not joining or not all(rank.waits for rank in case.readable):
        return None
    cause = _differing(joining) or _unreachable(case, joining) or _absent(case, joining) or _all_came(case, joining)
    if cause is None:
        return None
    explanation = (
        "init_process_group returns only when as many ranks as the world size have met at one address and port."
    )
    suspects = set(cause.suspects)
    finding = draft.new_finding(ID, cause.confidence, cause.summary, explanation, case, joining)
    finding.suspect_ids, finding.step, finding.fixes = cause.suspects, None, cause.fixes
    if others := [rank for rank in joining if rank.id not in suspects]:
        finding.chain.append(draft.link(others, f"{verb(others, 'waits', 'wait')} in {JOINS_THE_JOB}"))
    if cause.suspects:
        finding.chain.append(Link(name_ranks(cause.suspects), cause.does))
    finding.evidence = _evidence(joining)
    return finding


def _count(ranks: list[RankState]) -> int:
    return len(ranks) + len(followers(draft.ids(ranks)))


def _meeting(rank: RankState) -> Meeting:
    return life_of(rank).meeting or Meeting()


def _where(meeting: Meeting) -> str:
    host = f"[{meeting.address}]" if ":" in (meeting.address or "") else meeting.address
    return f"{host}:{meeting.port}" if meeting.address and meeting.port else "the store"


def _evidence(joining: list[RankState]) -> list[str]:
    views: dict[str, list[RankState]] = {}
    listeners = []
    for rank in joining:
        if (meeting := _meeting(rank)).port:
            state = {"made": "connected", "unanswered": "no answer", "none": "not connected"}[meeting.connection]
            views.setdefault(f"store {_where(meeting)} ({state}), world size {meeting.world_size}", []).append(rank)
            if meeting.is_local or meeting.listening:
                owner = f"Process {meeting.listener.pid} ({meeting.listener.name})" if meeting.listener else "Something"
                whose = ", of this job," if meeting.listener_is_of_the_job else ""
                listeners.append(
                    f"{owner + whose if meeting.listening else 'Nothing'} listens on port {meeting.port} here."
                )
    return [f"{sentence(named(ranks))}: {view}." for view, ranks in views.items()] + list(dict.fromkeys(listeners))


def _differing(joining: list[RankState]) -> _Cause | None:
    for field, variable in _SETTINGS.items():
        sides = by_key((value, rank) for rank in joining if (value := getattr(_meeting(rank), field)) is not None)
        # Two names may be of one host.
        if len(sides) < 2 or (field == "address" and all(_meeting(rank).connection == "made" for rank in joining)):
            continue
        # The store's host sets the terms, unless it is alone against all the others.
        weights = {value: _weight(ranks, field, _count(joining)) for value, ranks in sides.items()}
        right = max(weights, key=weights.__getitem__)
        is_tied = list(weights.values()).count(weights[right]) > 1
        wrong = draft.ids([rank for value, ranks in sides.items() if value != right for rank in ranks])
        told = "; ".join(f"{value} on {named(ranks)}" for value, ranks in sides.items())
        fix = Fix(f"Give every rank the same {variable}.", "", _RESTART, example=[f"export {variable}={right}"])
        does = f"{verb(wrong, 'does', 'do')} not have {variable}={right}"
        return _Cause("medium" if is_tied else "high", f"The ranks disagree on {variable}: {told}.", wrong, does, [fix])
    return None


def _weight(side: list[RankState], field: str, came: int) -> tuple[bool, int, bool, bool]:
    meeting = _meeting(side[0])
    fits = meeting.world_size == came if field == "world_size" else meeting.connection == "made" and len(side) > 1
    return fits, len(side), any(_hosts_the_store(rank) for rank in side), meeting.connection == "made"


def _hosts_the_store(rank: RankState) -> bool:
    listener = _meeting(rank).listener
    return listener is not None and listener.pid == rank.rank.pid


def _unreachable(case: Case, joining: list[RankState]) -> _Cause | None:
    meeting = _meeting(joining[0])
    cut_off = [rank for rank in joining if _meeting(rank).port and _meeting(rank).connection != "made"]
    listener = meeting.listener
    if listener and meeting.is_local and not meeting.listener_is_of_the_job and 0 not in case.unseen:
        fix = Fix(
            "Give the job a free port, the same on every rank.", "", _RESTART, example=["export MASTER_PORT=29517"]
        )
        summary = f"Port {meeting.port} belongs to process {listener.pid} ({listener.name}), which is not of this job."
        return _Cause("medium", summary, [], "", [fix])
    if not cut_off or (_meeting(cut_off[0]).is_local and not _meeting(cut_off[0]).listening and 0 in _absentees(case)):
        return None  # without rank 0 there is no store to reach
    meeting, ids = _meeting(cut_off[0]), draft.ids(cut_off)
    fix = Fix(
        "Set MASTER_ADDR to an address of rank 0's host that every rank can reach, and open the port.",
        f"Check first that rank 0 has started. To test the way from the host of {named(cut_off[:1])}:",
        _RESTART,
        example=[f"nc -vz -w 5 {meeting.address or 'MASTER_ADDR'} {meeting.port}"],
    )
    does = f"cannot reach the store at {_where(meeting)}"
    return _Cause(
        "high" if case.sees_everything else "medium", f"{sentence(name_ranks(ids))} {does}.", ids, does, [fix]
    )


def _absentees(case: Case) -> list[int]:
    return sorted(rank for missing in case.snapshot.missing for rank in missing.ranks)


def _absent(case: Case, joining: list[RankState]) -> _Cause | None:
    absent, meeting = [str(rank) for rank in _absentees(case)], _meeting(joining[0])
    if not absent or case.snapshot.only_rank_asked_for:
        return None
    came, world = _count(case.ranks), case.snapshot.world_size
    on_loopback = (meeting.address or "").startswith(("127.", "localhost", "::1"))
    detail = "Its own log says why it did not get this far."
    if on_loopback and case.unseen:
        detail = f"No other host can reach {meeting.address}: for several hosts, MASTER_ADDR must be rank 0's real one."
    fixes = [
        Fix(f"Start {name_ranks(absent)}, to meet at {_where(meeting)}.", detail, "None, before the wait times out."),
        Fix(
            f"If {came} rank{'s are' if came > 1 else ' is'} all there should be, make that the world size.",
            "Check --nnodes and --nproc-per-node, or the world_size given to init_process_group.",
            "A restart, and a smaller global batch.",
            example=[f"export WORLD_SIZE={came}"],
        ),
    ]
    if on_loopback and case.unseen == list(range(came, world or 0)):  # no launcher here was asked for these
        fixes.reverse()
    if on_loopback or not case.unseen:
        summary = f"Only {came} of {world} ranks came to {_where(meeting)}: {name_ranks(absent)} did not."
        return _Cause("high", summary, absent, "never came", fixes)
    summary = (
        f"{sentence(named(joining))} {verb(joining, 'waits', 'wait')} at {_where(meeting)} for a world of {world}."
    )
    summary += f" At least one of the rest ({name_ranks(absent)}) has not come."
    return _Cause("medium", summary, absent, f"{verb(absent, 'is', 'are')} out of sight", fixes)


def _all_came(case: Case, joining: list[RankState]) -> _Cause | None:
    if len(joining) < len(case.ranks) or not case.sees_everything:
        return None
    expected = _meeting(joining[0]).world_size or 0
    if expected > (came := _count(joining)):
        absent = [str(rank) for rank in range(came, expected)]
        title = f"Pass init_process_group the number of ranks that are started, which is {came}."
        summary = f"{came} ranks were started, and {JOINS_THE_JOB} waits for {expected}."
        return _Cause("high", summary, absent, "never came", [Fix(title, "", _RESTART)])
    fix = Fix(
        "Name the network interface on which the ranks can reach each other.",
        "`ip -br addr` lists them. Check too that no two processes were given the same rank.",
        _RESTART,
        example=["export GLOO_SOCKET_IFNAME=eth0 NCCL_SOCKET_IFNAME=eth0"],
    )
    return _Cause("low", f"Every rank is in {JOINS_THE_JOB}, and it does not return.", [], "", [fix])


_hint = Hints(
    ID,
    "The job starts only when as many ranks as the world size have met at one address and port.",
    [
        Fix("Give every host the same address, port and number of hosts, and a node rank of its own.", "", "None."),
        Fix(
            "See that each host reaches that port.",
            "While the first host waits:",
            "None.",
            example=['nc -zv "$MASTER_ADDR" "$MASTER_PORT"'],
        ),
    ],
)


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    logs = case.logs
    had_begun = logs.events("step", "exit-barrier", "store-lost", "nccl-init") or logs.ops
    is_first = logs.events("store-timeout", "clients-missing") and not (had_begun or gave_up_on_a_first_call(case))
    # A later group has a store of its own, as that between a trainer and an engine does.
    if is_first or (logs.precedes_any_timeout("clients-missing") and not logs.events("store-lost", "exit-barrier")):
        counts = next((each.numbers for each in logs.events("clients-missing") if len(each.numbers) == 2), None)
        summary = "The ranks did not all reach the store at which they meet."
        summary = f"Only {counts[0]} of {counts[1]} reached the store at which the ranks meet." if counts else summary
        # A store also times out later, when a group is first used, and that message has no count.
        is_stated = logs.events("clients-missing") or not (logs.last_bars or case.readable)
        yield _hint(case, Support.STATED if is_stated else Support.HINTED, summary)
    if joining := [rank.id for rank in case.waiting if rank.state == "rendezvous"]:
        is_explained = any(rank.rank.rank is not None and not rank.waits for rank in case.readable)
        summary = f"{are(joining)} waiting for the other ranks to join."
        is_a_group = all(makes_a_group(case.by_id[id].frames) for id in joining)
        seen = "That is in new_group(), which every rank must call for every group, in one order." * is_a_group
        yield _hint(case, Support.POSSIBLE if is_explained else Support.HINTED, summary, absent(root), seen)
    has_only_launched = (logs.settings.hosts or 1) > 1 and not logs.events(
        "joining", "joined", "starting", "nccl-init", "training", "built"
    )
    has_not_joined = has_only_launched or logs.ends_in("joining", "joined", "starting", "nccl-init", "training")
    if has_not_joined and just_stops(case) and stops_in_start_up(case):
        came = logs.ids_in("joining")
        late = [id for id in attendance(case).world if id not in came] if came and case.snapshot.world_size else []
        seen = f"Only {name_ranks(came)} began to. Other hosts may log elsewhere." * bool(late)
        yield _hint(case, Support.HINTED, "The log stops before all ranks have joined.", late, seen)
