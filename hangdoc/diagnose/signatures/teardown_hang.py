"""Training has ended, and some processes do not exit."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.core.roots import Root
from hangdoc.diagnose.facts import commands
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import named, sentence, thread_name, verb
from hangdoc.diagnose.facts.leaving import IN_AN_EXIT_HANDLER, life_of, main_frames, teardown_of
from hangdoc.diagnose.facts.logs import FROM_OUTSIDE
from hangdoc.diagnose.facts.roots import has_stalled
from hangdoc.diagnose.facts.sides import is_a_barrier
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.hints import Hints, of_a_check, of_one_look, silence
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Edit, Finding, Fix, Hint, Link, Location, Support
from hangdoc.diagnose.model.roles import OF_THE_GROUP, OF_THE_INTERPRETER, TRAINING, Role
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.diagnose.source.syntax import called_name, last_line
from hangdoc.evidence import paths
from hangdoc.evidence.lifecycle import Lingerer
from hangdoc.evidence.ranges import name_ranks

ID = "teardown-hang"
TRAITS = Traits(Tier.EXIT)
_JOINING = "a join after training"
_MAX_LINKS = 3


def check(case: Case) -> Finding | None:
    stages = {rank.id: _stage(case, rank) for rank in case.readable}
    # A GPU rank gets there before its device does. What is still open is then the cause.
    if not case.settled or not all(stages.values()) or any(rank.record.on_device for rank in case.readable):
        return None
    # Those in destroy_process_group may only be waiting for the ones that a thread holds.
    first = next((rank for rank in case.readable if _lingerers(case, rank)), case.readable[0])
    ranks, stage, lingerers = case.readable, stages[first.id], _lingerers(case, first)
    works = any(rank.busy for rank in ranks)
    if works and not lingerers:
        return None
    why = f"{_name(lingerers[0])} is still running" if lingerers else f"{verb(ranks, 'it is', 'they are')} in {stage}"
    finding = draft.new_finding(
        ID,
        "low" if works else "high" if case.sees_everything and (lingerers or stage != OF_THE_INTERPRETER) else "medium",
        f"{sentence(named(ranks))} {verb(ranks, 'has finished and does', 'have finished and do')} not exit: {why}.",
        "Python waits at exit for every thread and child process that is not a daemon."
        if lingerers and stage != _JOINING
        else "The launcher waits for every rank, so the job keeps its resources.",
        case,
        ranks,
    )
    alike = [rank for rank in ranks if stages[rank.id] == stage]
    own = frameworks.own_frame(main_frames(case, first) or [])
    finding.chain = [Link(named(alike), f"{verb(alike, 'waits', 'wait')} in {stage}", Location.of_any(own))]
    lines = []
    for lingerer in lingerers[:_MAX_LINKS]:
        at = frameworks.own_frame(frames := lingerer.frames)
        lines.append(at)
        inside = f", in {frames[0].short_file}" if frames and not at else ""
        finding.chain.append(Link(_name(lingerer), f"has not ended{inside}", Location.of_any(at)))
    draft.locate(finding, case, [*lines, own])
    finding.evidence = [f"{sentence(name_ranks(case.dead))} already exited."] if case.dead else []
    finding.evidence += ["It still does work, so it may yet end."] if works else ["No rank is left in a training step."]
    finding.fixes = _fixes(case, first, stage, lingerers)
    return finding


def _stage(case: Case, rank: RankState) -> str | None:
    stage = teardown_of(case, rank)
    if stage in (IN_AN_EXIT_HANDLER, OF_THE_GROUP):
        return stage
    # The main thread may have left the training to another.
    if rank.roles & TRAINING or rank.state == "stopped":
        return None
    return stage or (_JOINING if life_of(rank).lingerers and _is_past_training(case, rank) else None)


def _is_past_training(case: Case, rank: RankState) -> bool:
    """It is the only kind of rank left, or a line above it has destroyed the group."""
    for frame in filter(frameworks.is_user_code, main_frames(case, rank) or []):
        scope = case.code.scope_of(frame)
        if scope and any(last_line(call) < frame.line and called_name(call) == OF_THE_GROUP for call in scope.calls):
            return True
    return bool(case.dead)


def _lingerers(case: Case, rank: RankState) -> list[Lingerer]:
    """Where memory was not read, a lone thread of the user's has to be the one."""
    if rank.rank.life or not rank.last or teardown_of(case, rank) != OF_THE_INTERPRETER:
        return life_of(rank).lingerers
    stacks = [case.snapshot.stacks[thread.stack] for thread in rank.last.threads if not thread.main]
    own = [frames for frames in stacks if any(map(frameworks.is_user_code, frames))]
    return [Lingerer("thread", own[0])] if len(own) == 1 else []


