"""Some ranks wait for a person: in a debugger, or for an answer on standard input."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.core.roots import At, Root
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import named, sentence, verb
from hangdoc.diagnose.facts.leaving import life_of
from hangdoc.diagnose.facts.roots import absent, ends_without_a_stack
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.chain import chain_start, while_they_wait
from hangdoc.diagnose.findings.hints import Hints, of_a_check
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.frameworks.names import DEBUGGER_CALL, QUESTION_CALL
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Edit, Finding, Fix, Hint, Link, Support
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.diagnose.source.index import Scope
from hangdoc.diagnose.source.syntax import last_line
from hangdoc.evidence.snapshot import Frame

ID = "debugger-prompt"
TRAITS = Traits(Tier.PROMPT, recurs=True)


@dataclass
class _Call:
    scope: Scope
    node: ast.Call

    @property
    def name(self) -> str:
        return ast.unparse(self.node.func)


def check(case: Case) -> Finding | None:
    ranks = [rank for rank in case.readable if _prompts(rank) and case.is_settled(rank)]
    if not ranks:
        return None
    ids, first = draft.ids(ranks), ranks[0]
    in_a_debugger = _in_a_debugger(case, first)
    call = _call(case, first, in_a_debugger)
    does = f"{verb(ranks, 'waits', 'wait')} {'in a debugger' if in_a_debugger else 'for an answer'}"
    does += f" at {call.name}()" if call else ""
    # With no frame or line to say so, a read of standard input may be of data from a pipe.
    finding = draft.new_finding(
        ID,
        "high" if first.state == "prompt" else "medium",
        f"{sentence(named(ranks))} {does}{while_they_wait(case, ids)}",
        "Under a launcher the prompt is easily lost among the other output, and often nobody can type at it.",
        case,
        ranks,
    )
    if call:
        draft.locate(finding, case, [Frame(call.scope.name, call.scope.file, call.node.lineno)])
    finding.chain = [*chain_start(case, ids), Link(named(ranks), does, finding.location)]
    life = life_of(first)
    if life.reads_input:
        finding.evidence.append(f"Process {first.rank.pid} is in a read of its standard input.")
    if life.error and life.error.state == "handled" and in_a_debugger:
        finding.evidence.append(f"It opened the debugger while handling a {life.error.type}.")
    finding.fixes = _fixes(case, call, in_a_debugger)
    return finding


def _prompts(rank: RankState) -> bool:
    return rank.state == "prompt" or (rank.state == "blocked" and life_of(rank).reads_input and _in_a_library(rank))


def _in_a_library(rank: RankState) -> bool:
    return frameworks.origin(rank.frames[0]) in ("library", "framework") and Role.DATA_LOADING not in rank.roles


def _in_a_debugger(case: Case, rank: RankState) -> bool:
    kinds = {known.operation for known in map(frameworks.meaning, rank.frames) if known and known.role is Role.PROMPT}
    return "debugger" in kinds or "breakpoint(" in case.code.line_of(rank.frames[0])


def _call(case: Case, rank: RankState, in_a_debugger: bool) -> _Call | None:
    """Before Python 3.13, pdb stops at the next line that runs, which may be the top of the loop."""
    wanted = DEBUGGER_CALL if in_a_debugger else QUESTION_CALL
    for frame, _ in rank.user_frames[: 2 if in_a_debugger else 1]:
        scope = case.code.scope(frame.file, frame.line)
        calls = [call for call in scope.calls if wanted.fullmatch(ast.unparse(call.func))] if scope else []
        before = [call for call in calls if call.lineno <= frame.line]
        fitting = before or calls if in_a_debugger else [call for call in before if frame.line <= last_line(call)]
        if scope and fitting:
            return _Call(scope, fitting[-1])
    return None


def _removal(case: Case, call: _Call) -> Edit | None:
    statement = call.scope.statement_of(call.node)
    if not isinstance(statement, ast.Expr) or statement.value is not call.node:
        return None
    return edits.replace(case.code, call.scope.file, call.node, "pass")


def _fixes(case: Case, call: _Call | None, in_a_debugger: bool) -> list[Fix]:
    edit = _removal(case, call) if call else None
    if edit or in_a_debugger:
        what = f"the call to {call.name}()" if call else "the breakpoint"
        fixes = [Fix(f"Remove {what}.", "", "A restart.", edits=[edit] if edit else [])]
    else:
        title = "Give the answer as an option or a variable, so that nothing asks for it."
        fixes = [Fix(title, "With `< /dev/null` after the command, a question fails at once instead.", "A restart.")]
    if call and call.name == "breakpoint":
        title = "Turn every breakpoint() off for unattended runs."
        fixes.append(Fix(title, "", "None.", example=["export PYTHONBREAKPOINT=0"]))
    detail = f"If the job has a terminal, type {'`c`' if in_a_debugger else 'the answer'} there."
    detail += " A remote debugger needs its client attached." if in_a_debugger else ""
    return [*fixes, Fix("Let this run go on.", detail, "It stops again the next time it gets there.")]


_hint = Hints(
    ID,
    "Under a launcher, often nobody can type at it.",
    [Fix("Remove the prompt, or answer it beforehand.", "", "None.")],
)


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    yield from of_a_check(check(case), Support.STATED)
    if case.logs.ends_in("prompt", "finished") and (ends_without_a_stack(case, root) or root.at is At.ABSENT):
        yield _hint(case, Support.HINTED, "The log stops at a prompt.", absent(root) or case.logs.ids_in("prompt"))
