"""The outline of a model and of a batch. It calls no method of a tensor, and none that the job wrote."""

from __future__ import annotations

import inspect
import sys
from collections import UserDict
from collections.abc import Iterator
from typing import Any

from .wire import WRAPPED

_MOST_ITEMS = 24
_DEPTH = 2


def modules(root: Any) -> tuple[dict[int, int], list[str]]:
    """The index of each by its id(), and one description for each index."""
    index: dict[int, int] = {}
    described: list[str] = []

    def visit(module: Any, name: str, parent: int) -> None:
        own = index[id(module)] = len(described)
        children = vars(module)["_modules"]
        wrapped = [children[key] for key in WRAPPED if key in children]
        if wrapped:
            visit(wrapped[0], name, parent)
            return
        kind = type(module).__name__
        if any(base.__name__ == "FSDPModule" for base in type(module).__mro__):
            kind = kind[len("FSDP") :]
        code = _forward_code(module) if children else None
        place = f"{code.co_firstlineno}:{code.co_filename}" if code else ""
        described.append(f"{parent} {kind} {name.replace(' ', '_')} {place}")
        for key, child in children.items():
            if child is not None and id(child) not in index:
                visit(child, key, own)

    visit(root, "", -1)
    return index, described


def _forward_code(module: Any) -> Any:
    forward = inspect.getattr_static(type(module), "forward", None)
    return getattr(inspect.unwrap(forward), "__code__", None) if inspect.isfunction(forward) else None


def parameter_names(root: Any) -> tuple[str, ...]:
    while wrapped := [vars(root)["_modules"][key] for key in WRAPPED if key in vars(root)["_modules"]]:
        root = wrapped[0]
    code = _forward_code(root)
    return code.co_varnames[1 : code.co_argcount] if code else ()


def batch(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """A line for each argument and for what it holds: depth, key, kind and shape. Never a number or a string's text."""
    positional = {names[at] if at < len(names) else str(at): value for at, value in enumerate(args)}
    return "".join(_lines({**positional, **kwargs}, 0)) + "."


def _lines(items: dict[Any, Any], depth: int) -> Iterator[str]:
    torch = sys.modules["torch"]
    for key, value in list(dict.items(items))[:_MOST_ITEMS]:
        if type(key) is not str or not key.isidentifier():
            continue
        kind = type(value)
        if issubclass(kind, UserDict):
            value, kind = vars(value).get("data", {}), dict
        if kind is torch.Tensor:
            yield f"{depth} {key} tensor {value.dtype} {' '.join(map(str, value.shape))}\n"
        elif issubclass(kind, dict):
            opens = depth < _DEPTH and dict.__len__(value) <= _MOST_ITEMS
            yield f"{depth} {key} {'mapping' if opens else 'closed'} {dict.__len__(value)}\n"
            yield from _lines(value, depth + 1) if opens else ()
        elif kind in (list, tuple):
            yield f"{depth} {key} sequence {len(value)}\n"
        else:
            yield f"{depth} {key} {'none' if value is None else 'object'} {kind.__name__}\n"
