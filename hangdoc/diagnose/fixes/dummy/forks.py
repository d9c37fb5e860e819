"""The places in a forward pass at which the batch decides which modules run."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

from hangdoc.diagnose.fixes.dummy.site import CannotWrite, Site
from hangdoc.diagnose.frameworks.batches import OF_THE_TEXT, medium
from hangdoc.diagnose.frameworks.names import is_packaged
from hangdoc.diagnose.source.evaluate import is_lacking, name_of, operands
from hangdoc.diagnose.source.guards import negated
from hangdoc.diagnose.source.syntax import WAYS_OUT, loaded, replaced, stored, substituted

_SET_UP = re.compile(r"config|cfg|^args$|^training$|^(use|has|with|enable)_")
_MAX_SITES = 24


@dataclass(eq=False)
class Arm:
    terms: list[ast.expr]  # it runs where all of these hold
    statements: list[ast.stmt]


@dataclass(eq=False)
class Fork:
    site: Site
    statement: ast.stmt
    nodes: list[ast.AST]  # the `if` and each `elif`
    arms: list[Arm]  # the last is the `else`, written or not. Those that raise are left out.
    leaves_early: bool = False  # then an arm that does not includes the rest of its block
    decided_it: bool = False  # the ranks are seen to have parted here

    @property
    def line(self) -> int:
        return self.statement.lineno

    @cached_property
    def inputs(self) -> set[str]:
        """The variables in its conditions that a batch may lack."""
        terms = [term for arm in self.arms for term in arm.terms]
        absent = {ast.unparse(each) for term in terms for each in tested_for_absence(term)}
        variables = {ast.unparse(each): each for term in terms for each in operands(term) if "self" not in loaded(each)}
        return {text for text, node in variables.items() if self._may_lack(node, text in absent)}

    def _may_lack(self, node: ast.expr, is_tested: bool) -> bool:
        example = self.site.example(node, self.line)
        if example and example.kind not in ("tensor", "sequence", "mapping"):
            return False
        if OF_THE_TEXT.fullmatch(name_of(node)):
            return False
        lacks = any(is_lacking(value) or value.length == 0 for value in self.site.values(node, self.line))
        scope = self.site.scope
        is_an_output = any(self.site.runs(scope.statement_of(each)) for each in scope.stores(ast.unparse(node)))
        is_optional = example or medium(name_of(node)) or is_an_output or self.decided_it
        return bool(example and lacks) or (is_tested and bool(is_optional))

    def is_of_the_batch(self, term: ast.expr) -> bool:
        """And not of the configuration, or of generation's cache."""
        differs = {True, False} <= set(self.site.outcomes(term, self.line))
        return differs or any(ast.unparse(each) in self.inputs for each in operands(term))

    def _is_of_the_set_up(self, term: ast.expr) -> bool:
        site = self.site
        paths = [site.model.pattern(each, site.scope, site.owner) for each in operands(term)]
        return all(path and (_SET_UP.search(path[0]) or site.model.matching(site.owner, path)) for path in paths)

    def deciding(self, arm: Arm) -> list[ast.expr]:
        """The terms by which batches differ. Where no value shows them, the likeliest."""
        possible = [term for term in arm.terms if not self._is_of_the_set_up(term)]
        computed = [term for term in possible if not any(tested_for_absence(term))]
        return [term for term in arm.terms if self.is_of_the_batch(term)] or computed or possible or arm.terms

    def skipping(self, arm: Arm) -> ast.expr:
        """Where the batch alone keeps a rank from this arm."""
        first, *rest = self.deciding(arm)
        return all_of(
            [negated(all_of([first, *rest])) if term is first else term for term in arm.terms if term not in rest]
        )


def all_of(terms: list[ast.expr]) -> ast.expr:
    flat = [each for term in terms for each in _terms(term)]
    return ast.BoolOp(ast.And(), flat) if flat[1:] else flat[0]


def _terms(test: ast.expr) -> list[ast.expr]:
    is_a_conjunction = isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)
    return [term for each in getattr(test, "values", []) for term in _terms(each)] if is_a_conjunction else [test]


def _not_implied(terms: list[ast.expr]) -> list[ast.expr]:
    """`task == "text"` says that it is none of the words above."""
    match terms[-1]:
        case ast.Compare(left=left, ops=[ast.Eq()], comparators=[ast.Constant()]):
            implied = (f"{ast.unparse(left)} != ", f"{ast.unparse(left)} not in ")
            return [term for term in terms if not ast.unparse(term).startswith(implied)]
    return terms


def tested_for_absence(test: ast.expr) -> Iterator[ast.expr]:
    for node in ast.walk(test):
        match node:
            case ast.Compare(left=left, ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant(value=None)]):
                yield left
            case ast.Compare(left=ast.Constant(), ops=[ast.In() | ast.NotIn()]):
                yield from operands(node)


