"""The user's functions that a Trainer calls. They have mostly returned, so its state has to show what they did."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangdoc.diagnose.facts.alike import is_alike
from hangdoc.diagnose.facts.case import Case, once_per_case
from hangdoc.diagnose.facts.held_up import held_up
from hangdoc.diagnose.frameworks import HOOKS, runs_a_trainer
from hangdoc.diagnose.frameworks.lightning import AVERAGES_A_METRIC
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.roles import Hooks
from hangdoc.diagnose.source.call_path import Level, conditions
from hangdoc.diagnose.source.evaluate import operands
from hangdoc.diagnose.source.guards import Guard
from hangdoc.diagnose.source.rank_tests import first_rank_decorators
from hangdoc.diagnose.source.syncs import may_run, syncs_a_metric
from hangdoc.evidence.values import Value

_MOVES = ("state", "control", "training")  # the frameworks' own attributes


@dataclass
class Deed:
    """A statement or call, in a hook or in a helper of one."""

    level: Level
    node: ast.stmt | ast.Call

    @property
    def way(self) -> list[Deed]:
        """Itself, and the calls that lead to it. The last is in the hook."""
        caller, call = self.level.caller, self.level.entered_by
        return [self, *(Deed(caller, call).way if caller and call else ())]

    def partings(self, case: Case) -> Iterator[tuple[Deed, Guard]]:
        """The conditions above it that need not say the same on every rank, innermost first."""
        for deed in self.way:
            guards = conditions(deed.level.scope, deed.node)
            yield from ((deed, guard) for guard in guards if not is_fixed(case, guard.test, deed.level))
            yield from ((deed, guard) for guard in first_rank_decorators(deed.level.scope))

    def parted_at(self, case: Case) -> tuple[Deed, Guard] | None:
        """A test of the rank keeps the others out, whatever the conditions beneath it would say there."""
        found = list(self.partings(case))
        return next((each for each in found if asks_for_rank(case, *each)), next(iter(found), None))


@dataclass
class Setter(Deed):
    target: ast.Attribute


@dataclass
class Steering:
    """A flag of the Trainer's that only some ranks have set."""

    hooks: Hooks
    flag: str
    set_on: list[RankState]  # none where those have exited
    others: list[RankState]
    setters: list[Setter]
    is_seen: bool  # and the Trainer would not have set it by itself
    beside: list[Setter] = field(default_factory=list)  # of other flags, which would hang the job next

    @property
    def purpose(self) -> str:
        return self.hooks.flags[self.flag]

    def is_by_rank(self, case: Case) -> bool:
        parted = self.setters[0].parted_at(case)
        return parted is not None and asks_for_rank(case, *parted)


@dataclass
class LoneMetric:
    """Some ranks have logged a metric that is to be averaged over all, and the others have not."""

    deed: Deed  # the call in the function that has the condition
    guard: Guard
    logs: list[Deed]  # all such calls that the hook has
    logged_on: list[RankState]
    others: list[RankState]

    @property
    def is_sure(self) -> bool:
        averaging = (AVERAGES_A_METRIC.match(frame.short_file) for frame in self.logged_on[0].frames)
        return any(averaging) and len({id(each.node) for each in self.logs}) == 1


def is_fixed(case: Case, test: ast.expr, level: Level) -> bool:
    """Alike on all ranks, and not by a hook's own bookkeeping, such as its best loss so far."""
    changing = _changing(case, level.scope.file)
    return is_alike(case, test, level) and changing.isdisjoint(map(ast.unparse, operands(test)))


def _changing(case: Case, file: str) -> set[str]:
    """The attributes that are set after __init__, such as `self.best`."""
    methods = (scope for scope in case.code.scopes(file) if scope.name != "__init__")
    stores = (node for scope in methods for node in scope.parents if isinstance(node, ast.Attribute))
    return {ast.unparse(node) for node in stores if isinstance(node.ctx, ast.Store)}


