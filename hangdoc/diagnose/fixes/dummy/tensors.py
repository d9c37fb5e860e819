"""Whether an expression is a tensor, and not a list or an output object, by its value or by how the code treats it."""

from __future__ import annotations

import ast

from hangdoc.diagnose.fixes.dummy.site import Site

# Attributes that say something about a tensor and carry none of its gradient.
DESCRIBES = {"shape", "size", "dim", "ndim", "dtype", "device", "numel", "new_zeros", "new_ones", "new_full"}
_KEEPS_A_TENSOR = {"to", "float", "half", "clone", "contiguous", "view", "reshape", "flatten", "unflatten", "squeeze"}
_KEEPS_A_TENSOR |= {"unsqueeze", "transpose", "permute", "expand", "mean", "sum", "masked_scatter", "masked_fill"}
_KEEPS_A_TENSOR |= {"index_add", "index_put", "index_copy", "scatter", "type_as", "view_as", "sigmoid", "tanh"}
_MAKES_A_TENSOR = {"cat", "concat", "stack", "where", "pad_sequence", "rearrange", "normalize", "interpolate", "gelu"}
_RETURNS_SEVERAL = {"LSTM", "GRU", "RNN", "MultiheadAttention"}
_MAX_DEPTH = 8
_THE_END = 10**9


def is_a_tensor(site: Site, node: ast.expr, line: int, depth: int = 0) -> bool:
    """As it is just before that line."""
    if depth > _MAX_DEPTH:
        return False
    if treats_as_a_tensor(site.scope.parents.get(node), node):
        return True
    match node:
        case ast.Name(id=name):
            if values := site.values(node, line):
                return all(value.kind == "tensor" for value in values)
            uses = (use for use in site.scope.nodes(ast.Name) if use.id == name)
            if (source := assigned(site, name, line)) and is_a_tensor(site, source, source.lineno, depth + 1):
                return True
            if source is None and _is_passed_through_a_module(site, name, depth):
                return True
            later = (store.lineno for store in site.scope.stores(name) if store.lineno >= line)
            first, last = source.lineno if source else 0, min(later, default=_THE_END)
            return any(first < use.lineno <= last and treats_as_a_tensor(site.scope.parents[use], use) for use in uses)
        case ast.BinOp(left=left, right=right):
            return any(is_a_tensor(site, side, line, depth + 1) for side in (left, right))
        case ast.Subscript(value=base, slice=index):
            of_layers = getattr(base, "attr", "") == "hidden_states"
            return of_layers or isinstance(index, ast.Tuple) or is_a_tensor(site, base, line, depth + 1)
        case ast.Attribute(attr=name):
            return name in ("last_hidden_state", "logits")
        case ast.Call() if site.modules(node):
            return _returns_a_tensor(site, node, depth)
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
            return name in _KEEPS_A_TENSOR | _MAKES_A_TENSOR
    return False


def _is_passed_through_a_module(site: Site, name: str, depth: int) -> bool:
    """As in `hidden = layer(hidden)`."""
    call = assigned(site, name, _THE_END)
    if not isinstance(call, ast.Call) or name not in map(ast.unparse, call.args[:1]):
        return False
    return bool(site.modules(call)) and _returns_a_tensor(site, call, depth)


def assigned(site: Site, name: str, line: int) -> ast.expr | None:
    """What the name was last given, as a whole."""
    for store in [each for each in site.scope.stores(name) if each.lineno < line][-1:]:
        if isinstance(statement := site.scope.parents[store], ast.Assign | ast.AnnAssign):
            return statement.value
    return None


def treats_as_a_tensor(user: ast.AST | None, node: ast.expr) -> bool:
    match user:
        case ast.Attribute(attr=name):
            return name in DESCRIBES | _KEEPS_A_TENSOR
        case ast.Subscript(slice=index):
            return user.value is node and isinstance(index, ast.Tuple)
        case ast.BinOp(left=left, right=right):
            return not any(isinstance(side, ast.List | ast.Tuple) for side in (left, right))
        case ast.keyword(arg=name):
            return name == "inputs_embeds"
    return isinstance(user, ast.AugAssign)


def _returns_a_tensor(site: Site, call: ast.Call, depth: int) -> bool:
    if inner := site.inside(call):
        results = [node.value for node in inner.scope.nodes(ast.Return)]
        return any(each and is_a_tensor(inner, each, each.lineno, depth + 1) for each in results)
    tree, module = site.model.tree, site.modules(call)[0]
    kind = tree.modules[module].type
    return (
        kind == "Sequential" or kind.startswith("Transformer") or (tree.is_tip(module) and kind not in _RETURNS_SEVERAL)
    )
