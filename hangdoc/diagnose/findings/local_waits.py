"""What the findings that follow a chain have in common."""

from __future__ import annotations

from hangdoc.diagnose.facts import timeouts
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import listed, named, sentence
from hangdoc.diagnose.facts.held_up import held_up
from hangdoc.diagnose.facts.local import wording
from hangdoc.diagnose.facts.local.actors import Actor
from hangdoc.diagnose.facts.local.wait_chain import End, WaitChain
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.chain import chain_start, while_they_wait
from hangdoc.diagnose.frameworks.python import SHARED_FILE_SYSTEM
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Confidence, Finding, Link

_MAX_PLACES = 3


def alike(found: list[WaitChain]) -> list[list[WaitChain]]:
    """Ranks whose chains take the same lines to the same end. The commonest first."""
    groups: dict[object, list[WaitChain]] = {}
    for chain in found:
        target = None if chain.steps else wording.last_does(chain)
        groups.setdefault((chain.end, target, *(actor.shown_frame for actor in chain.actors)), []).append(chain)
    return sorted(groups.values(), key=lambda group: (group[0].end is End.UNSEEN, -len(group)))


def ranks_of(found: list[WaitChain]) -> list[RankState]:
    return [chain.rank for chain in found]


def says(ranks: list[RankState], does: str) -> str:
    return does if len(ranks) == 1 else wording.for_several(does)


def links(group: list[WaitChain]) -> list[Link]:
    """Process ids are those of the first rank."""
    chain, ranks = group[0], ranks_of(group)
    told: list[tuple[Actor, str]] = []
    between: list[str] = []
    for step in chain.steps:
        if not (step.actor.frames or step.awaited.frames or step.awaited is chain.last) and told:
            between.append(wording.program(step.awaited.process.name))  # shells and drivers have no line to show
            told += [] if len(between) > 1 else [(step.actor, "")]
        elif between:
            told[-1] = told[-1][0], f"waits, through {listed(between)}, for {wording.name_of(chain, step.awaited)}"
            between = []
        else:
            told.append((step.actor, wording.step_does(chain, step)))
    told += [(chain.last, wording.last_does(chain))] if chain.end is not End.CYCLE else []
    (start, does), *rest = told
    if rest and len(ranks) > 1:
        first = Link(named(ranks[:1]), f"{does}; {named(ranks[1:])} likewise", start.location)
    else:
        first = Link(named(ranks), says(ranks, does), start.location)
    return [first, *(Link(wording.name_of(chain, actor), does, actor.location) for actor, does in rest)]


def chain_finding(
    id: str, confidence: Confidence, does: str, explanation: str, case: Case, found: list[WaitChain]
) -> Finding:
    """`does` is said of one rank. The finding points to the user's line that is nearest to the end of the chain."""
    ranks, groups = ranks_of(found), alike(found)
    ids = draft.ids(ranks)
    summary = f"{sentence(named(ranks))} {says(ranks, does)}{while_they_wait(case, ids)}"
    finding = draft.new_finding(id, confidence, summary, explanation, case, ranks)
    if step := groups[0][0].to_an_engine:  # the ranks are innocent
        affected = {*ids, *draft.ids(held_up(case.whole, ids))}
        waiting = named([rank for rank in case.whole.ranks if rank.id in affected])
        who = sentence(name) if (name := wording.engines_name(step.awaited.process)).startswith("process") else name
        finding.summary, finding.suspect_ids = f"{who} {does}. It holds up {waiting}.", []
    shown = groups[:_MAX_PLACES]
    draft.locate(finding, case, (actor.shown_frame for group in shown for actor in reversed(group[0].actors)))
    finding.chain = chain_start(case, ids) + [link for group in shown for link in links(group)]
    return finding


def holds_the_job_up(case: Case, found: list[WaitChain]) -> bool:
    """With nobody waiting for it, a few seconds in one call is how healthy jobs look too."""
    return timeouts.has_stalled(case) or bool(held_up(case, draft.ids(ranks_of(found))))


def what_was_measured(chain: WaitChain) -> list[str]:
    """Evidence on the last thread of a chain that does not get on."""
    actor, channel = chain.last, chain.last.channel
    told = []
    if actor.thread.state == "D":
        told.append(f"Process {actor.process.pid} is in state D: the kernel waits for a disk or a mount.")
    if channel and channel.kind == "file" and channel.file_system:
        shared = "a network or FUSE mount" if SHARED_FILE_SYSTEM.fullmatch(channel.file_system) else "mounted"
        told.append(f"The file is on {channel.file_system}, {shared} at {channel.mount}.")
    told += wording.of_the_server(chain)
    if chain.guessed:
        told.append("Nothing shows for certain which thread or child is awaited. `py-spy dump --pid PID` shows each.")
    if chain.rank.busy:
        return told
    return [*told, f"No work has been done and no data has moved for {chain.rank.quiet_seconds:.0f} s or more."]