def _settings_of(owner: Value, changing: set[str]) -> Value:
    """Without what may have been different when the hook ran."""
    items = {name: each for name, each in (owner.items or {}).items() if f"self.{name}" not in changing}
    return replace(
        owner, items={name: each for name, each in items.items() if name not in _MOVES and each.length is None}
    )


def hooks_of(case: Case, rank: RankState) -> list[Level]:
    """Those that training calls, each as it would be entered."""
    known = _hook_levels(case.whole.as_it_rests)
    if rank.id not in known:
        known[rank.id] = list(_entered(case, rank))
    return known[rank.id]


@once_per_case
def _hook_levels(_: Case) -> dict[str, list[Level]]:
    return {}


def _entered(case: Case, rank: RankState) -> Iterator[Level]:
    if (trainer := rank.rank.trainer) is None:
        return
    hooks, given = HOOKS[trainer.kind], trainer.given | {"batch_idx": Value("int")}
    scripts = {frame.file: variables for frame, variables in rank.user_frames if frame.function == "<module>"}
    changing = {file: _changing(case, file) for file in {hook.file for hook in trainer.hooks}}
    for hook in trainer.hooks:
        scope = case.code.scope(hook.file, hook.line)
        if scope is None or isinstance(scope.node, ast.Module):
            continue
        variables = {}
        if hook.owner is not None:
            if not hooks.called.fullmatch(scope.name):
                continue
            owner = trainer.owners[hook.owner]
            passed = hooks.passes(scope.name, "pl_module" in given and owner.type == given["pl_module"].type)
            named = zip(scope.parameters[1:], passed, strict=False)
            variables = {"self": _settings_of(owner, changing[hook.file])} | {
                name: given[meant] for name, meant in named if meant in given
            }
        yield Level(scope, scope.node.lineno, variables, scripts.get(hook.file, {}), in_a_trainer=True)


def _within(case: Case, level: Level) -> Iterator[Level]:
    yield level
    for call in level.scope.calls if len(list(level.outwards())) < 3 else ():
        if may_run(call, level) and (helper := level.entering(call, case.code)):
            yield from _within(case, helper)


def _setters(case: Case, rank: RankState, flag: str) -> list[Setter]:
    found: dict[ast.AST, Setter] = {}
    for level in (inner for hook in hooks_of(case, rank) for inner in _within(case, hook)):
        for node in level.scope.parents:
            is_set = isinstance(node, ast.Attribute) and node.attr == flag and isinstance(node.ctx, ast.Store)
            if is_set and isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                statement = level.scope.statement_of(node)
                if may_run(statement, level):
                    found.setdefault(node, Setter(level, statement, node))
    return list(found.values())


def _may_differ(case: Case, setter: Setter) -> bool:
    value = getattr(setter.node, "value", None)
    if case.syncs.of([setter.node], setter.level):
        return False
    return bool(setter.parted_at(case)) or value is None or not is_fixed(case, value, setter.level)


@once_per_case
def steering(case: Case) -> Steering | None:
    case = case.as_it_rests
    reference = next((rank for rank in case.readable if rank.rank.trainer and rank.rank.trainer.hooks), None)
    if reference is None or reference.rank.trainer is None:
        return None
    hooks = HOOKS[reference.rank.trainer.kind]
    for flag in hooks.flags:
        for set_on, is_seen in _holders(case, hooks, flag):
            others = [rank for rank in case.readable if rank not in set_on]
            if not (set_on and others):
                continue
            rank = set_on[0] if set_on[0].rank.trainer else reference
            found = [each for name in hooks.flags for each in _setters(case, rank, name) if _may_differ(case, each)]
            setters = [each for each in found if each.target.attr == flag]
            # A rank that has yet to run the hook may still set it.
            running = {level.scope for rank in case.readable for level in case.call_path(rank).levels}
            if setters and running.isdisjoint(each.way[-1].level.scope for each in setters):
                scopes = {each.way[-1].level.scope for each in setters}
                beside = [each for each in found if each.target.attr != flag and each.way[-1].level.scope in scopes]
                return Steering(hooks, flag, set_on, others, setters, is_seen, beside)
    return None


