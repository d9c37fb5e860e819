"""Some ranks wait for a lock file that nobody holds, or whose holder is not going to let go."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator

from hangdoc.diagnose.core.roots import Root
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.commands import among_its_files
from hangdoc.diagnose.facts.describe import are, doing, listed, named, resting_place
from hangdoc.diagnose.facts.held_up import unrecognised_wait
from hangdoc.diagnose.facts.local import wording
from hangdoc.diagnose.facts.local.causes import Cause, cause_of, chains_to
from hangdoc.diagnose.facts.local.lock_holders import holding_rank
from hangdoc.diagnose.facts.local.wait_chain import WaitChain, follow
from hangdoc.diagnose.facts.roots import Held, absent, ends_without_a_stack, held
from hangdoc.diagnose.findings.hints import Hints, of_a_check
from hangdoc.diagnose.findings.local_waits import alike, chain_finding, holds_the_job_up
from hangdoc.diagnose.fixes.local import source
from hangdoc.diagnose.frameworks import build_in
from hangdoc.diagnose.frameworks.python import SHARED_FILE_SYSTEM
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Confidence, Edit, Finding, Fix, Hint, Link, Support
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.evidence.host import STOPPED_STATES, LockFile, Party

ID = "stale-lock"
TRAITS = Traits(Tier.LOCAL_WAIT)
_OF_THE_IMAGE = ("overlay", "fuse.fuse-overlayfs", "tmpfs")


def check(case: Case) -> Finding | None:
    found = [chain for chain in chains_to(case, Cause.LOCK_FILE) if not _holder_is_the_cause(case, chain)]
    if not found:
        return None
    chain = alike(found)[0][0]
    lock = chain.last.thread.lock_file
    if lock is None:
        finding = chain_finding(ID, "medium", "waits for a lock file", "Its path could not be read.", case, found)
        detail = "`lslocks` names the holders on this host. A build's lock is a file named `lock` in its folder."
        finding.fixes = [Fix("Find the lock file, and delete it if nobody holds it.", detail, "None.")]
        return finding
    if not lock.holders:
        return _without_a_holder(case, found, chain, lock)
    holder, rank = lock.holders[0], holding_rank(case, chain.rank, lock)
    if (rank and rank.rank.pid == holder.pid) or holder.pid == chain.last.process.pid:
        return _held_by_a_rank(case, found, chain, rank or chain.rank)
    return _held_by_another_process(case, found, holder, rank)


def _holder_is_the_cause(case: Case, chain: WaitChain) -> bool:
    """Another rank has the lock, and works or has a trouble of its own. That one's signature says more."""
    lock = chain.last.thread.lock_file
    rank = holding_rank(case, chain.rank, lock)
    if rank is None or rank is chain.rank or _waits_for_ranks(case, rank):
        return False
    if lock and lock.holders[0].pid != rank.rank.pid and not lock.holders[0].works:
        return False
    cause = cause_of(follow(case, rank))
    return cause is not Cause.LOCK_FILE and (cause is not None or rank.state != "blocked" or not case.is_settled(rank))


def _waits_for_ranks(case: Case, rank: RankState) -> bool:
    return rank.waits or unrecognised_wait(case, rank) is not None


