"""Of an arm's statements, those that its module calls need. What puts their outputs into the text is left out."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator

from hangdoc.diagnose.fixes.dummy.flat import Note, note, runs_in, with_note
from hangdoc.diagnose.fixes.dummy.site import CannotWrite
from hangdoc.diagnose.fixes.dummy.tensors import DESCRIBES
from hangdoc.diagnose.source.syntax import WAYS_OUT, find, loaded, parsed, stored

TEXT = "own_embeds"
GROWS = ("append", "extend")
JOIN = "<join>"  # stands for the sum that goes into the loss, until that has a name


def _output(output: ast.expr) -> ast.stmt:
    return ast.AugAssign(ast.Name(JOIN, ast.Store()), ast.Add(), _summed(output))


class Slice:
    """`left_out` are calls that the rank makes anyway. `onward` is what follows the arm, and may take outputs apart."""

    def __init__(self, left_out: list[ast.Call], onward: list[ast.stmt], embedding: str | None = None) -> None:
        self._left_out, self._onward, self._embedding = left_out, onward, embedding
        self._outputs: dict[ast.stmt, list[ast.expr]] = {}
        self._after: dict[ast.stmt, list[ast.expr]] = {}
        self._held: dict[str, ast.expr] = {}  # variables with an output that nothing has taken yet
        self._held_at: dict[str, ast.stmt] = {}
        self._seen_parameters: set[str] = set()
        self._embeds_at: ast.stmt | None = None

    def of(self, statements: list[ast.stmt], exported: set[str]) -> list[ast.stmt]:
        self._follow(statements)
        last: list[ast.stmt] = [_output(self._as_taken_later(*each)) for each in self._held.items()]
        if self._embedding:
            self._embeds_at = next(each for each in statements if any(note(call).embeds_text for call in runs_in(each)))
        made = self._needed(statements, loaded(*last) | exported) + last
        if [note(call) for call in runs_in(*made)] != [note(call) for call in self._wanted(*statements)]:
            raise CannotWrite
        return made

    def _wanted(self, *trees: ast.AST) -> list[ast.Call]:
        calls = (call for call in runs_in(*trees) if call not in self._left_out)
        return [call for call in calls if not (self._embedding and note(call).embeds_text)]

    def _follow(self, statements: list[ast.stmt]) -> None:
        """Finds where each output is last seen whole."""
        for statement in statements:
            if isinstance(statement, ast.If | ast.For | ast.With) and self._wanted(statement):
                if self._wanted(getattr(statement, "test", ast.Pass()), getattr(statement, "iter", ast.Pass())):
                    raise CannotWrite
                before = dict(self._held)
                self._follow(statement.body)
                if not isinstance(statement, ast.With):
                    in_the_body, self._held = self._held, dict(before)
                    self._follow(statement.orelse)
                    self._rejoin(before, [(statement.body, in_the_body), (statement.orelse, self._held)])
                continue
            results: list[ast.expr] = list(self._results(statement))
            if self._wanted(*find((ast.ListComp, ast.Lambda), statement)):
                results = [each for each in find(ast.ListComp, statement) if runs_in(each)]
            for name in loaded(*results):
                self._held.pop(name, None)
            match statement:
                case ast.Assign(targets=[ast.Name(id=name) | ast.Tuple(elts=[ast.Name(id=name), *_])], value=value) if (
                    results == [value] and not note(value).is_a_parameter
                ):
                    # As in an `elif` made flat.
                    if name in self._held and (earlier := self._held_at[name]) in statements:
                        self._after.setdefault(earlier, []).append(self._as_taken_later(name, self._held[name]))
                    self._held[name], self._held_at[name], results = value, statement, []
            self._outputs[statement] = [*results, *self._parameters(statement)]

    def _rejoin(self, before: dict[str, ast.expr], arms: list[tuple[list[ast.stmt], dict[str, ast.expr]]]) -> None:
        """An output that only one arm makes, or one round of a loop, is taken there."""
        self._held = {}
        for statements, held in arms:
            for name, source in held.items():
                if name in before or all(name in other for _, other in arms):
                    self._held[name] = source
                else:
                    self._after.setdefault(statements[-1], []).append(_whole_output(name, source))

    def _results(self, node: ast.AST) -> Iterator[ast.expr]:
        """The largest expressions in `node` that are a module's output, or a field of one."""
        if isinstance(node, ast.expr) and self._is_a_result(node):
            yield node
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            for child in (*([] if node.func.attr in DESCRIBES else [node.func.value]), *node.args, *node.keywords):
                yield from self._results(child)
        elif not (isinstance(node, ast.Attribute) and node.attr in DESCRIBES) and not isinstance(node, ast.Assert):
            for child in ast.iter_child_nodes(node):
                yield from self._results(child)

    def _is_a_result(self, node: ast.expr) -> bool:
        match node:
            case ast.Call():
                return self._wanted(node)[-1:] == [node]
            case ast.Name(id=name, ctx=ast.Load()):
                return name in self._held
            case ast.Attribute(value=base, attr=name):
                return name not in DESCRIBES and not note(base).is_a_tensor and self._is_a_result(base)
            case ast.Subscript(value=base, slice=index) if not note(base).is_a_tensor:
                return not isinstance(index, ast.Tuple) and loaded(index) <= {"self"} and self._is_a_result(base)
        return False

    def _parameters(self, statement: ast.stmt) -> Iterator[ast.expr]:
        """A weight that is used without a module, such as LLaVA's `image_newline`, needs its gradient too."""
        for node in ast.walk(statement):
            for text in [ast.unparse(node)] if note(node).is_a_parameter else note(node).parameters:
                if text not in self._seen_parameters:
                    self._seen_parameters.add(text)
                    yield with_note(parsed(text), Note(is_a_parameter=True))

    def _as_taken_later(self, name: str, source: ast.expr) -> ast.expr:
        whole = _whole_output(name, source)
        uses = (each for statement in self._onward for each in self._results(statement) if not runs_in(each))
        return whole if note(source).is_a_tensor else next((each for each in uses if name in loaded(each)), whole)

    def _needed(self, statements: list[ast.stmt], needed: set[str]) -> list[ast.stmt]:
        """Goes backward, and leaves in `needed` what must be there before them."""
        kept: list[ast.stmt] = []
        for statement in reversed(statements):
            needed |= _read(*(after := self._after.get(statement, [])))
            made = [*self._kept(statement, needed), *(_output(each) for each in after)]
            if statement is self._embeds_at:
                comes_last = self._wanted(statement) and not self._embeds_first(statement)
                made.insert(len(made) if comes_last else 0, ast.parse(f"{TEXT} = {self._embedding}").body[0])
            kept[:0] = made
        return kept

    def _embeds_first(self, statement: ast.stmt) -> bool:
        kinds = [note(call).embeds_text for call in runs_in(statement) if call not in self._left_out]
        if sorted(kinds) not in (kinds, kinds[::-1]):
            raise CannotWrite
        return kinds[0]

    def _kept(self, statement: ast.stmt, needed: set[str]) -> list[ast.stmt]:
        outputs = self._outputs.get(statement, [])
        defines = _defined(statement)
        if isinstance(statement, ast.If | ast.For | ast.With) and (self._wanted(statement) or defines & needed):
            made = self._block(statement, needed)
            return [*(_output(each) for each in outputs if note(each).is_a_parameter), made]
        if hasattr(statement, "body") and self._wanted(statement):
            raise CannotWrite
        if not defines & needed:
            needed |= _read(*outputs)
            return [_output(each) for each in outputs]
        return [self._whole(statement, needed)]

    def _whole(self, statement: ast.stmt, needed: set[str]) -> ast.stmt:
        made = copy.deepcopy(statement)
        calls = runs_in(statement)
        if self._embedding and isinstance(made, ast.Assign) and calls == [getattr(statement, "value", None)]:
            made.value = parsed(TEXT) if note(calls[0]).embeds_text else made.value
        elif calls != self._wanted(statement):
            raise CannotWrite
        if isinstance(made, ast.Assign) and isinstance(made.targets[0], ast.Subscript | ast.Attribute):
            raise CannotWrite  # it would write into the rank's real data
        if isinstance(made, ast.AugAssign) and isinstance(made.target, ast.Name):
            made = ast.Assign([made.target], ast.BinOp(parsed(made.target.id), made.op, made.value))
        needed -= stored(made)
        needed |= _read(made)
        return made

    def _block(self, statement: ast.If | ast.For | ast.With, needed: set[str]) -> ast.stmt:
        if find(WAYS_OUT, statement):
            raise CannotWrite
        made, after = copy.copy(statement), set(needed)
        if isinstance(statement, ast.For):  # a round may need what the one before made
            self._needed(statement.body, needed)
            needed |= after
        made.body = self._needed(statement.body, needed) or [ast.Pass()]
        if not isinstance(made, ast.With):
            made.orelse = self._needed(made.orelse, after)
            needed |= after
        if isinstance(made, ast.For):
            needed -= stored(made.target)
        needed |= _read(*(child for child in ast.iter_child_nodes(made) if not isinstance(child, ast.stmt)))
        return made