@once_per_case
def stopped_and_exited(case: Case) -> Steering | None:
    """Ranks have ended with no sign of a failure while the rest still train, and a hook can stop one alone."""
    case = case.as_it_rests
    departures = case.snapshot.departures
    if not case.dead or any(each.error or each.signal or each.exit_code or each.oom_kills for each in departures):
        return None
    waiting = [rank for rank in held_up(case, []) if _is_training(rank)]
    if not waiting or len(waiting) < len(case.ranks) or (trainer := waiting[0].rank.trainer) is None:
        return None
    hooks = HOOKS[trainer.kind]
    for flag in (flag for flag, purpose in hooks.flags.items() if purpose == "stop" and flag not in trainer.flags):
        if setters := [each for each in _setters(case, waiting[0], flag) if _may_differ(case, each)]:
            return Steering(hooks, flag, [], waiting, setters, False)
    return None


def _holders(case: Case, hooks: Hooks, flag: str) -> Iterator[tuple[list[RankState], bool]]:
    """The ranks that a hook has given the flag, and whether that is certain."""
    read = [(rank, rank.rank.trainer) for rank in case.readable if rank.rank.trainer]
    holders = [(rank, trainer) for rank, trainer in read if flag in trainer.flags]
    if holders:
        step = min(trainer.steps for _, trainer in holders)
        first = [(rank, trainer) for rank, trainer in holders if trainer.steps == step]
        is_due = flag in first[0][1].due
        if all(trainer.steps >= step for _, trainer in read) and not (is_due and hooks.flags[flag] == "stop"):
            yield [rank for rank, _ in first], not is_due
    elif hooks.flags[flag] == "stop" and any(_is_training(rank) for rank, _ in read):
        # Their Trainer is out of reach, since the function that held it has returned.
        yield [rank for rank in case.readable if not rank.rank.trainer and not _is_training(rank)], False
        if any(rank.phase for rank, _ in read):
            yield [rank for rank, trainer in read if flag in trainer.unread and not rank.phase], False


def _is_training(rank: RankState) -> bool:
    return any(map(runs_a_trainer, rank.frames))


@once_per_case
def lone_metric(case: Case) -> LoneMetric | None:
    case = case.as_it_rests
    counts = {rank.id: Counter(rank.rank.trainer.averaged) for rank in case.readable if rank.rank.trainer}
    for name in sorted({name for count in counts.values() for name in count}):
        most = max(count[name] for count in counts.values())
        logged_on = [rank for rank in case.readable if rank.id in counts and counts[rank.id][name] == most]
        others = [rank for rank in case.readable if rank not in logged_on]
        # One that is behind may yet log it, and of one without a Trainer nothing is known.
        steps = {rank.id: rank.rank.trainer.steps for rank in case.readable if rank.rank.trainer}
        if not any(steps.get(rank.id, -1) >= steps[logged_on[0].id] for rank in others):
            continue
        hooks = (hook for hook in hooks_of(case, logged_on[0]) if hook.scope.name == name)
        calls = (Deed(level, call) for hook in hooks for level in _within(case, hook) for call in level.scope.calls)
        logs = [
            (deed, parted)
            for deed in calls
            if isinstance(deed.node, ast.Call) and syncs_a_metric(deed.node) and may_run(deed.node, deed.level)
            if (parted := deed.parted_at(case))
        ]
        if logs:
            return LoneMetric(*logs[0][1], [deed for deed, _ in logs], logged_on, others)
    return None


def asks_for_rank(case: Case, deed: Deed, guard: Guard) -> bool:
    return guard.node is guard.test or case.rank_tests.asks_for_rank(guard.test, deed.level)
