"""A death that a log tells of. A crash that nobody waited for is no hang."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoc.diagnose.core.roots import At, Root
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import are, sentence
from hangdoc.diagnose.facts.logged_waits import attendance
from hangdoc.diagnose.facts.logs import AT_THE_STORE, CHECKS
from hangdoc.diagnose.facts.pasted import is_dumped
from hangdoc.diagnose.facts.roots import absent, absent_and_leaving, has_stalled, in_state, without_a_stack
from hangdoc.diagnose.findings.hints import Hints, locate_error, raised
from hangdoc.diagnose.model.result import Fix, Hint, Support
from hangdoc.diagnose.model.traits import Tier
from hangdoc.diagnose.signatures.rank_died.errors import ID
from hangdoc.evidence.ranges import name_ranks

_MEND = Fix(
    "Fix that rank's own error.",
    "If it left none, look for the OOM killer:",
    "None.",
    example=["dmesg -T | grep -i -E 'oom|xid'"],
)
_hint = Hints(ID, "The other ranks' errors and timeouts only follow from it.", [_MEND])


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    logs = case.logs
    dead = {error.id for error in logs.deaths}
    was_awaited = logs.timed_out or logs.events("peer-lost", "heartbeat") or has_stalled(case)
    if logs.deaths and (was_awaited or any(rank.id not in dead for rank in case.waiting)):
        error, suspects = logs.deaths[0], [id for id in dead if id] or absent(root)
        summary = f"{sentence(name_ranks(suspects)) or 'A rank'} raised {raised(error)}, and the others waited for it."
        is_in_doubt = error.may_be_a_childs or logs.steps_since(error) > 2  # then it may have been caught
        support = Support.HINTED if is_in_doubt else Support.STATED if error.id else Support.SHOWN
        hint = _hint(case, support, summary, suspects)
        locate_error(hint.finding, case, error)
        yield hint
    elif logs.events("killed") and logs.precedes_any_timeout("killed") and not any(dead):
        suspects, how = logs.killed or absent(root), logs.says("killed") or "a process was ended by a signal"
        is_alive = any(is_dumped(case.by_id[id]) for id in suspects if id in case.by_id)
        summary = sentence(how) + f", and that was {name_ranks(suspects)}" * bool(logs.killed) + "."
        yield _hint(case, Support.STATED if logs.killed and not is_alive else Support.HINTED, summary, suspects)
    elif logs.timed_out and logs.failed_first:
        summary = f"{sentence(name_ranks(logs.failed_first))} exited with an error, and the others timed out."
        yield _hint(case, Support.SHOWN, summary, logs.failed_first, "Its traceback is further up in its host's log.")
    elif logs.events("gpu-fault") and (logs.timed_out or logs.events("heartbeat")):
        yield _hint(
            case,
            Support.HINTED,
            "The log has an error of CUDA.",
            logs.ids_in("gpu-fault"),
            _said(logs.says("gpu-fault")),
        )
    elif logs.events("store-lost") and not (logs.timed_out or logs.events("exit-barrier")):
        summary = "A launcher lost the store that it had joined. The host that ran it has probably ended."
        yield _hint(case, Support.HINTED, summary, [], "That host's log says why.")
    elif logs.ends_in("peer-lost", "finished") and logs.events("peer-lost") and not _has_another_reason(case):
        yield _hint(
            case,
            Support.HINTED,
            "A rank lost its connection to another, which has probably died. These lines do not show why.",
        )
    if (zombies := in_state(case, "Z")) and len(zombies) < len(logs.read.states):
        yield _hint(case, Support.HINTED, f"{are(zombies)} dead (state Z).", zombies, "So says the process table.")
    leaving = absent_and_leaving(case, root)
    if leaving and not logs.has_finished:
        yield _hint(
            case, Support.POSSIBLE, f"{sentence(name_ranks(leaving))} may have raised, and be in a clean-up.", leaving
        )
    if root.at is At.ABSENT and without_a_stack(case, root) and attendance(case).has_no_sign_of_life(root.ids):
        hint = _hint.of_a_wait(case, root, Support.POSSIBLE, f"{sentence(name_ranks(root.ids))} may have died.")
        hint.finding.tier = Tier.CALL if logs.timed_out else None  # most launchers would have said so
        yield hint


def _said(clause: str) -> str:
    return f"The log says that {clause}." * bool(clause)


def _has_another_reason(case: Case) -> bool:
    logs = case.logs
    return bool(logs.timed_out or logs.ops or logs.events("heartbeat", "network", *AT_THE_STORE, *CHECKS))
