"""Under DDP, ZeRO-1 or ZeRO-2, some ranks made no gradient for a parameter."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.core.roots import Root
from hangdoc.diagnose.facts import clues, skips
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import listed, named, sentence
from hangdoc.diagnose.facts.held_up import all_held
from hangdoc.diagnose.facts.parting import ids_of, parting_at
from hangdoc.diagnose.facts.pasted import starts_a_ddp_pass
from hangdoc.diagnose.facts.sides import Side, is_a_barrier
from hangdoc.diagnose.facts.skips import Replicas, Skip
from hangdoc.diagnose.facts.workload import parallelism
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.chain import chain_start
from hangdoc.diagnose.findings.hints import Hints
from hangdoc.diagnose.fixes import branches, data, edits
from hangdoc.diagnose.fixes.config.settings import Values, tool_of, trainer_fixes, trainer_options, value_of
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Confidence, Finding, Fix, Hint, Support
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.diagnose.source.branch import Sides
from hangdoc.diagnose.source.order import lead

ID = "unused-parameters"
TRAITS = Traits(Tier.MODULE, peers="model", reads_calls=True)
_WHY = "Ranks exchange gradients several at a time during backward. One that lacks a gradient falls out of step."
_SETTING = "find_unused_parameters"
_OR_NO_SYNC = " A no_sync() that only some ranks enter looks the same."
# The call that takes the setting, its keyword and its value.
_PLAIN = (("DistributedDataParallel", "DDP"), _SETTING, "True")
_TRAINER = (("TrainingArguments", "Seq2SeqTrainingArguments"), f"ddp_{_SETTING}", "True")
_LIGHTNING = (("Trainer",), "strategy", f'"ddp_{_SETTING}_true"')
_ACCELERATE = (("Accelerator",), "kwargs_handlers", f"[DistributedDataParallelKwargs({_SETTING}=True)]")


def check(case: Case) -> Finding | None:
    if not all_held(case):
        return None
    if skip := skips.missing_gradients(case.as_it_rests):
        decided = skip.in_state or not case.runs_ahead
        return _finding(case, "high" if decided else "medium", skip.replicas, skip.sides, skip)
    for replicas in skips.replicas_of(case, skips.REPLICATED):
        if not replicas.first.finds_unused and (sides := _overtaken_in_backward(case)):
            skip = _only_possible_skip(case, replicas, sides)
            # A rank that has run on has counted further steps, so the other may instead be a step behind.
            in_one_step = not case.as_it_rests.runs_ahead
            if skip or in_one_step:
                return _finding(case, "high" if skip and in_one_step else "medium", replicas, sides, skip)
    return None


def _overtaken_in_backward(case: Case) -> Sides | None:
    """On the CPU backward waits for its exchanges. So a rank that is past it, in the same step, made fewer."""
    reducing = [rank for rank in case.readable if rank.phase == "backward"]
    others = [rank for rank in case.readable if rank.phase != "backward"]
    if case.runs_ahead or not reducing or not others:
        return None
    leads = [lead(case.call_path(rank), case.call_path(reducing[0])) for rank in others]
    return Sides(reducing, others) if all(by.ahead and not by.rounds for by in leads) else None


def _only_possible_skip(case: Case, replicas: Replicas, sides: Sides) -> Skip | None:
    trained = replicas.of(sides.ran[0]).gradients
    weighted = trained or [module for module in replicas.tree.weighted() if not replicas.tree.modules[module].frozen]
    weighted = [module for module in weighted if module not in replicas.of(sides.did_not[0]).gradients]
    possible = [
        (module, branch)
        for module, branch in skips.guarded(replicas, Sides(case.readable, []), weighted)
        if not any(map(branch.lets_through, sides.did_not))
    ]
    if len({branch.guard for _, branch in possible}) != 1:
        return None
    return skips.from_state(replicas, [module for module, _ in possible], sides)


def _finding(case: Case, confidence: Confidence, replicas: Replicas, sides: Sides, skip: Skip | None) -> Finding:
    lacking = sides.did_not
    what = listed(skip.names) if skip else "some parameter"
    lacks_none = not skip and _holds_every_gradient(replicas, sides)
    made = "may have made" if lacks_none else "made"
    summary = f"{sentence(named(lacking))} {made} no gradient for {what}, which {named(sides.ran)} did."
    finding = draft.new_finding(ID, confidence, summary, _WHY + _OR_NO_SYNC * lacks_none, case, lacking)
    finding.chain = [*chain_start(case, draft.ids(lacking)), draft.at_their_activities(case, lacking)]
    if skip:
        draft.point_at_branch(finding, case, skip)
    else:
        draft.locate_at_rest(finding, case, sides.ran[:1])
        state = (
            "It has every gradient, perhaps from earlier batches" if lacks_none else "The gradients are cleared by now"
        )
        finding.evidence.append(f"{state}. After backward, list the parameters without one.")
    finding.fixes = _fixes(case, replicas, sides.ran[0], skip)
    return finding


def _holds_every_gradient(replicas: Replicas, sides: Sides) -> bool:
    ours, theirs = (set(replicas.of(side[0]).gradients) for side in (sides.did_not, sides.ran))
    return bool(theirs) and theirs <= ours


def _fixes(case: Case, replicas: Replicas, rank: RankState, skip: Skip | None) -> list[Fix]:
    if skip is None:
        uses = [branches.dummy_template(), data.same_batches(case)]
    elif not skip.search.candidates:
        uses = [branches.keep_in_the_loss(skip.names[0])]
    else:
        uses = branches.for_a_skip(case, skip)
    if replicas.first.kind != "ddp" or replicas.first.finds_unused:
        return uses
    # DDP fails on a parameter without a gradient even where all ranks lack it, so like batches do not help.
    use = next((fix for fix in uses if fix.title != data.same_batches(case).title), uses[0])
    in_code = _find_unused(case, rank)
    if Role.TRAINER_LOOP in rank.roles and trainer_options(case) and (tool_of(case) or not in_code.edits):
        return [*trainer_fixes(case, in_code, _settings(case)), use]
    return sorted([in_code, use], key=lambda fix: not fix.edits)


def _settings(case: Case) -> Values:
    """LLaMA-Factory recomputes activations in the reentrant way by default, on which DDP's search fails."""
    options = trainer_options(case)
    recomputes = tool_of(case) == "llamafactory" and not value_of(options, "disable_gradient_checkpointing")
    if recomputes and not value_of(options, _TRAINER[1]):
        return {_TRAINER[1]: True, "use_reentrant_gc": False}
    return {_TRAINER[1]: True}