def forks_beneath(on_the_way: list[Site]) -> list[Fork]:
    """In the functions that lead to the branch that was seen, and in those of the user's that they call."""
    sites, seen = [*on_the_way], {site.scope for site in on_the_way}
    for each in sites:
        for call in each.runs(each.scope.node):
            inner = each.inside(call) if len(sites) < _MAX_SITES else None
            if inner and inner.scope not in seen and not is_packaged(inner.scope.file):
                seen.add(inner.scope)
                sites.append(inner)
    return [fork for each in sites for node in each.scope.parents if (fork := _fork(each, node))]


def _fork(site: Site, node: ast.AST) -> Fork | None:
    is_an_elif = partial(site.model.code.is_an_elif, site.scope)
    if isinstance(node, ast.IfExp):
        bodies: list[list[ast.stmt]] = [[_evaluated(site, node, each)] for each in (node.body, node.orelse)]
        chain: list[ast.If | ast.IfExp] = [node]
    elif isinstance(node, ast.If) and not is_an_elif(node):
        ifs = [node]
        while len(ifs[-1].orelse) == 1 and isinstance(below := ifs[-1].orelse[0], ast.If) and is_an_elif(below):
            ifs.append(below)
        chain, bodies = [*ifs], [*(each.body for each in ifs), ifs[-1].orelse]
    else:
        return None
    statement = site.scope.statement_of(node)
    leaves_early = any(body and isinstance(body[-1], WAYS_OUT) for body in bodies)
    conditions, arms = [_spelled_out(site, each.test) for each in chain], []
    for number, body in enumerate(bodies):
        tests = [*map(negated, conditions[:number]), *conditions[number : number + 1]]
        goes_on = leaves_early and not (body and isinstance(body[-1], WAYS_OUT))
        if not (body and isinstance(body[-1], ast.Raise)):
            arms.append(Arm(_not_implied(_terms(all_of(tests))), [*body, *site.scope.following(statement) * goes_on]))
    return Fork(site, statement, [*chain], arms, leaves_early) if arms[1:] else None


def _spelled_out(site: Site, test: ast.expr) -> ast.expr:
    """With what a one-line predicate returns in place of its call."""

    def meaning(node: ast.expr) -> ast.expr | None:
        match node:
            case ast.Call(func=ast.Name(id="exists"), args=[subject]):  # as many model repositories define it
                return ast.Compare(subject, [ast.IsNot()], [ast.Constant(None)])
            case ast.Call(args=[], keywords=[]) if helper := site.model.helper(node, site.owner):
                match helper.node.body[-1:] if not stored(helper.node) and helper is not site.scope else []:
                    case [ast.Return(value=ast.expr() as result)] if all(
                        isinstance(each, ast.Expr) for each in helper.node.body[:-1]
                    ):
                        return _spelled_out(replace(site, route=[replace(site.route[-1], scope=helper)]), result)
        return None

    return replaced(test, meaning)


def _evaluated(site: Site, choice: ast.IfExp, arm: ast.expr) -> ast.stmt:
    """One side of `x = a if c else b`, as a statement."""
    user = site.scope.parents[choice]
    return ast.copy_location(ast.Assign(user.targets, arm) if isinstance(user, ast.Assign) else ast.Expr(arm), arm)


def with_arms_merged(fork: Fork, alike: list[Arm]) -> Fork:
    """Arms that run the same modules need one dummy between them: that of the arm which a rank is seen to take."""
    bare = [arm for arm in fork.arms if arm not in alike]
    taken = [arm for arm in alike if True in fork.site.outcomes(all_of(arm.terms), fork.line)]
    if len(bare) != 1 or not taken:
        raise CannotWrite
    return replace(fork, arms=[Arm([negated(all_of(bare[0].terms))], taken[0].statements), *bare])


def at_the_caller(fork: Fork, arm: Arm, flat: list[ast.stmt]) -> tuple[Fork, list[ast.stmt]]:
    """A helper that gives nothing back has nothing to join a dummy to. This is its arm, in the caller's names."""
    site = fork.site
    if not (above := site.caller()) or site.runs(site.scope.node) != site.runs(fork.statement, *arm.statements):
        raise CannotWrite
    caller, call = above
    given, body = site.arguments(call), site.scope.node.body

    for earlier in (each for each in body if each.lineno < fork.line and stored(each)):
        if not (isinstance(earlier, ast.Assign) and isinstance(name := earlier.targets[0], ast.Name)):
            raise CannotWrite
        given[name.id] = substituted(earlier.value, given.get)
    same_name = {name for name, value in given.items() if ast.unparse(value) == name}
    if fork.statement not in body or stored(*flat) & {*given, *loaded(*given.values())} - same_name:
        raise CannotWrite
    given = {name: value for name, value in given.items() if name not in same_name}
    terms = [substituted(term, given.get) for term in arm.terms]
    arms = [Arm(terms, []), Arm([negated(all_of(terms))], [])]
    made = Fork(caller, caller.scope.statement_of(call), [], arms, decided_it=fork.decided_it)
    return made, [substituted(each, given.get) for each in flat]
