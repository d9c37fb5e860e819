"""A stalled engine, as logs and pastes show it."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoc.diagnose.core.roots import At, Root
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, are, named, sentence, verb
from hangdoc.diagnose.facts.engines import is_a_worker, prepares, stance_of
from hangdoc.diagnose.facts.logged_waits import may_wait_unseen
from hangdoc.diagnose.facts.roots import absent
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.hints import ONE_DUMP, Hints, of_one_look, silence
from hangdoc.diagnose.frameworks import engines
from hangdoc.diagnose.model.engines import Stance
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Fix, Hint, Support
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.model.traits import Tier
from hangdoc.diagnose.signatures.engine_stall import advice
from hangdoc.diagnose.signatures.engine_stall.advice import ID, WITHOUT_GRAPHS

_hint = Hints(
    ID,
    "Each step of an engine needs every worker. Loading, compiling and capturing graphs look the same while they last.",
    [
        Fix(
            "Find the worker that the others wait for: it is the one whose stack differs.",
            "While the engine is stuck, for each worker's PID:",
            "None.",
            example=['py-spy dump --pid PID > "worker-PID.txt"', "hangdoc analyze worker-*.txt"],
        ),
        WITHOUT_GRAPHS,
    ],
)


def _held_in_a_call(case: Case, senders: list[RankState]) -> list[RankState]:
    """Beside others that wait. On a GPU, one that runs may be waiting too."""

    def serves(rank: RankState) -> bool:
        takes_weights = bool(senders) and engines.moves_weights(rank.frames) and not engines.trains(rank.frames)
        return is_a_worker(rank) or takes_weights

    workers = list(filter(serves, case.readable))
    own = [rank for rank in workers if stance_of(rank) is Stance.OWN]
    own = [rank for rank in own if not may_wait_unseen(case, rank)] or own
    own = [rank for rank in own if not (rank.state == "running" and prepares(rank.frames))]
    return own if len(own) < len(workers) + len(senders) else []


def _at_its_line(case: Case, hint: Hint, ranks: list[RankState]) -> Hint:
    advice.locate(hint.finding, case, ranks)
    return of_one_look(case, hint)


def _of_a_sync(case: Case, receiving: list[RankState], senders: list[RankState]) -> Iterator[Hint]:
    waits = f"{are(draft.ids(receiving))} waiting for a trainer's weights."
    trainers = [rank for rank in case.readable if not is_a_worker(rank)]
    if asking := [rank for rank in trainers if not rank.waits and Role.SOCKET_WAIT in rank.roles]:
        summary = f"{waits} {are(draft.ids(asking))} waiting for a reply, and not in a send."
        yield of_one_look(case, _hint(case, Support.SHOWN, summary, draft.ids(asking), ONE_DUMP, tier=Tier.ENGINE))
    elif late := [rank for rank in trainers if not (rank.waits or rank in senders)]:
        yield _hint(case, Support.HINTED, f"{waits} {are(draft.ids(late))} not in a send.", draft.ids(late), ONE_DUMP)
    else:
        seen = "The trainer's stacks would show whether it has come." * (not trainers)
        yield _at_its_line(case, _hint(case, Support.HINTED, waits, [], seen), receiving)


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    logs = case.logs
    idle = [rank for rank in case.readable if rank.state == "idle" and rank.id in absent(root)]
    senders = [rank for rank in case.readable if engines.at_the_link(rank.frames)]
    if stuck := _held_in_a_call(case, senders):
        task = advice.task(stuck[0].frames)
        summary = f"{are(draft.ids(stuck))} in {task} of the engine, and in no call that waits for another worker."
        yield _at_its_line(case, _hint(case, Support.HINTED, summary, draft.ids(stuck), ONE_DUMP), stuck)
    elif receiving := [rank for rank in case.readable if rank.state == "weights"]:
        yield from _of_a_sync(case, receiving, senders)
    elif case.is_an_engine and (sending := [rank for rank in senders if rank.state == "engine"]):
        if all(rank.state == "idle" for rank in case.readable if is_a_worker(rank)):
            summary = f"{are(draft.ids(sending))} sending weights, and the engine's workers are idle."
            yield _hint(
                case, Support.HINTED, summary, [], "The request to update may have failed: see the engine's log."
            )
    elif idle and case.waiting:
        has = verb(idle, "has", "have")
        still = f"{named(case.waiting)} {verb(case.waiting, 'is', 'are')} still {activities(case, case.waiting)}"
        summary = f"{are(draft.ids(idle))} waiting for the engine's next command, while {still}."
        left = f"{sentence(named(idle))} {has} left the step, or never got it."
        yield _hint(case, Support.HINTED, summary, draft.ids(idle), left)
    if root.at is At.APART or not (logs.events("engine-timeout") or logs.engine_waits):
        return
    running = next((each.numbers[0] for each in logs.events("requests") if each.numbers), 0)
    in_hand = f"It had {running} request{'s' * (running > 1)} running." * bool(running)
    quiet = f"The engine {silence(case)}." * bool(silence(case))
    if logs.events("engine-timeout"):
        yield _hint(
            case, Support.HINTED, "An inference engine gave up waiting for a worker's step.", absent(root), in_hand
        )
    else:
        summary = "An inference engine says that a worker has stopped taking or answering its messages."
        yield _hint(case, Support.HINTED, summary, absent(root), in_hand, quiet)
