"""Under ZeRO-3, ranks left generate() after different numbers of tokens."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from hangdoc.diagnose.core.roots import Root
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import are, doing, sentence, verb
from hangdoc.diagnose.facts.parting import ids_of, parting_at
from hangdoc.diagnose.facts.roots import without_a_stack
from hangdoc.diagnose.facts.sides import SHARDING
from hangdoc.diagnose.facts.workload import parallelism
from hangdoc.diagnose.facts.zero3.generation import UnsyncedGeneration
from hangdoc.diagnose.findings.hints import Hints, of_a_check
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.fixes.config.settings import trainer_fixes, trainer_options, value_of
from hangdoc.diagnose.model.result import DecidingValue, Edit, Finding, Fix, Hint, Location, Support
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.diagnose.source.evaluate import evaluate, show
from hangdoc.diagnose.source.index import Scope
from hangdoc.diagnose.source.syntax import last_line
from hangdoc.evidence.ranges import name_ranks

ID = "zero3-unsynced-generate"
TRAITS = Traits(Tier.TOKEN, peers="model", reads_calls=True)
_LIMITS = ("max_new_tokens", "max_length")


def check(case: Case) -> Finding | None:
    found = case.generation
    if found is None:
        return None
    left, inside = [rank.id for rank in found.left], [rank.id for rank in found.inside]
    finding = Finding(
        ID,
        "high" if found.proven else "medium",
        f"{sentence(name_ranks(left))} left generate() while {name_ranks(inside)} still "
        f"{verb(inside, 'has', 'have')} tokens to make.",
        "Under ZeRO-3 each token needs every rank, because each holds a slice of every weight. "
        "A rank whose text ends first must keep running the model until all are done.",
        suspect_ids=left,
        step=case.step,
        evidence=[
            f"{are(inside)} past the first token, with synced_gpus off.",
            f"{are(left)} outside generate(), {doing(case.snapshot, found.left[0])}.",
        ],
    )
    edit = None
    if caller := found.caller:
        finding.location = Location.of(caller)
        scope = case.code.scope_of(caller)
        call = _generate_call(scope, caller.line) if scope else None
        first, last = (call.lineno, last_line(call)) if call else (caller.line, caller.line)
        finding.excerpt = case.code.excerpt(caller.file, first, min(last, first + 5))
        if scope and call:
            finding.values = _limits(case, found, scope, call)
            edit = edits.with_keyword(case.code, scope.file, call, "synced_gpus", "True", not_in_options=True)
    finding.fixes = [_synced_gpus(edit)]
    in_evaluation = any(frame.function == "prediction_step" for frame in found.inside[0].frames)
    if in_evaluation and value_of(trainer_options(case), "predict_with_generate"):
        by_loss = Fix("Evaluate by the loss, and generate after training.", "", "No text metrics while it trains.")
        by_config = trainer_fixes(case, by_loss, {"predict_with_generate": False})
        finding.fixes = [*finding.fixes, *by_config] if edit else [*by_config, *finding.fixes]
    return finding


def _synced_gpus(edit: Edit | None = None) -> Fix:
    title = "Pass synced_gpus=True to generate() on every rank."
    cost = "Ranks that are done keep running forward passes until the longest text ends."
    by_hand = "transformers turns it on by itself only where it has seen the DeepSpeed config."
    return edits.fix(title, "", cost, edit, ["model.generate(..., synced_gpus=True)"], by_hand)


def _generate_call(scope: Scope, line: int) -> ast.Call | None:
    return next((call for call in scope.calls_at(line) if getattr(call.func, "attr", "") == "generate"), None)


def _limits(case: Case, found: UnsyncedGeneration, scope: Scope, call: ast.Call) -> list[DecidingValue]:
    """A length limit that differs by rank. Where an end-of-text token decided, nothing shows it."""
    differing = []
    for limit in (keyword.value for keyword in call.keywords if keyword.arg in _LIMITS):
        shown: dict[str, list[str]] = {}
        for rank in (*found.left, *found.inside):
            for frame, variables in rank.user_frames:
                same_round = case.code.scope_of(frame) is scope and case.steps_of(rank) == case.step
                if same_round and (value := evaluate(limit, variables.get)):
                    shown.setdefault(show(value), []).append(rank.id)
        if len(shown) > 1:
            differing.append(DecidingValue(ast.unparse(limit), [(ids, value) for value, ids in shown.items()]))
    return differing


_hint = Hints(
    ID,
    "Under ZeRO-3 each token needs every rank, so one whose text ends first must keep running the model.",
    [_synced_gpus()],
)


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    if parallelism(case) != "zero3":
        return
    if parting := parting_at(case, root):
        yield from of_a_check(check(case), Support.SHOWN)
        inside = [side for side in parting.sides if Role.GENERATE in side.ranks[0].roles and side.ranks[0].phase]
        left = ids_of([side for side in parting.sides if not any(side is each for each in inside)])
        if inside and left:  # rank 0 alone may as well be under a test of the rank
            support = Support.HINTED if ids_of(inside) == ["0"] and left[1:] else Support.SHOWN
            hint = _hint.of_a_parting(
                case, parting, support, "Some ranks run the model in generate(), and the others do not.", left
            )
            hint.finding.confidence, hint.finding.tier = "low", Tier.LINK
            yield hint
    elif without_a_stack(case, root) and any(
        rank.roles & SHARDING and Role.GENERATE in rank.roles for rank in case.readable
    ):
        yield _hint(case, Support.HINTED, "A rank gathers weights inside generate(), which others may have left.")
