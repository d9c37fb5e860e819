"""What a rank in the files is doing. With no second sample and no GPU load, a wait is known by where the rank is."""

from __future__ import annotations

import re
from dataclasses import replace

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts.activity import put_at
from hangdoc.diagnose.facts.logged_ops import LAUNCHES, not_started, records_of
from hangdoc.diagnose.facts.logs import Logs
from hangdoc.diagnose.frameworks import awaits_batch, engines, pasted
from hangdoc.diagnose.frameworks.names import DEVICE_WAIT_IN_SOURCE
from hangdoc.diagnose.frameworks.pytorch import RUNS_BACKWARD
from hangdoc.diagnose.model.ops import Op, Record
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import CALLS, HOST_WAITS, OF_A_SHARDED_MODEL, TRAINING, Role
from hangdoc.diagnose.source.index import CodeIndex
from hangdoc.evidence.operations import operation
from hangdoc.evidence.outside import MAX_CALL_FRAMES, Outside
from hangdoc.evidence.snapshot import Frame, Snapshot

_TOPS = ("<module>", "_run_module_as_main", "_bootstrap")


def add_states(ranks: list[RankState], logs: Logs, snapshot: Snapshot, code: CodeIndex) -> None:
    records = records_of(logs, snapshot.outside or Outside())
    behind, gave_up = not_started(logs, records), set(logs.read.gave_up)
    for rank in ranks:
        rank.record, rank.behind_its_device = records.get(rank.id, Record()), rank.id in behind
        rank.work = None  # one that waits for its GPU is on the CPU too
        if rank.state == "idle" and engines.idle_loop(rank.frames) is None:
            _at_its_task(rank, snapshot)
        if rank.readable and rank.state in ("running", "sleeping"):
            _by_its_stack(rank, code, rank.id in gave_up)
        elif rank.last and not rank.readable:  # gdb's frames have no Python stack to be filed under
            rank.native = [name for thread in rank.last.threads if thread.main for name in thread.native]
        if op := next((op for op in rank.record.ops if op.queue != LAUNCHES or not rank.readable), None):
            _by_its_record(rank, op)


def _at_its_task(rank: RankState, snapshot: Snapshot) -> None:
    """A Ray worker's task is known by its outermost frames, which a paste often lacks."""
    threads = ((each, snapshot.stacks[each.stack]) for each in rank.threads if not each.main)
    for thread, frames in threads:
        if any(frameworks.role(frame) in TRAINING or awaits_batch(frame) for frame in frames):
            put_at(rank, frames, [{} for _ in frames])
            rank.thread = thread.name
            known = frameworks.meaning(frameworks.innermost(frames))
            is_a_call = known is not None and known.role in CALLS
            rank.state, rank.operation = ("collective", known.operation) if known and is_a_call else ("running", None)
            return


def _by_its_stack(rank: RankState, code: CodeIndex, gave_up: bool) -> None:
    innermost = frameworks.innermost(rank.frames)
    line = code.line_of(rank.frames[0])
    on_the_device = any(map(pasted.NATIVE_DEVICE.match, rank.native)) or DEVICE_WAIT_IN_SOURCE.search(line)
    in_backward = frameworks.role(rank.frames[0]) is Role.AUTOGRAD or Role.GRADIENT_EPILOGUE in rank.roles
    on_the_host = rank.roles & {Role.FILE_LOCK, Role.DATA_LOADING} or frameworks.role(innermost) in HOST_WAITS
    if engines.queue_poll(rank.frames) is not None:  # a paste may lack the loop
        rank.state = "idle"
    elif on_the_host or rank.state == "sleeping":
        rank.state = "sleeping" if rank.state == "sleeping" and not on_the_host else "blocked"
    elif pasted.COMMUNICATES.fullmatch(f"{innermost.short_file} {innermost.function}"):
        rank.state, rank.operation = "collective", operation(innermost.function)
    elif rank.roles & OF_A_SHARDED_MODEL or in_backward or gave_up or starts_a_ddp_pass(rank):
        rank.state = "collective"
    elif on_the_device and rank.rank.uses_cuda and not frameworks.host_tasks(rank.frames):
        rank.state = "device"
    elif rank.last and (rank.last.state == "S" or not (rank.last.state or rank.rank.uses_cuda)):
        rank.state = "blocked"


def _by_its_record(rank: RankState, op: Op) -> None:
    """A GPU's rank may have run on to anywhere. An op on the host may have been only started."""
    if rank.state == "prompt" or (rank.readable and not rank.waits and op.is_recorded and not op.on_device):
        return
    if rank.state == "collective" or not rank.readable or not op.on_device:
        rank.state, rank.operation = "collective", rank.operation or op.operation
        rank.op = op if op.peer is not None else None
    else:
        rank.state = "device"


def at_its_call(rank: RankState, op: Op) -> RankState:
    """As it was when it made that op, if a dump has recorded that. It may since have run on."""
    own = next((each for each in rank.record.ops if each.key == op.key and each.is_recorded and each.on_device), None)
    frames = list(own.frames) if own else []
    if own is None or not (frames or rank.record.has_frames):
        return rank
    if not frames or (frames[-1].function not in _TOPS and len(frames) < MAX_CALL_FRAMES):
        frames.append(RUNS_BACKWARD)  # autograd's own thread made the call
    then = replace(rank, state="collective", operation=op.operation)
    put_at(then, frames, [{} for _ in frames])
    return then


def is_dumped(rank: RankState) -> bool:
    """By py-spy, so while it lived. Only that tells whether a thread runs."""
    return bool(rank.last and rank.last.state)


def starts_a_ddp_pass(rank: RankState) -> bool:
    inner = (frame for frame in rank.frames[:4] if frame.short_file.startswith("torch/nn/parallel/"))
    return any(pasted.DDP_BEFORE_FORWARD.fullmatch(frame.function) for frame in inner)


def calls(rank: RankState, pattern: re.Pattern[str]) -> Frame | None:
    """The innermost frame whose function has such a name."""
    return next((frame for frame in rank.frames if pattern.search(frame.function)), None)