def _find_unused(case: Case, rank: RankState) -> Fix:
    packages = set(map(frameworks.package, rank.frames))
    by_framework = {
        _TRAINER: Role.TRAINER_LOOP in rank.roles,
        _LIGHTNING: not packages.isdisjoint({"lightning", "pytorch_lightning"}),
        _ACCELERATE: case.code.own_calls(*_ACCELERATE[0]) or "accelerate" in packages,
    }
    names, keyword, value = setting = next((each for each, used in by_framework.items() if used), _PLAIN)
    imports = ["from accelerate import DistributedDataParallelKwargs"] * (setting is _ACCELERATE)
    calls = case.code.own_calls(*names)
    calls = [each for each in calls if case.call_path(rank).level_in(each[0])] or calls
    written = []
    if len(calls) == 1 and not _would_lose(calls[0][1], keyword):
        scope, call = calls[0]
        if changed := edits.with_keyword(case.code, scope.file, call, keyword, value, not_in_options=True):
            imported = [edits.insert_before(case.code, scope, scope.statement_of(call), imports)] * len(imports)
            written = edits.merged([*imported, changed])
    return Fix(
        f"Have DDP look for them in each step: {_SETTING}=True.",
        "With activation checkpointing it needs use_reentrant=False.",
        "A walk of the graph and one small collective in each step.",
        edits=written,
        example=[] if written else [*imports, f"{names[0]}(..., {keyword}={value})"],
    )


def _would_lose(call: ast.Call, keyword: str) -> bool:
    """Other handlers, or a strategy object with settings of its own."""
    return any(given.arg == keyword and not isinstance(given.value, ast.Constant) for given in call.keywords)


def _fixes_in_general(case: Case) -> list[Fix]:
    dummy = branches.dummy_template()
    find = Fix(f"Under DDP, pass {_SETTING}=True.", "", "A walk of the graph in each step.")
    return [dummy] if case.logs.settings.finds_unused or parallelism(case) == "zero2" else [find, dummy]


_hint = Hints(ID, _WHY, _fixes_in_general)


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    if case.logs.events("unused"):
        summary = "DDP found parameters that got no gradient in the step before."
        yield _hint(case, Support.STATED, summary, case.logs.ids_in("unused"))
    if not (parting := parting_at(case, root)) or parallelism(case) in ("zero3", "fsdp"):
        return
    sides, training, beside = parting.sides, parting.training, parting.beside
    differ = "The ranks may have gradients for different parameters."
    if len(sides) == 2 and (lacking := _lack_gradients(sides)):
        yield _hint.of_a_parting(case, parting, Support.SHOWN, differ, ids_of(lacking))
    if parting.has_stacks and training and beside and all(side.ranks[0].phase == "backward" for side in training):
        in_one_step = clues.in_one_round(case, training + beside, beside)
        is_shown = in_one_step and not clues.comes_before(beside[0], training[0])
        why = "Some ranks may have had no gradient for a parameter, and left backward early."
        yield _hint.of_a_parting(case, parting, Support.SHOWN if is_shown else Support.HINTED, why, ids_of(beside))
    elif any(side.operation == "all_reduce" and side.op and not is_a_barrier(side.op) for side in sides) or any(
        side.ranks[0].phase == "backward" for side in sides
    ):
        yield _hint.of_a_parting(case, parting, Support.POSSIBLE, differ, parting.odd)


def _lack_gradients(sides: list[Side]) -> list[Side]:
    """Under DDP such a rank gets through backward at once. Under ZeRO it sends a smaller bucket."""
    backward = [side for side in sides if side.ranks[0].phase == "backward"]
    onward = [side for side in sides if starts_a_ddp_pass(side.ranks[0])]
    if backward and onward:
        return onward
    if backward and all(side.is_large and side.operation == "all_reduce" for side in sides):
        return [min(sides, key=lambda side: (side.op and side.op.elements) or 0)]
    reducing = [side for side in backward if Role.GRADIENT_EPILOGUE in side.ranks[0].roles]
    return reducing if len(backward) == 2 and len(reducing) == 1 else []
