"""The user's branch that made some ranks run a module and others not, and the values that decided it."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from hangdoc.diagnose.core.divergence import by_key
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import DecidingValue, Location
from hangdoc.diagnose.model.tree import ROOT
from hangdoc.diagnose.source.bindings import Bindings, way_into_model
from hangdoc.diagnose.source.evaluate import Lookup, evaluate, operands, rounds, show, truth
from hangdoc.diagnose.source.guards import Guard, guards_of
from hangdoc.diagnose.source.routes import Hop, ModelCode, Route
from hangdoc.diagnose.source.syntax import names_in
from hangdoc.evidence.values import Value


@dataclass
class Sides:
    """Only ranks that are still in the step where the paths parted: the others' variables have moved on."""

    ran: list[RankState]
    did_not: list[RankState]


@dataclass
class Branch:
    model: ModelCode
    target: int
    sides: Sides
    route: Route
    level: int  # of the function that holds the guard
    guard: Guard

    @property
    def hop(self) -> Hop:
        return self.route[self.level]

    @property
    def location(self) -> Location:
        return self.hop.scope.location(self.guard.line)

    def lookup(self, rank: RankState) -> Lookup:
        """Its variables, as they were at the guard."""
        bindings = Bindings(rank, self.route, self.model.tree, self.model.code, self.target)
        return bindings.at(self.level, self.guard.line)

    def value(self, expression: ast.expr, rank: RankState) -> Value | None:
        found = evaluate(expression, self.lookup(rank))
        return None if found == Value("object") else found

    def rounds(self, rank: RankState) -> int | None:
        if self.guard.kind != "loop" or isinstance(self.guard.node, ast.While):
            return None
        return rounds(self.guard.test, self.lookup(rank))

    def lets_through(self, rank: RankState) -> bool | None:
        outcome = truth(self.guard.test, self.lookup(rank)) if self.guard.runs_when is not None else None
        return None if outcome is None else outcome == self.guard.runs_when

    def is_confirmed(self) -> bool:
        """The values that were read say that the condition kept a rank from the call."""
        return any(self.lets_through(rank) is False for rank in self.sides.did_not)

    def deciding_values(self) -> list[DecidingValue]:
        """Variables of the condition that differ between the sides. A reading that contradicts the side is dropped."""
        ran = [rank for rank in self.sides.ran if self.lets_through(rank) is not False]
        did_not = [rank for rank in self.sides.did_not if self.lets_through(rank) is not True]
        found = {}
        terms = self.guard.test.values if isinstance(self.guard.test, ast.BoolOp) else [self.guard.test]
        lookups = [self.lookup(rank) for rank in (*ran[:1], *did_not[:1])]
        differing = [term for term in terms if [truth(term, each) for each in lookups] not in ([True] * 2, [False] * 2)]
        for operand in (operand for term in differing or terms for operand in operands(term)):
            theirs, ours = self._shown(operand, did_not), self._shown(operand, ran)
            one_sided = not ours and any(self.lets_through(rank) is False for rank in did_not)
            one_sided |= not theirs and any(self.lets_through(rank) for rank in ran)
            alone = one_sided and len(list(operands(self.guard.test))) == 1
            if (ours or theirs) and not theirs.keys() & ours.keys() and ((ours and theirs) or alone):
                text = ast.unparse(operand)
                found[text] = DecidingValue(text, [(ids, value) for value, ids in (theirs | ours).items()])
        return list(found.values())

    def _shown(self, operand: ast.expr, ranks: list[RankState]) -> dict[str, list[str]]:
        read = ((self.value(operand, rank), rank.id) for rank in ranks)
        return by_key((show(value), id) for value, id in read if value is not None)


@dataclass
class Search:
    call: Location | None  # where the module is called
    candidates: list[Branch]  # guards that the evidence does not rule out
    both_ways: list[Branch] = field(default_factory=list)  # guards with a call in each arm

    @property
    def branch(self) -> Branch | None:
        return self.candidates[0] if len(self.candidates) == 1 else None


def find_branch(model: ModelCode, target: int, sides: Sides, by_count: bool = False) -> Search:
    """`by_count`: both sides ran the module, one more often."""
    routes = model.choices(target) or model.routes(target)
    if not routes:
        return Search(None, [])
    entry = way_into_model(sides.did_not[:1] + sides.ran[:1], model.code)
    candidates: dict[ast.expr, Branch] = {}
    both_ways = set()
    for inner in routes:
        route = [*entry, *inner] if inner[0].owner == ROOT else inner
        # The modules above were entered by both sides, so their guards let both through.
        for level in reversed([level for level, hop in enumerate(route) if hop.owner == route[-1].owner]):
            for guard in guards_of(route[level].scope, route[level].place):
                known = candidates.setdefault(guard.test, Branch(model, target, sides, route, level, guard))
                if known.guard.runs_when != guard.runs_when:
                    both_ways.add(guard.test)
    possible = [
        branch for test, branch in candidates.items() if test not in both_ways and _may_differ(branch, by_count)
    ]
    last = routes[0][-1]
    either = [branch for test, branch in candidates.items() if test in both_ways and names_in(test) != {"self"}]
    either = [replace(branch, guard=replace(branch.guard, runs_when=None)) for branch in either]
    return Search(last.scope.location(last.call.lineno), _narrowed(possible, by_count), either)


def _may_differ(branch: Branch, by_count: bool) -> bool:
    test, hop = branch.guard.test, branch.hop
    assert hop.owner is not None
    if branch.guard.kind == "loop":
        # A loop over the model's own modules, or a number from its configuration, is the same on all ranks.
        return not names_in(test) <= {"self", "enumerate", "range", "len", "zip", "reversed"}
    return by_count or not any(branch.lets_through(rank) for rank in branch.sides.did_not)


def _narrowed(branches: list[Branch], by_count: bool) -> list[Branch]:
    tests: tuple[Callable[[Branch], bool], ...] = (
        Branch.is_confirmed,
        lambda branch: any(len(found.values) > 1 for found in branch.deciding_values()),
        lambda branch: names_in(branch.guard.test) != {"self"},
        lambda branch: not _goes_round_alike(branch),
        lambda branch: (branch.guard.kind == "loop") == by_count,
    )
    for keeps in tests:
        branches = list(filter(keeps, branches)) or branches
    # A rank that one condition kept out never came to those behind it, whatever they would have said.
    deciding = [each for each in branches if each.is_confirmed()]
    return [each for each in branches if not any(_is_behind(each, other) for other in deciding)]


def _goes_round_alike(branch: Branch) -> bool:
    lengths = [branch.rounds(rank) for rank in (*branch.sides.ran[:1], *branch.sides.did_not[:1])]
    return len(lengths) == 2 and lengths[0] == lengths[1] is not None


def _is_behind(branch: Branch, earlier: Branch) -> bool:
    if branch.level < earlier.level or (hop := branch.route[earlier.level]).scope is not earlier.hop.scope:
        return False
    is_elif = isinstance(earlier.guard.node, ast.If) and earlier.guard.node.orelse == [branch.guard.node]
    is_later = branch.level > earlier.level or branch.guard.line > earlier.guard.line
    return is_elif or (is_later and earlier.guard in guards_of(hop.scope, hop.place))