def _name(lingerer: Lingerer) -> str:
    return f"child process {lingerer.pid}" if lingerer.kind == "child" else thread_name(lingerer.frames)


def _fixes(case: Case, rank: RankState, stage: str | None, lingerers: list[Lingerer]) -> list[Fix]:
    processes = [*((rank.rank.host, each.pid) for each in lingerers), *case.by_process]
    end = Fix(
        "End this run.",
        "",
        "Whatever it has yet to write.",
        example=commands.signalling(case.snapshot, "kill", processes),
    )
    kind = lingerers[0].kind if lingerers else None
    in_a_pool = any(frameworks.role(frame) is Role.POOL_TASK for each in lingerers for frame in each.frames)
    if kind and (stage == _JOINING or in_a_pool):
        how = "terminate()" if kind == "child" else "setting a threading.Event that it checks"
        return [Fix(f"Tell the {kind} to stop before waiting for it, by {how}.", "", "Its unfinished work."), end]
    if kind:
        made = [_as_daemon(case, each) for each in lingerers]
        pasted = list({(edit.file, edit.line): edit for edit in made if edit}.values()) if all(made) else []
        example = [] if pasted else [f"{'Thread' if kind == 'thread' else 'Process'}(..., daemon=True)"]
        detail = "If it is a library's, close that library's client or writer before the script ends." * (not pasted)
        cost = "It is cut off at exit, so flush what it writes first."
        return [Fix(f"Make the {kind} a daemon.", detail, cost, pasted, example), end]
    if stage == OF_THE_GROUP:
        title = "Let all communication finish, then destroy the groups in the same order on every rank."
        detail = "Call wait() on each asynchronous operation, and delete CUDA graphs that captured a collective."
        return [Fix(title, detail, "None."), end]
    title = "Do the clean-up at the end of the script, on every rank, and not at exit."
    return [Fix(title, "By then other ranks, and threads that it needs, may be gone.", "None."), end]


def _as_daemon(case: Case, lingerer: Lingerer) -> Edit | None:
    at = lingerer.made_at
    scope = case.code.scope(at.file, at.line) if at and not paths.is_installed(at.file) else None
    for call in scope.calls if scope and at else []:
        given = {keyword.arg: keyword for keyword in call.keywords}
        if not (at and "target" in given and given["target"].lineno == at.line):
            continue
        if "daemon" in given:
            return edits.replace(case.code, at.file, given["daemon"].value, "True")
        end = (last_line(given["target"].value), given["target"].value.end_col_offset or 0)
        if edit := edits.splice(case.code, at.file, end, end, ", daemon=True"):
            return edit
        statement = scope.statement_of(call) if scope else None
        if scope and isinstance(statement, ast.Assign) and statement.value is call:
            line = f"{ast.unparse(statement.targets[0])}.daemon = True"
            return edits.insert_after(case.code, scope, statement, [line])
    return None


_END_CLEANLY = Fix(
    "End every rank with a barrier and destroy_process_group().",
    "Before that, stop the threads and children that are not daemons: loaders, loggers and checkpoint writers.",
    "None.",
    example=["torch.distributed.barrier()", "torch.distributed.destroy_process_group()"],
)
_hint = Hints(
    ID,
    "A process that ends with its process groups open, or with a thread that is no daemon, can block at exit.",
    [_END_CLEANLY],
)


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    logs = case.logs
    for hint in of_a_check(check(case), Support.STATED):
        yield of_one_look(case, hint)
    is_done = logs.is_past_the_script or (logs.has_finished and logs.ends_in("finished", "saving"))
    if logs.deaths or not is_done:
        return
    if logs.events("heartbeat") and not (logs.timed_out and logs.left_early):
        yield _hint(
            case,
            Support.STATED,
            "Training had ended, but the ranks were still there minutes later, when NCCL's watchdog fired.",
        )
    elif logs.timed_out and (logs.has_finished or not logs.left_early):
        support = Support.HINTED if logs.is_past_the_script or is_a_barrier(root.op) else Support.POSSIBLE
        yield _hint.of_a_wait(case, root, support, "Training had ended before that.")
    elif not logs.timed_out and (has_stalled(case) or (logs.events(*FROM_OUTSIDE) and not logs.was_cut_off_at_work)):
        until = f" when {ended}" if (ended := logs.says(*FROM_OUTSIDE)) else ""
        quiet = f"It had {silence(case)}." * bool(silence(case))
        support = Support.STATED if has_stalled(case) else Support.HINTED
        yield _hint(case, support, f"Training had ended, and the job was still there{until}.", [], quiet)
