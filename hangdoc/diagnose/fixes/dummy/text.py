"""A branch that embeds the text itself, where text alone is embedded later, inside the language model.

To ZeRO-3 that is another order. So the rank without the input embeds its text at the same place, and hands that on.
"""

from __future__ import annotations

import ast

from hangdoc.diagnose.fixes.dummy.flat import note, noted
from hangdoc.diagnose.fixes.dummy.forks import Arm, Fork
from hangdoc.diagnose.fixes.dummy.runs import token_ids
from hangdoc.diagnose.fixes.dummy.site import CannotWrite, written
from hangdoc.diagnose.fixes.dummy.slices import TEXT
from hangdoc.diagnose.source.syntax import loaded, parsed, replaced, stored


def embedding(fork: Fork, calls: list[ast.Call]) -> str:
    """As often as the arm does it: once, or in its loop once for each sample."""
    tokens, callee = _tokens(fork), written(calls[0].func)[0]
    if all(note(call).in_a_loop for call in calls):
        return f"torch.stack([{callee}(row) for row in {tokens}])"
    if calls[1:]:
        raise CannotWrite
    return f"{callee}({tokens})"


def _tokens(fork: Fork) -> str:
    if (tokens := token_ids(fork.site, fork.line)) is None:
        raise CannotWrite
    return tokens


def handed_on(fork: Fork, full: Arm, bare: Arm) -> list[ast.stmt]:
    """What the arm without the input does instead of its own statements."""
    tokens = ast.unparse(parsed(_tokens(fork)))
    last = full.statements[-1]

    def with_the_embeddings(node: ast.expr) -> ast.expr | None:
        if note(node).embeds_text:
            return parsed(TEXT)
        if isinstance(node, ast.Call) and note(node).modules and (made := _by_keyword(node, tokens)):
            return made
        if isinstance(node, ast.Tuple) and isinstance(last, ast.Return) and isinstance(last.value, ast.Tuple):
            return _by_position(node, last.value, tokens)
        return None

    made = [replaced(noted(fork.site, statement), with_the_embeddings) for statement in bare.statements]
    if TEXT in loaded(*made):
        return made
    onward = loaded(*fork.site.onward(fork.statement))
    names = [name for name in stored(*full.statements) & onward if "embed" in name]
    if fork.leaves_early or len(names) != 1:
        raise CannotWrite
    kept = [each for each in made if not isinstance(each, ast.Pass) and names[0] not in stored(each)]
    return kept + ast.parse(f"{names[0]} = {TEXT}" + f"\n{tokens} = None" * (tokens in stored(*full.statements))).body


def _by_keyword(call: ast.Call, tokens: str) -> ast.Call | None:
    given = [each for each in call.keywords if each.arg == "input_ids" and ast.unparse(each.value) == tokens]
    if not given and [ast.unparse(each) for each in call.args] != [tokens]:
        return None
    others = [each for each in call.keywords if each not in given and each.arg != "inputs_embeds"]
    return ast.Call(call.func, call.args if given else [], [ast.keyword("inputs_embeds", parsed(TEXT)), *others])


def _by_position(bare: ast.Tuple, full: ast.Tuple, tokens: str) -> ast.Tuple | None:
    """LLaVA's `return input_ids, ..., None` against its `return None, ..., inputs_embeds`."""
    if len(bare.elts) != len(full.elts):
        return None
    made = []
    for ours, theirs in zip(bare.elts, full.elts, strict=True):
        pair = ast.unparse(ours), ast.unparse(theirs)
        is_embedded = "embed" in pair[1] and (pair[0] == "None" or "embed" in pair[0])
        made.append(theirs if pair == (tokens, "None") else parsed(TEXT) if is_embedded else ours)
    return ast.Tuple(made, ast.Load()) if TEXT in loaded(*made) else None
