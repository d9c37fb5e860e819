"""A slice under names of its own, with a dummy for each input that the rank lacks."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from hangdoc.diagnose.fixes.dummy.forks import Fork, tested_for_absence
from hangdoc.diagnose.fixes.dummy.inputs import Inputs, is_float
from hangdoc.diagnose.fixes.dummy.site import CannotWrite, Site, written
from hangdoc.diagnose.fixes.dummy.slices import GROWS, JOIN, TEXT, bound_in
from hangdoc.diagnose.frameworks.batches import OF_THE_TEXT, TOKEN_IDS, medium
from hangdoc.diagnose.source.evaluate import is_lacking, is_variable, name_of
from hangdoc.diagnose.source.syntax import find, loaded, parsed, replaced, stored
from hangdoc.evidence.values import MASK, Value

_SIZED = ("tensor", "sequence")


@dataclass
class Run:
    lines: list[str]  # those that add to the sum begin with JOIN
    made_up: list[str] = field(default_factory=list)
    guessed: list[str] = field(default_factory=list)
    imported: set[str] = field(default_factory=set)  # variables that an earlier fork's dummy has to provide


def dummy_run(
    fork: Fork, statements: list[ast.stmt], anchor: str | None, earlier: set[str], given: dict[str, Value] | None = None
) -> Run:
    """`earlier` are the outputs of the forks above. `given` are further variables to make up."""
    renaming = _Renaming(fork, earlier, given or {})
    lines = [line for statement in statements for line in written(*renaming.of(statement))]
    made_up = renaming.made_up
    inputs = Inputs(made_up, *on_the_device(fork.site, fork.line, anchor)) if made_up else None
    lines[:0] = [f"dummy_{name} = {inputs.made(name, value)}" for name, value in made_up.items() if inputs]
    if any(MASK in line for line in lines):
        raise CannotWrite
    return Run(lines, list(made_up), inputs.guessed if inputs else [], renaming.imported)


def on_the_device(site: Site, line: int, anchor: str | None) -> tuple[str, str | None]:
    """A tensor that every batch has there, and its type."""
    if anchor:
        return anchor, next((value.dtype for value in site.values(parsed(anchor), line)), None)
    if tokens := token_ids(site, line):
        return tokens, next((value.dtype for value in site.values(parsed(tokens), line)), "int64")
    for node in _variables(site, line):
        values = site.values(node, line)
        if values and all(value.dtype for value in values) and not medium(name_of(node)):
            return written(node)[0], values[0].dtype
    raise CannotWrite


def token_ids(site: Site, line: int) -> str | None:
    named = (node for node in _variables(site, line) if TOKEN_IDS.fullmatch(name_of(node)))
    present = (
        node for node in named if not any(is_lacking(each) or is_float(each) for each in site.values(node, line))
    )
    return next((written(node)[0] for node in present), None)


def _variables(site: Site, line: int) -> Iterator[ast.expr]:
    yield from map(parsed, site.scope.parameters)
    for node in filter(is_variable, site.scope.nodes(ast.expr)):
        (root,) = loaded(node) or {"self"}
        if root != "self" and site.is_defined_before(root, line):
            yield node


class _Renaming:
    def __init__(self, fork: Fork, earlier: set[str], given: dict[str, Value]) -> None:
        self._fork, self._site, self._earlier, self._given = fork, fork.site, earlier, given
        tests = (term for arm in fork.arms if fork.site.runs(*arm.statements) for term in fork.deciding(arm))
        self._absent = {ast.unparse(each) for term in tests for each in tested_for_absence(term)}
        self._own: set[str] = set()
        self.made_up: dict[str, Value] = {}
        self.imported: set[str] = set()

    def of(self, statement: ast.stmt) -> list[ast.stmt]:
        bound = bound_in(statement)
        assigned = stored(statement) - bound - {JOIN, TEXT}
        first: list[ast.stmt] = []
        if hasattr(statement, "body"):  # which may or may not overwrite them
            for name in sorted((assigned - self._own) & loaded(statement)):
                if self._site.is_defined_before(name, self._fork.line):
                    first += self.of(ast.Assign([ast.Name(name, ast.Store())], parsed(name)))
            self._own |= assigned
        for node in find(ast.Attribute, statement):
            if node.attr in GROWS and not loaded(node) <= self._own:
                raise CannotWrite  # it would fill the rank's real list
        made = replaced(statement, lambda node: self._renamed(node, assigned, bound))
        self._own |= assigned
        return [*first, made]

    def _renamed(self, node: ast.expr, assigned: set[str], bound: set[str]) -> ast.expr | None:
        if isinstance(node, ast.Name) and node.id in (
            assigned if isinstance(node.ctx, ast.Store) else self._own - bound
        ):
            return ast.Name(f"dummy_{node.id}", node.ctx)
        if "self" in loaded(node) and ast.unparse(node) in self._absent:
            raise CannotWrite  # an input that is kept on the module
        if not is_variable(node) or stored(node) or loaded(node) & {"self", TEXT, *bound, *self._own}:
            return None
        if any(self._is_lacking(base) for base in _bases(node)):
            return None  # the dummy is made of that
        name = name_of(node)
        if self._is_lacking(node):
            if isinstance(node, ast.Name) and name in self._earlier:
                self.imported.add(name)
            elif example := self._given.get(ast.unparse(node)) or self._site.example(node, self._fork.line):
                self.made_up[name] = example
            else:
                raise CannotWrite
            return parsed(f"dummy_{name}") if name.isidentifier() else None
        is_local = isinstance(node, ast.Name) and self._site.scope.stores(name)
        if is_local and not self._site.is_defined_before(name, self._fork.line):
            raise CannotWrite
        return None

    def _is_lacking(self, node: ast.expr) -> bool:
        site, line, name = self._site, self._fork.line, name_of(node)
        if ast.unparse(node) in {*self._fork.inputs, *self._given}:
            return True
        values, example = site.values(node, line), site.example(node, line)
        if example and any(is_lacking(value) or value.length == 0 for value in values):
            return True
        # Such inputs come and go together, though every rank may have them now.
        is_local = isinstance(node, ast.Name) and name not in site.scope.parameters
        if not self._fork.inputs or is_local or OF_THE_TEXT.fullmatch(name) or (values and not example):
            return False
        default = site.scope.defaults.get(name)
        is_optional = bool(medium(name)) or (isinstance(default, ast.Constant) and default.value is None)
        return is_optional and example.kind in _SIZED if example else bool(medium(name))


def _bases(node: ast.expr) -> Iterator[ast.expr]:
    while not isinstance(node, ast.Name):
        node = getattr(node.func if isinstance(node, ast.Call) else node, "value")  # noqa: B009
        yield node
