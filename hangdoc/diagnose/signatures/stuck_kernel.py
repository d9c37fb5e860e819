"""A rank's own GPU does not get to the collective that the others wait in: an earlier kernel has not ended."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hangdoc.diagnose.core.roots import At, Root
from hangdoc.diagnose.facts import commands
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import named, sentence, verb
from hangdoc.diagnose.facts.logged_waits import may_wait_unseen
from hangdoc.diagnose.facts.roots import absent_in_sight
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.chain import chain_start, while_they_wait
from hangdoc.diagnose.findings.hints import Hints
from hangdoc.diagnose.frameworks import own_frame
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Finding, Fix, Hint, Support
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.evidence.ranges import name_ranks

ID = "stuck-kernel"
TRAITS = Traits(Tier.KERNEL)
_IN_ORDER = "A GPU runs its kernels in order, so one that does not end holds up every later collective."
_WHY = f"{_IN_ORDER} This one moves next to no memory, as a kernel that spins does. It may still end."
_ELSEWHERE = Fix(
    "Tell the code from the card: start again on other GPUs.",
    "If it stops at the same step, it is the code or the data.",
    "A restart.",
)
_FIND_IT = Fix(
    "Find the kernel: with launches that block, the rank stops on the very line that starts it.",
    "Start the job again with this, and run hangdoc dump when it stops:",
    "Slower steps, for that run.",
    example=["export CUDA_LAUNCH_BLOCKING=1"],
)


def check(case: Case) -> Finding | None:
    stuck = [rank for rank in case.readable if rank.behind_its_device and case.is_settled(rank)] or _overtaken(case)
    if not stuck or any(rank.busy for rank in stuck) or not case.waiting:
        return None
    ids, has_issued = draft.ids(stuck), all(rank.record.on_device for rank in stuck)
    does = f"{verb(stuck, 'waits', 'wait')} for a kernel on {verb(stuck, 'its own GPU', 'their own GPUs')}"
    is_timed = has_issued and all(rank.behind_its_device for rank in stuck)
    summary = f"{sentence(named(stuck))} {does}{while_they_wait(case, ids)}"
    finding = draft.new_finding(
        ID, "high" if is_timed and case.sees_everything else "medium", summary, _WHY, case, stuck
    )
    finding.chain = [*chain_start(case, ids), draft.link(stuck, does)]
    if has_issued:
        op = stuck[0].record.on_device[0]
        others = "started" if is_timed else "finished"
        finding.evidence.append(
            f"It has issued {op.operation or 'the collective'}, which the other GPUs have {others}."
        )
        draft.locate(finding, case, [own_frame(op.frames)])
    else:
        finding.evidence.append(
            "It has no collective open in torch. One that it made through NCCL itself would not show."
        )
    finding.evidence.append("The kernel was launched at or before the line shown.")
    finding.fixes = [_FIND_IT, _code_or_card(case, stuck[0])]
    return finding


def _overtaken(case: Case) -> list[RankState]:
    """Every member has come to their op, and some have completed it."""
    graph = wait_graph(case)
    if not case.all_wait or graph.knots or case.dead:
        return []
    return [case.by_id[id] for id, wait in graph.waits.items() if wait.op.on_device and wait.passed and not wait.on]


def _code_or_card(case: Case, rank: RankState) -> Fix:
    look = commands.on_host(case.snapshot, rank.rank.host, "nvidia-smi -q -d ECC,ROW_REMAPPER")
    return replace(_ELSEWHERE, detail=f"{_ELSEWHERE.detail} If it follows the card, this may say why:", example=[look])


_hint = Hints(ID, _IN_ORDER, [_FIND_IT, _ELSEWHERE])


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    ranks = absent_in_sight(case, root)
    if late := [rank.id for rank in ranks if rank.behind_its_device]:
        yield _hint.of_a_wait(
            case, root, Support.SHOWN, "It had issued the call, so an earlier kernel had not ended.", late
        )
    elif on_their_gpus := [rank.id for rank in ranks if rank.state == "device"]:
        yield _hint.of_a_wait(
            case, root, Support.HINTED, "It waits for its GPU with no collective open.", on_their_gpus
        )
    elif spinning := [rank.id for rank in ranks if rank.readable and may_wait_unseen(case, rank)]:
        yield _hint.of_a_wait(case, root, Support.POSSIBLE, "That line may wait for a stuck kernel.", spinning)
    elif root.at is At.BEHIND:
        support = Support.HINTED if root.op and root.op.is_recorded else Support.POSSIBLE
        yield _hint.of_a_wait(
            case, root, support, f"A kernel may not have ended on {name_ranks(root.ids)}.", list(root.ids)
        )
    elif root.at is At.TRANSPORT and case.on_gpus and not (case.logs.is_at_the_start or case.logs.has_a_desync_report):
        yield _hint.of_a_wait(case, root, Support.POSSIBLE, "One GPU may never have started that call.")
