"""The rank's process has ended."""

from __future__ import annotations

from hangdoc.diagnose.facts import commands
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import listed, named, sentence, verb
from hangdoc.diagnose.facts.held_up import held_up
from hangdoc.diagnose.facts.leaving import teardown_of
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.chain import chain_start, while_they_wait
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Finding, Fix, Link
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.signatures.rank_died import errors
from hangdoc.evidence.lifecycle import ExitedRank
from hangdoc.evidence.ranges import name_ranks

_SHOWN = 3


def departures(case: Case) -> list[ExitedRank]:
    known = {each.rank: each for each in case.snapshot.departures}
    return [known.get(rank) or ExitedRank(rank) for rank in case.dead]


def failed(gone: ExitedRank) -> bool:
    return bool(gone.error or gone.signal or gone.exit_code)


def finding(case: Case, departed: list[ExitedRank], others_raised: bool = False) -> Finding | None:
    ids = [str(each.rank) for each in departed]
    first = next((each for each in departed if each.error), departed[0])
    waiting = [rank for rank in held_up(case, ids) if not rank.busy]
    unseen = not case.readable and all(map(case.is_settled, case.ranks))
    if unseen:  # nothing shows what the others do: they may be saving, after training has ended
        if first.exit_code == 0 and any(rank.busy for rank in case.ranks):
            return None
        certain = False
    elif failed(first):
        if not waiting and (not case.settled or any(rank.busy for rank in case.ranks)):
            return None
        certain = bool(waiting)
    else:
        # It may never have come, or have left when training was over.
        waiting = [rank for rank in waiting if not teardown_of(case, rank) or rank.state == "collective"]
        if any(rank.state == "rendezvous" for rank in case.ranks) or not (waiting or others_raised):
            return None
        # A wait on the device may be for the rank's own kernels, and any wait may be for a rank that is still here.
        certain = len(waiting) == len(case.ranks) and any(rank.state != "device" or rank.phase for rank in waiting)
    may_have_finished = not failed(first) and bool(waiting) and all(_is_past_its_steps(case, rank) for rank in waiting)
    alike = all(_fate(each) == _fate(first) for each in departed)
    fate = _fate(first, len(ids) > 1) if alike else f"{verb(ids, 'is', 'are')} gone"
    found = Finding(
        errors.ID,
        "high" if certain and not may_have_finished else "medium",
        f"{sentence(name_ranks(ids))} {fate}{while_they_wait(case, ids)}",
        "A collective needs every rank, and nothing has told the others that one is gone.",
        ids,
        step=case.step,
        chain=chain_start(case, ids),
    )
    if may_have_finished:
        found.explanation += f" Or the job is over, and {named(waiting)} made one call more than the others on the way."
    for each in departed[:_SHOWN]:
        found.chain.append(Link(name_ranks([each.rank]), _fate(each), errors.place(each.error) if each.error else None))
        found.evidence += _evidence(each)
    if first.error:
        draft.locate(found, case, errors.user_frames(first.error))
        errors.add_fault(found, first.error)
    found.fixes = [_first_fix(first), *(_release(case, departed) if failed(first) or not unseen else [])]
    return found


def _is_past_its_steps(case: Case, rank: RankState) -> bool:
    """On a GPU an extra call may pair with the others' next, and then only the last call is left without peers."""
    levels = case.call_path(rank).levels
    in_a_loop = (
        any(level.loops for level in levels) or rank.phase or rank.roles & {Role.TRAINER_LOOP, Role.FRAMEWORK_STEP}
    )
    return rank.rank.uses_cuda and bool(levels) and not in_a_loop


def _fate(gone: ExitedRank, several: bool = False) -> str:
    if gone.error:
        return f"died of {errors.told(gone.error)}"
    if gone.signal:
        return f"{'were' if several else 'was'} killed by {gone.signal}"
    if gone.exit_code is not None:
        return f"exited with status {gone.exit_code}"
    return "no longer run" if several else "no longer runs"


def _evidence(gone: ExitedRank) -> list[str]:
    who = name_ranks([gone.rank])
    said = []
    if gone.signal or gone.exit_code is not None:
        ending = gone.signal or f"exit status {gone.exit_code}"
        said.append(f"Process {gone.pid} ended with {ending}, and its parent has not collected it.")
    elif not gone.error:
        said.append(f"The exit status of {who} went to its launcher, and no log in reach holds a traceback of it.")
    if gone.error:
        said.append(f"The last traceback of {who} is in {gone.error.file}.")
    if gone.oom_kills:
        count = f"{gone.oom_kills} process{'es' * (gone.oom_kills > 1)}"
        said.append(f"The kernel has killed {count} in the job's cgroup for lack of memory, at some time.")
    elif gone.oom_kills == 0 and gone.signal:
        said.append("The job's cgroup counts no kill for lack of memory.")
    if gone.heirs:
        heirs = listed([f"{heir.pid} ({heir.name})" for heir in gone.heirs])
        said.append(f"What {who} forked lives on and keeps its connections open: process {heirs}.")
    return said


def _first_fix(gone: ExitedRank) -> Fix:
    who = name_ranks([gone.rank])
    kernel_log = ["sudo dmesg -T | grep -iE 'killed process|out of memory|segfault'"]
    if gone.error:
        return errors.mend(gone.error)
    if gone.signal == "SIGKILL" and gone.oom_kills:
        return Fix(
            "Give the job more host memory, or use less.",
            "Fewer DataLoader workers, less prefetching and less CPU offload all help. To confirm the cause:",
            "A larger allocation, or slower loading.",
            example=kernel_log,
        )
    if gone.exit_code == 0:
        return Fix(
            f"Find the return or exit that only {who} took, and let all ranks decide on it together.",
            "Every rank must reach these lines:",
            "One small all_reduce for each decision.",
            example=[
                "stop = torch.tensor(int(wants_to_stop), device=device)",
                "torch.distributed.all_reduce(stop)",
                "if stop.item(): ...",
            ],
        )
    if gone.signal in ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE"):
        title = "Run the job again so that a crash in native code prints its Python stack."
        return Fix(title, "", "None while it runs.", example=["export PYTHONFAULTHANDLER=1"])
    detail = "Its log has its last words. The kernel's log has a kill for lack of memory, or a crash:"
    return Fix(f"Find out what ended {who}.", detail, "None.", example=kernel_log)


def _release(case: Case, departed: list[ExitedRank]) -> list[Fix]:
    heirs = [(each.host, heir.pid) for each in departed for heir in each.heirs]
    lines = commands.signalling(case.snapshot, "kill", [*heirs, *case.by_process])
    title = "End what is left of the job, which cannot go on without that rank."
    return [Fix(title, "", "The work since the last checkpoint.", example=lines)] if lines else []
