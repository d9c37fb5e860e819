"""A tensor that goes on into the loss on the skipping side, to which the dummy's output can be added."""

from __future__ import annotations

import ast

from hangdoc.diagnose.fixes.dummy.forks import Arm, Fork
from hangdoc.diagnose.fixes.dummy.inputs import is_float
from hangdoc.diagnose.fixes.dummy.site import CannotWrite, Site
from hangdoc.diagnose.fixes.dummy.tensors import DESCRIBES, assigned, is_a_tensor
from hangdoc.diagnose.source.syntax import WAYS_OUT, find, last_line, loaded, parsed, stored

_MAX_DEPTH = 6


def anchor_before(fork: Fork, arm: Arm) -> str | None:
    """Best is the one that the arm itself adds to: then the same modules need a gradient on every rank."""
    site, onward = fork.site, fork.site.onward(fork.statement)
    if fork.leaves_early:
        onward = onward[len(site.scope.following(fork.statement)) :]
    elif not isinstance(fork.statement, ast.If):
        onward = [fork.statement, *onward]
    ways = [
        other.statements + (onward if not other.statements or not isinstance(other.statements[-1], ast.Return) else [])
        for other in fork.arms
        if other is not arm
    ]
    merged = stored(*arm.statements, fork.statement)
    names = [name for name in _latest_first(site, fork.line) if name not in fork.inputs]
    for name in sorted(names, key=lambda name: name not in merged):
        may_be_an_input = name in merged or fork.leaves_early
        goes_on = all(_is_used(site, name, way) for way in ways)
        if goes_on and (found := _anchor(site, name, fork.line, may_be_an_input)):
            return found
    return None


def anchor_after(site: Site, statement: ast.stmt) -> tuple[ast.stmt, str]:
    """With the first statement, from this one on, after which there is one."""
    for later in (statement, *site.scope.following(statement)):
        if find(WAYS_OUT, later):
            break
        line, onward = last_line(later) + 1, site.onward(later)
        for name in sorted(_latest_first(site, line, later), key=lambda name: name not in stored(later)):
            if _is_used(site, name, onward) and (found := _anchor(site, name, line, name in stored(statement))):
                return later, found
    raise CannotWrite


def _latest_first(site: Site, line: int, within: ast.stmt | None = None) -> list[str]:
    names = {*site.scope.parameters, *stored(site.scope.node)} - {"self"}
    defined = [name for name in sorted(names) if site.is_defined_before(name, line, within)]
    return sorted(
        defined, key=lambda name: -max((s.lineno for s in site.scope.stores(name) if s.lineno < line), default=0)
    )


def _anchor(site: Site, name: str, line: int, may_be_an_input: bool) -> str | None:
    source = assigned(site, name, line)
    if _may_be_none(site, name, line, source):
        return None
    if isinstance(source, ast.List) and source.elts and is_an_activation(site, source.elts[0], line):
        return f"{name}[0]" if is_a_tensor(site, source.elts[0], line) else None
    node = parsed(name)
    values = site.values(node, line)
    if not is_a_tensor(site, node, line) or not all(map(is_float, values)):
        return None
    is_an_input = may_be_an_input and name in site.scope.parameters and (values or "ids" not in name)
    return name if is_an_input or is_an_activation(site, node, line) else None


def _may_be_none(site: Site, name: str, line: int, source: ast.expr | None) -> bool:
    tests = (node for node in site.scope.nodes(ast.Compare) if node.lineno >= line)
    arms = [source.body, source.orelse] if isinstance(source, ast.IfExp) else [source] if source else []
    return "None" in map(ast.unparse, arms) or any(ast.unparse(test).startswith(f"{name} is ") for test in tests)


def is_an_activation(site: Site, node: ast.expr, line: int, depth: int = 0) -> bool:
    if isinstance(node, ast.Compare) or depth > _MAX_DEPTH or getattr(node, "attr", "") in DESCRIBES:
        return False
    if isinstance(node, ast.Name):
        source = assigned(site, node.id, line)
        return source is not None and is_an_activation(site, source, source.lineno, depth + 1)
    if isinstance(node, ast.Call) and site.modules(node):
        return True
    if getattr(getattr(node, "func", None), "attr", "") in ("detach", "argmax", "long", "bool"):
        return False
    children = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))
    return any(is_an_activation(site, child, line, depth) for child in children)


def _is_used(site: Site, name: str, way: list[ast.stmt]) -> bool:
    """For more than its shape, and before it is overwritten."""
    for statement in way:
        for node in ast.walk(statement):
            user = site.scope.parents.get(node)
            describes = getattr(user, "attr", "") in DESCRIBES or isinstance(user, ast.Compare)
            is_a_model = isinstance(user, ast.Call) and ast.unparse(user.func).endswith(("_like", "len"))
            if isinstance(node, ast.Name) and name in loaded(node) and not (describes or is_a_model):
                return True
        if isinstance(statement, ast.AugAssign) and name in stored(statement):
            continue
        if name in stored(statement):
            return False
    return False