def _without_a_holder(case: Case, found: list[WaitChain], chain: WaitChain, lock: LockFile) -> Finding | None:
    if lock.exists is False:  # it has just been released
        return None
    elsewhere = lock.written_elsewhere or bool(SHARED_FILE_SYSTEM.fullmatch(lock.file_system or ""))
    if lock.kind == "kernel" or lock.exists is None:
        why = "Such a lock ends with its holder, so the holder lives: on another host, or hidden from here."
        why = why if lock.exists else "Its file system does not answer."
        finding = chain_finding(ID, "medium", "waits for a lock file whose holder is out of sight", why, case, found)
        detail = "Deleting the file would let two processes write at once. On each host that shares the folder:"
        look = source.command("sudo lslocks | grep -F --", os.path.basename(lock.path))
        finding.fixes = [Fix("Find the holder, and let it finish or end it.", detail, "Its work.", example=look)]
        return finding
    is_left_over = lock.older_than_process or lock.searched_all or lock.written_pid is not None
    container = chain.rank.rank.container
    on_a_volume = bool(container and container.hides_host_pids and lock.file_system not in _OF_THE_IMAGE)
    confidence: Confidence = "high" if is_left_over and not (elsewhere or on_a_volume) else "medium"
    why = "This kind of lock is held for as long as its file exists, so it outlives a holder that is killed."
    searched = "in this container" if container and container.hides_host_pids else "on this host"
    does = f"waits for a lock file that nobody {f'{searched} ' * (elsewhere or on_a_volume)}holds"
    finding = chain_finding(ID, confidence, does, why, case, found)
    age = f"The file is {_age(lock.age_seconds or 0)} old{', older than the job' * lock.older_than_process}."
    finding.evidence = [f"{age} No process {searched if lock.searched_all else 'in sight'} has it open."]
    if lock.written_pid:
        whose = "of another host" if lock.written_elsewhere else "which has ended"
        finding.evidence.append(f"It names process {lock.written_pid}, {whose}.")
    if SHARED_FILE_SYSTEM.fullmatch(lock.file_system or ""):
        finding.evidence.append(f"It is on {lock.file_system}. A process on another host may hold it, and be at work.")
    elif on_a_volume:
        finding.evidence.append("It may be on a volume, and held by a process of the host or of another container.")
    finding.fault = "code" if confidence == "high" else "unknown"  # a restart finds the file again
    finding.fixes = _remove(found, chain, lock, is_sure=confidence == "high")
    return finding


def _age(seconds: float) -> str:
    units = ((2 * 86400, 86400, "days"), (7200, 3600, "hours"), (120, 60, "minutes"), (0, 1, "s"))
    return next(f"{seconds / size:.0f} {unit}" for least, size, unit in units if seconds >= least)


def _remove(found: list[WaitChain], chain: WaitChain, lock: LockFile, is_sure: bool) -> list[Fix]:
    locks = (each.last.thread.lock_file for each in found)
    paths = dict.fromkeys(each.path for each in locks if each and not each.holders and each.kind == lock.kind)
    commands = [line for path in list(paths)[:4] for line in source.command("rm", path)]
    commands = among_its_files(chain.host.snapshot, chain.rank.rank, commands)
    title = (
        "Delete the lock file."
        if is_sure
        else "Make sure that no other host or user holds it, then delete the lock file."
    )
    if not build_in(chain.last.frames):
        fixes = [
            Fix(title, "The ranks go on at once.", "What its holder was writing may be incomplete.", example=commands)
        ]
        detail = "The kernel frees it when its holder dies."
        cost = "It needs a file system that supports flock."
        is_own = lock.kind == "soft" and chain.last.own_frame is not None and "SoftFileLock" in _line(chain)
        return fixes + [Fix("Use FileLock in place of SoftFileLock.", detail, cost)] * is_own
    detail = "If the build was left unfinished, the ranks then fail to load it: start the job again."
    own_folder = ['export TORCH_EXTENSIONS_DIR="$(mktemp -d)"']
    fixes = [Fix(title, detail, "One more build.", example=commands)]
    in_the_shared_cache = "/torch_extensions/" in lock.path
    title = "Give each job a build folder of its own, so that a killed one leaves nothing in the way."
    return fixes + [Fix(title, "", "A build for each job.", example=own_folder)] * in_the_shared_cache


def _line(chain: WaitChain) -> str:
    frame = chain.last.own_frame
    return (chain.host.code.line(frame.file, frame.line) if frame else None) or ""


def _held_by_a_rank(case: Case, found: list[WaitChain], chain: WaitChain, holder: RankState) -> Finding:
    if holder is chain.rank and not chain.to_an_engine:
        why = "Two lock objects on one path exclude each other even within one process."
        finding = chain_finding(ID, "medium", "waits for a lock file that its own process holds", why, case, found)
        detail = "A FileLock object may be entered again by the thread that holds it."
        finding.fixes = [
            Fix("Use one lock object for this path, or release it before taking it again.", detail, "None.")
        ]
        return finding
    waits = _waits_for_ranks(case, holder)
    # A wait on the device may be for the holder's own kernels.
    is_certain = waits and case.is_settled(holder) and holder.state != "device" and not holder.busy
    why = "The holder cannot go on without the ranks that it locks out." if waits else "The holder is blocked too."
    does = f"waits for a lock file that {named([holder])} holds"
    finding = chain_finding(ID, "high" if is_certain else "medium", does, why, case, found)
    where = unrecognised_wait(case, holder) or doing(case.snapshot, holder)
    finding.chain.append(Link(named([holder]), f"holds it while it is {where}", resting_place(holder)))
    finding.evidence = [f"Its holder lives: process {holder.rank.pid}, which is {named([holder])}."]
    edit = _out_of_the_lock(case, holder) if waits else None
    title = f"Release the lock before {'the ranks meet' if waits else 'taking another, or waiting'}."
    finding.fixes = [Fix(title, "Do not delete the file.", "None.", [edit] if edit else [])]
    return finding


