"""Who else may yet make a call that the ranks wait for: a process outside the job, or another thread of a rank."""

from __future__ import annotations

import ast
import builtins
import re
import sys

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.core import match
from hangdoc.diagnose.facts import ray
from hangdoc.diagnose.facts.calls import is_in_a_foreign_group, op_of
from hangdoc.diagnose.facts.case import Case, once_per_case
from hangdoc.diagnose.facts.describe import named, ranks_are, sentence
from hangdoc.diagnose.facts.held_up import held_up
from hangdoc.diagnose.facts.motion import working_threads
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Finding
from hangdoc.diagnose.model.roles import OF_A_SHARDED_MODEL, Role
from hangdoc.diagnose.model.traits import Tier
from hangdoc.diagnose.source.index import Scope
from hangdoc.diagnose.source.syntax import called_name
from hangdoc.evidence.snapshot import Frame, Thread

_COMMUNICATES = re.compile(r"torch/distributed/(?!elastic/|debug/)|(deepspeed|megatron|vllm|sglang|trl|verl|openrlhf)/")
# Methods of the standard library's events, queues, files and loggers, and of progress bars.
_HARMLESS = {
    *("sleep", "is_set", "set", "clear", "put", "get", "append", "join", "write", "flush", "format", "exists"),
    *("debug", "info", "warning", "error", "refresh", "Event", "wait"),
}
_MAX_FUNCTIONS = 16


@once_per_case
def with_outsiders(case: Case) -> list[RankState]:
    """The ranks that wait in a group which was made by hand, as for sending weights to an inference engine."""
    return [rank for rank in held_up(case, []) if is_in_a_foreign_group(rank)]


@once_per_case
def free_threads(case: Case) -> list[tuple[RankState, Thread]]:
    """Threads beside the working one, of which the source does not rule out that they make a collective call."""
    found = []
    for rank in case.readable:
        assert rank.last
        working = working_threads(case.snapshot, rank.last)
        awaits_it = any(thread.joined for thread in working)
        for thread in rank.last.threads:
            is_beside = not any(thread is each for each in working) and not (thread.main and awaits_it)
            if is_beside and _may_call(case, case.snapshot.stacks[thread.stack]):
                found.append((rank, thread))
    return found


def _may_call(case: Case, frames: list[Frame]) -> bool:
    if any(_COMMUNICATES.match(frame.short_file) for frame in frames):
        return True
    if frameworks.is_a_timer(frames):
        return True
    scopes = [case.code.scope(frame.file, frame.line) for frame in frames if frameworks.is_user_code(frame)]
    for scope in scopes:
        if scope is None or len(scopes) > _MAX_FUNCTIONS:
            return True
        scopes += [each for each in dict.fromkeys(_callees(case, scope)) if each not in scopes]
    return False


def _callees(case: Case, scope: Scope) -> list[Scope | None]:
    """None for one that cannot be looked into."""
    found = ((call, case.code.function(called_name(call), scope.file)) for call in scope.calls)
    return [callee for call, callee in found if callee or not _is_harmless(call)]


def _is_harmless(call: ast.Call) -> bool:
    first, *rest = ast.unparse(call.func).split(".")
    return (first in sys.stdlib_module_names if rest else hasattr(builtins, first)) or called_name(call) in _HARMLESS


def _is_in_a_shared_model(rank: RankState) -> bool:
    """No other thread takes a rank's part in a pass through it."""
    return bool(rank.roles & OF_A_SHARDED_MODEL or (rank.phase and (rank.rank.zero3 or rank.rank.replicas)))


def _differ_in_one_group(case: Case) -> bool:
    """A group takes its calls in order, so no later call can mend that."""
    if wait_graph(case).mismatches:
        return True
    calls = {op_of(rank) for rank in case.waiting if Role.POINT_TO_POINT not in rank.roles}
    first = {call.group: call for call in calls if call.group and call.operation}
    return any(call.group in first and match.differences(call, first[call.group or ""]) for call in calls)


@once_per_case
def doubt(case: Case) -> str | None:
    """Why ranks that all wait need not be deadlocked."""
    if outside := with_outsiders(case):
        return f"{ranks_are(outside)} waiting in a process group made by hand, whose other members may yet come."
    if ray.may_await_outsiders(case):
        return ray.OUTSIDERS
    if (
        any(map(_is_in_a_shared_model, case.readable))
        or case.dead
        or _differ_in_one_group(case)
        or not (free := free_threads(case))
    ):
        return None
    ranks = list({rank.id: rank for rank, _ in free}.values())
    return f"{sentence(named(ranks))} may yet make the missing call, from another thread."


def add_doubt(findings: list[Finding], why: str) -> None:
    """A fault or an error that was seen is the cause, whoever may yet call."""
    for finding in findings:
        if finding.tier not in (Tier.DEVICE, Tier.ERROR):
            finding.at_most("medium")
            finding.evidence.append(why)
