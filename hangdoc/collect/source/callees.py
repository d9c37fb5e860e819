"""Finds, by name alone, where the functions that some code calls are defined. Nothing is imported."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterator, Sequence

_MAX_FILES = 32
_MAX_DEFINITIONS = 24
Function = ast.FunctionDef | ast.AsyncFunctionDef


def used_by(statements: Sequence[ast.stmt]) -> set[str]:
    """Names and attributes, since a property is used without a call."""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    return {node.id for node in nodes if isinstance(node, ast.Name)} | {
        node.attr for node in nodes if isinstance(node, ast.Attribute)
    }


def imported_files(file: str, tree: ast.Module, wanted: set[str]) -> list[str]:
    """Where the modules that give these names would be, if they are the user's: beside the file, or above it."""
    modules: list[str] = []
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [alias.name for alias in node.names if (alias.asname or alias.name) in wanted]
            source = getattr(node, "module", None)
            modules += [source, *(f"{source}.{name}" for name in names)] if source and names else names
    folder = os.path.dirname(file)
    paths = [f"{module.replace('.', '/')}.py" for module in dict.fromkeys(modules) if not _is_a_library(module)]
    beside = [os.path.join(folder, path) for path in paths]
    above = [os.path.join(os.path.dirname(folder), path) for path in paths if "/" in path]
    return (beside + above)[:_MAX_FILES]


def _is_a_library(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names | {"torch", "deepspeed", "transformers", "numpy"}


def definitions(tree: ast.Module | None, wanted: set[str], line: int) -> list[ast.stmt]:
    """Functions of these names. Of the class around `line` also the methods, and __init__, which sets its flags."""
    return list(_definitions(tree, wanted, line))[:_MAX_DEFINITIONS]


def _definitions(tree: ast.Module | None, wanted: set[str], line: int) -> Iterator[ast.stmt]:
    for node in tree.body if tree else []:
        if isinstance(node, Function) and node.name in wanted:
            yield node
        elif isinstance(node, ast.ClassDef) and node.lineno <= line <= (node.end_lineno or 0):
            methods = (method for method in node.body if isinstance(method, Function))
            yield from (method for method in methods if method.name in wanted or method.name == "__init__")