def _out_of_the_lock(case: Case, holder: RankState) -> Edit | None:
    for frame, _ in holder.user_frames:
        scope = source.editable_scope(case.code, frame)
        for block in reversed(scope.statements_around(frame.line)) if scope else ():
            takes_a_lock = isinstance(block, ast.With) and "lock" in ast.unparse(block.items[0].context_expr).lower()
            if scope and isinstance(block, ast.With) and takes_a_lock:
                return source.out_of_the_block(case.code, scope, block, frame.line)
    return None


def _held_by_another_process(case: Case, found: list[WaitChain], holder: Party, parent: RankState | None) -> Finding:
    who = wording.parties([holder])
    is_stopped = holder.state in STOPPED_STATES
    state = "is stopped" if is_stopped else "is at work" if holder.works else "does no work"
    confidence: Confidence = "high" if is_stopped or (not holder.works and holds_the_job_up(case, found)) else "medium"
    why = (
        "The lock is in use, and the job goes on when it is released."
        if holder.works
        else "The holder lives, so the lock stays."
    )
    finding = chain_finding(ID, confidence, f"waits for a lock file that {who} holds", why, case, found)
    finding.chain.append(Link(who, f"holds it, and {state}"))
    whose = f"a child of {named([parent])}, and may have inherited the lock" if parent else "not part of this job"
    runs = f" Beneath it run {listed(list(map(wording.program, holder.programs)))}." if holder.programs else ""
    finding.evidence = [f"The holder is {whose}.{runs}"]
    there = found[0].host.command
    detail = "Do not delete the file: two processes would then write at once."
    end = Fix(
        "End the holder, if it is not needed.",
        detail,
        "Its work.",
        example=[there(f"ps -f -p {holder.pid}"), there(f"kill {holder.pid}")],
    )
    if is_stopped:
        finding.fixes = [Fix("Let the holder go on.", "", "None.", example=[there(f"kill -CONT {holder.pid}")])]
    else:
        finding.fixes = [Fix("Wait for the holder to finish.", "", "The GPUs idle meanwhile.")] * holder.works + [end]
    return finding


_OF_AN_EXTENSION = Fix(
    "If no build or download is running, delete the lock file.",
    "A log that waits for one names it. For PyTorch's extensions it is one of:",
    "None.",
    example=['find "${TORCH_EXTENSIONS_DIR:-$HOME/.cache/torch_extensions}" -name lock'],
)
_hint = Hints(ID, "A lock file that a killed run left behind is never released.", [_OF_AN_EXTENSION])


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    logs = case.logs
    # With nobody at work behind it, a lock file is telling even in one stack.
    ranks = held(case, root, Held.LOCK_FILE)
    if ranks and len(ranks) == sum(not rank.waits for rank in case.readable):
        for hint in of_a_check(check(case), Support.STATED):
            hint.finding.fixes = (
                [_OF_AN_EXTENSION] if any(build_in(rank.frames) for rank in ranks) else hint.finding.fixes
            )
            yield hint
    elif locked_out := [rank.id for rank in case.readable if Role.FILE_LOCK in rank.roles and not rank.waits]:
        yield _hint(
            case, Support.POSSIBLE, f"{are(locked_out)} waiting for a lock file that nobody may hold.", locked_out
        )
    if not ends_without_a_stack(case, root):
        return
    if logs.ends_in("lock-wait", "training", "finished", "built") and not logs.went_on:
        path = logs.events("lock-wait")[-1].path
        summary = f"The log stops in a wait for {f'the lock file {path}' if path else 'a lock file'}."
        hint = _hint(case, Support.HINTED, summary, logs.ids_in("lock-wait") or absent(root))
        if remove := source.command("rm", path):
            hint.finding.fixes = [Fix(_OF_AN_EXTENSION.title, "", "One more build or download.", example=remove)]
        yield hint
    elif logs.ends_in("build-root", "building", "built", "training"):
        yield _hint(
            case, Support.HINTED, "The log stops where an extension's build would begin, and none does.", absent(root)
        )