def _whole_output(name: str, source: ast.expr) -> ast.expr:
    return with_note(parsed(name), Note(is_a_tensor=note(source).is_a_tensor))


def bound_in(*trees: ast.AST) -> set[str]:
    """The variables of comprehensions."""
    return stored(*(node.target for node in find(ast.comprehension, *trees)))


def _read(*trees: ast.AST) -> set[str]:
    return loaded(*trees) - bound_in(*trees)


def _defined(statement: ast.stmt) -> set[str]:
    """Names that it assigns, or whose object it fills."""
    found = set()
    for node in ast.walk(statement):
        match node:
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=method))) if method in GROWS:
                found.add(name)
            case ast.Assign(targets=[ast.Subscript(value=ast.Name(id=name))]):
                found.add(name)
            case ast.Assign(targets=targets):
                found |= stored(*targets)
            case ast.AugAssign(target=target) | ast.AnnAssign(target=target):
                found |= stored(target)
    return found


def _summed(output: ast.expr) -> ast.expr:
    """A mean, since a sum can overflow in half precision. Going through a tensor's rows does no harm."""
    mean = ast.Call(ast.Attribute(output, "mean", ast.Load()), [], [])
    if note(output).is_a_tensor or note(output).is_a_parameter:
        return mean
    each = parsed("sum(part.mean() for part in _)")
    assert isinstance(each, ast.Call) and isinstance(each.args[0], ast.GeneratorExp)
    each.args[0].generators[0].iter = output
    return each
