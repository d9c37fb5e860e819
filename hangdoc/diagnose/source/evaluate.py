"""What an expression comes to, given the Values that were read. None always means "not known"."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from hangdoc.diagnose.source.syntax import last_name
from hangdoc.evidence.values import MASK, Value

Lookup = Callable[[str], Value | None]

ABSENT = Value("object", "absent")  # a key that a mapping is known not to have

_PLAIN_TYPES = {"None", "Tensor", "list", "tuple", "dict"}
_ORDERINGS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.BitXor: operator.xor}
_DIVISIONS = {ast.Mod: operator.mod, ast.FloorDiv: operator.floordiv}


def literal(constant: object) -> Value | None:
    match constant:
        case None:
            return Value("none")
        case bool():
            return Value("bool", scalar=constant)
        case int():
            return Value("int", scalar=constant)
        case float():
            return Value("float", scalar=constant)
        case str() if MASK not in constant:
            return Value("str", scalar=constant)
    return None


def evaluate(node: ast.expr, lookup: Lookup) -> Value | None:
    match node:
        case ast.Constant(value=constant):
            return literal(constant)
        case ast.Name(id=name):
            return lookup(name)
        case ast.Attribute(value=base, attr=name):
            return _attribute(evaluate(base, lookup), name)
        case ast.Subscript(value=base, slice=key):
            return item(evaluate(base, lookup), evaluate(key, lookup))
        case ast.Call():
            return _call(node, lookup)
        case ast.IfExp(test=test, body=body, orelse=orelse):
            taken = truth(test, lookup)
            return None if taken is None else evaluate(body if taken else orelse, lookup)
        case ast.Compare() | ast.UnaryOp(op=ast.Not()):
            outcome = truth(node, lookup)
            return None if outcome is None else literal(outcome)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return _calculated(ast.Sub(), 0, integer(evaluate(operand, lookup)))
        case ast.BinOp(left=left, op=op, right=right):
            return _calculated(op, integer(evaluate(left, lookup)), integer(evaluate(right, lookup)))
    return None


def integer(value: Value | None) -> int | None:
    return int(value.scalar) if value and isinstance(value.scalar, int) else None


def rounds(iterated: ast.expr, lookup: Lookup) -> int | None:
    """How often a `for` loop over this goes round."""
    match iterated:
        case ast.Call(func=ast.Name(id="range"), args=[stop]):
            return integer(evaluate(stop, lookup))
        case ast.Call(func=ast.Name(id="enumerate" | "reversed"), args=[inner, *_]):
            return rounds(inner, lookup)
        case ast.Call(func=ast.Name(id="zip"), args=inners):
            known = [count for inner in inners if (count := rounds(inner, lookup)) is not None]
            return min(known, default=None) if len(known) == len(inners) else None
    return _length(evaluate(iterated, lookup))


def _length(value: Value | None) -> int | None:
    return None if value is None else value.shape[0] if value.shape else value.length


def _calculated(op: ast.operator, left: int | None, right: int | None) -> Value | None:
    function: Callable[[int, int], int] | None = (_ARITHMETIC | (_DIVISIONS if right else {})).get(type(op))
    return None if function is None or left is None or right is None else literal(function(left, right))


def truth(node: ast.expr, lookup: Lookup) -> bool | None:
    match node:
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            inner = truth(operand, lookup)
            return None if inner is None else not inner
        case ast.BoolOp(op=op, values=operands):
            deciding = isinstance(op, ast.Or)
            outcomes = {truth(operand, lookup) for operand in operands}
            return deciding if deciding in outcomes else None if None in outcomes else not deciding
        case ast.Compare(
            ops=[ast.In() | ast.NotIn() as op], comparators=[ast.Tuple() | ast.List() | ast.Set() as among]
        ):
            left = evaluate(node.left, lookup)
            equal = {_compare(ast.Eq(), left, evaluate(each, lookup)) for each in among.elts}
            return isinstance(op, ast.In) if True in equal else None if None in equal else isinstance(op, ast.NotIn)
        case ast.Compare(left=ast.Call(func=ast.Name(id="type"), args=[of]), ops=[ast.Is() | ast.Eq()]):
            found = _is_instance(evaluate(of, lookup), node.comparators[0])
            return None if found is None else bool(found.scalar)
        case ast.Compare(left=left, ops=[op], comparators=[right]):
            return _compare(op, evaluate(left, lookup), evaluate(right, lookup))
        case ast.Compare():
            return None
    value = evaluate(node, lookup)
    if value is None or value.kind == "none":
        return None if value is None else False
    size = value.scalar if value.length is None else value.length
    return None if size is None else bool(size)


def _compare(op: ast.cmpop, left: Value | None, right: Value | None) -> bool | None:
    if left is None or right is None or ABSENT in (left, right):
        return None
    outcome = None
    if isinstance(op, ast.In | ast.NotIn):
        found = item(right, left) if right.kind == "mapping" else None
        outcome = None if found is None else found != ABSENT
    elif isinstance(op, ast.Is | ast.IsNot) and right.kind == "none":
        outcome = None if left == Value("object") else left.kind == "none"
    elif isinstance(op, ast.Eq | ast.NotEq):
        if left.scalar is not None and right.scalar is not None:
            outcome = left.scalar == right.scalar
        elif left.kind == right.kind == "str" and (left.scalar is None) != (right.scalar is None):
            outcome = False  # a string that equals a literal of the source would have been kept
    elif type(op) in _ORDERINGS and isinstance(left.scalar, int | float) and isinstance(right.scalar, int | float):
        order: Callable[[Any, Any], bool] = _ORDERINGS[type(op)]
        return order(left.scalar, right.scalar)
    return None if outcome is None else outcome != isinstance(op, ast.NotIn | ast.IsNot | ast.NotEq)


def item(container: Value | None, key: Value | None) -> Value | None:
    if container is None or container.items is None or key is None or key.scalar is None:
        return None
    if container.kind == "mapping":
        return container.items.get(key.scalar, ABSENT) if isinstance(key.scalar, str) else None
    return container.items.get(str(key.scalar)) if container.kind == "sequence" else None


def _attribute(base: Value | None, name: str) -> Value | None:
    if base and base.shape is not None and name == "shape":
        sizes = {str(axis): Value("int", scalar=size) for axis, size in enumerate(base.shape)}
        return Value("sequence", "shape", length=len(sizes), items=sizes)
    if base and base.shape is not None and name == "ndim":
        return literal(len(base.shape))
    return base.items.get(name) if base and base.items else None


def _call(call: ast.Call, lookup: Lookup) -> Value | None:
    arguments = [evaluate(each, lookup) for each in call.args]
    if isinstance(call.func, ast.Name) and call.func.id == "len" and arguments:
        return None if (length := _length(arguments[0])) is None else literal(length)
    if isinstance(call.func, ast.Name) and call.func.id == "isinstance" and len(arguments) == 2:
        return _is_instance(arguments[0], call.args[1])
    if not isinstance(call.func, ast.Attribute) or (base := evaluate(call.func.value, lookup)) is None:
        return None
    method = call.func.attr
    if method in ("get", "pop") and base.kind == "mapping" and arguments:
        found = item(base, arguments[0])
        if found != ABSENT:
            return found
        # A popped key is absent on every rank afterwards.
        return None if method == "pop" else arguments[1] if len(arguments) > 1 else Value("none")
    if base.shape is not None and method == "numel":
        return literal(math.prod(base.shape))
    if method == "dim":
        return _attribute(base, "ndim")
    if base.shape is not None and method == "size" and arguments:
        return item(_attribute(base, "shape"), arguments[0])
    return base if base.kind == "tensor" and method in ("to", "cuda", "contiguous", "detach") else None


def _is_instance(value: Value | None, classes: ast.expr) -> Value | None:
    """Only of the types that a batch is made of, since a Value does not hold base classes."""
    names = {last_name(each) for each in getattr(classes, "elts", [classes])}
    own = value and ("None" if value.kind == "none" else value.type)
    return literal(own in names) if own in _PLAIN_TYPES and names <= _PLAIN_TYPES else None


def operands(node: ast.AST) -> Iterator[ast.expr]:
    """The variables in an expression, each with its attributes and keys: `image`, `batch["image"]`, `self.rate`."""
    match node:
        case ast.Compare(left=ast.Constant() as key, ops=[ast.In() | ast.NotIn()], comparators=[base]):
            yield ast.Subscript(base, key)
        case ast.expr() if is_variable(node):
            yield node
        case ast.Call(func=callee, args=arguments, keywords=keywords):
            for part in (*([callee.value] if isinstance(callee, ast.Attribute) else []), *arguments, *keywords):
                yield from operands(part)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from operands(child)


def is_variable(node: ast.expr) -> bool:
    match node:
        case ast.Name():
            return True
        case ast.Attribute(value=base) | ast.Subscript(value=base, slice=ast.Constant()):
            return is_variable(base)
        case ast.Call(func=ast.Attribute(value=base, attr="get"), args=[ast.Constant(), *_]):
            return is_variable(base)
    return False


def name_of(node: ast.expr) -> str:
    """The `images` of `batch["images"]`, `batch.get("images")` and `batch.images`."""
    match node:
        case ast.Subscript(slice=ast.Constant(value=str(key))) | ast.Call(args=[ast.Constant(value=str(key)), *_]):
            return key
        case ast.Subscript(value=base):
            return name_of(base)
    return last_name(node)


def is_lacking(value: Value | None) -> bool:
    return value is not None and (value.kind == "none" or value == ABSENT or 0 in (value.shape or []))


def show(value: Value) -> str:
    if value == ABSENT:
        return "absent"
    if value.kind == "none":
        return "None"
    if value.scalar is not None:
        return f"{value.scalar:.4g}" if isinstance(value.scalar, float) else repr(value.scalar)
    if value.kind == "tensor":
        return "Tensor" if value.shape is None else f"Tensor{value.shape}"
    if value.length is not None:
        return f"{value.type} of {value.length}"
    return "some other string" if value.kind == "str" else value.type or "not readable"
