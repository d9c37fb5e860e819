"""Conditions on a rank's place in the mesh, as the frameworks spell them."""

from __future__ import annotations

import ast

from hangdoc.diagnose.facts.layout import mesh_of, pipeline_of
from hangdoc.diagnose.frameworks.names import COORDINATES, END_STAGES, PLACE_IN_SOURCE
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.source.call_path import Level
from hangdoc.diagnose.source.syntax import called_name, replaced

_MAX_DEPTH = 4


def asks_for_place(test: ast.expr, level: Level, depth: int = 0) -> bool:
    """Itself, or through variables that are set once."""
    for node in ast.walk(test):
        name = called_name(node) if isinstance(node, ast.Call) else getattr(node, "attr", "")
        if name in COORDINATES or name in END_STAGES or PLACE_IN_SOURCE.fullmatch(name):
            return True
        value = level.assigned(node.id) if isinstance(node, ast.Name) and depth < _MAX_DEPTH else None
        if value and _is_plain(value) and asks_for_place(value, level, depth + 1):
            return True
    return False


def _is_plain(value: ast.expr) -> bool:
    """A loader or a model that was made for a place is not the place."""
    return not isinstance(value, ast.Call) or (not any(map(_is_computed, value.args)) and not value.keywords)


def _is_computed(argument: ast.expr) -> bool:
    return not isinstance(argument, ast.Constant)


def at_the_place_of(rank: RankState, test: ast.expr) -> ast.expr:
    """With what each call for a coordinate gives on this rank."""

    def answer(node: ast.expr) -> ast.expr | None:
        found = _answer(rank, node) if isinstance(node, ast.Call) else None
        return None if found is None else ast.Constant(found)

    return replaced(test, answer)


def _answer(rank: RankState, call: ast.Call) -> int | None:
    name, pipeline = called_name(call), pipeline_of(rank)
    if name in END_STAGES:
        return pipeline.index == END_STAGES[name] % pipeline.team.size if pipeline else None
    match call.func, [*call.args, *(keyword.value for keyword in call.keywords)]:
        case ast.Attribute(attr="get_local_rank"), [ast.Constant(value=str(axis_name))]:
            wanted: str | None = axis_name
        case ast.Attribute(attr="get_local_rank", value=ast.Subscript(slice=ast.Constant(value=str(axis_name)))), _:
            wanted = axis_name
        case _:
            wanted = COORDINATES.get(name)
    return next((axis.index for axis in mesh_of(rank).axes if axis.name == wanted), None)
