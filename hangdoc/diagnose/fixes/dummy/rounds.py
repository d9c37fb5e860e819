"""A loop over a batch's inputs that calls a module in each round: ranks with fewer go on with dummies."""

from __future__ import annotations

import ast

from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.fixes.dummy.anchors import is_an_activation
from hangdoc.diagnose.fixes.dummy.flat import flattened
from hangdoc.diagnose.fixes.dummy.forks import Arm, Fork
from hangdoc.diagnose.fixes.dummy.runs import dummy_run, on_the_device
from hangdoc.diagnose.fixes.dummy.site import CannotWrite, Site, under, written
from hangdoc.diagnose.fixes.dummy.slices import Slice
from hangdoc.diagnose.fixes.dummy.tensors import is_a_tensor
from hangdoc.diagnose.fixes.dummy.writer import Dummies, join_after, site_of, sum_name, summed, with_torch
from hangdoc.diagnose.model.result import Edit
from hangdoc.diagnose.source.branch import Branch
from hangdoc.diagnose.source.evaluate import is_variable
from hangdoc.diagnose.source.syntax import WAYS_OUT, find, loaded, parsed, stored
from hangdoc.evidence.values import MASK, Value


def dummy_rounds(branch: Branch) -> Dummies | None:
    try:
        return _rounds(branch) if branch.guard.kind == "loop" and branch.hop.owner is not None else None
    except CannotWrite:
        return None


def _rounds(branch: Branch) -> Dummies:
    site, loop = site_of(branch, branch.level), branch.guard.node
    statement = site.scope.statement_of(loop)
    if isinstance(loop, ast.For) and not loop.orelse:
        target, body = loop.target, loop.body
    elif isinstance(loop, ast.ListComp | ast.GeneratorExp) and not loop.generators[1:] and not loop.generators[0].ifs:
        target, body = loop.generators[0].target, [ast.copy_location(ast.Expr(loop.elt), loop)]
    else:
        raise CannotWrite
    # The dummies come behind the whole statement, so no other module may follow the loop within it.
    if find(WAYS_OUT, statement) or site.runs(statement) != site.runs(*body):
        raise CannotWrite
    fork = Fork(site, statement, [], [arm := Arm([parsed("True")], body)])
    sources = dict(_sources(target, branch.guard.test))
    first = written(next(each for each in sources.values() if each))[0]
    if MASK in first or stored(statement) & loaded(*filter(None, sources.values())):
        raise CannotWrite
    given = {name: value for name, source in sources.items() if (value := _element(site, source, fork.line))}
    # Where no element was read, the rank runs its own first one again.
    again = [f"{name} = {written(source)[0]}[0]" for name, source in sources.items() if source and name not in given]
    statements = [*ast.parse("\n".join(again)).body, *flattened(fork, arm, {})]
    try:
        placed, anchor = on_the_device(site, fork.line, None)[0], None
    except CannotWrite:
        placed = anchor = f"{first}[0]"
    run, name = dummy_run(fork, Slice([], []).of(statements, set()), anchor, set(), given), sum_name(site, fork.line)
    before = [
        "# Every rank must run the same modules equally often.",
        f"most_rounds = torch.tensor(len({first}), device={placed}.device)",
        "if torch.distributed.is_initialized():",
        "    torch.distributed.all_reduce(most_rounds, torch.distributed.ReduceOp.MAX)",
    ]
    after = [f"{name} = 0", *under(f"for _ in range(int(most_rounds) - len({first})):", summed(run.lines, name))]
    made = [
        site.before(statement, with_torch(site, before)),
        site.after(statement, after),
        _join(site, statement, name),
    ]
    modules = dict.fromkeys(site.modules_in(*body))
    found = Dummies(edits.merged(made), list(modules), run.made_up, run.guessed)
    found.not_empty = first if any("[0]" in line or "[-1]" in line for edit in made for line in edit.lines) else None
    return found


def _join(site: Site, statement: ast.stmt, name: str) -> Edit:
    """Failing a tensor behind the loop, the last of those that it has gathered in a list."""
    try:
        return join_after(site, statement, name)
    except CannotWrite:
        for node in ast.walk(statement):
            match node:
                case ast.Call(func=ast.Attribute(value=ast.Name(id=kept), attr="append"), args=[output]):
                    if is_an_activation(site, output, output.lineno):
                        break
                case ast.Assign(targets=[ast.Name(id=kept)], value=ast.ListComp(elt=output)):
                    break
        else:
            raise
    if not is_a_tensor(site, output, output.lineno):
        raise CannotWrite
    return site.after(statement, [f"{kept}[-1] = {kept}[-1] + 0 * {name}"])


def _sources(target: ast.expr, source: ast.expr) -> list[tuple[str, ast.expr | None]]:
    """Each of the loop's variables, with the list that it goes through. None for `enumerate`'s number."""
    match target, source:
        case ast.Name(id=name), _ if is_variable(source):
            return [(name, source)]
        case ast.Tuple(elts=[ast.Name(id=number), rest]), ast.Call(func=ast.Name(id="enumerate"), args=[inner]):
            return [(number, None), *_sources(rest, inner)]
        case ast.Tuple(elts=parts), ast.Call(func=ast.Name(id="zip"), args=inners) if len(parts) == len(inners):
            return [each for pair in zip(parts, inners, strict=True) for each in _sources(*pair)]
    raise CannotWrite


def _element(site: Site, source: ast.expr | None, line: int) -> Value | None:
    if source is None:
        return Value("int", scalar=0)
    example = site.example(source, line)
    if example and example.shape:
        return Value("tensor", shape=example.shape[1:], dtype=example.dtype)
    first = (example.items or {}).get("0") if example else None
    return first if first and first.shape is not None else None
