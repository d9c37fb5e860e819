"""What a call gives a function's parameters, and a block without its heading."""

import ast

import pytest

from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.source.call_path import Level
from hangdoc.diagnose.source.index import CodeIndex
from hangdoc.evidence.snapshot import SourceFile


@pytest.mark.parametrize(
    ("heading", "call", "variables"),
    [
        ("def log(a, b=2)", "log(1)", {"a": 1, "b": 2}),
        ("def log(a, b=2)", "log(1, *more)", {"a": 1}),
        ("def log(a, *more, sync=0)", "log(1, 2)", {"a": 1, "sync": 0}),
        ("def log(a=1, /, b=2, *, c, d=4)", "log(c=3)", {"a": 1, "b": 2, "c": 3, "d": 4}),
        ("def log(self, a)", "self.log(1)", {"a": 1}),
        ("@classmethod\ndef log(cls, a, b=2)", "self.log(1)", {"a": 1, "b": 2}),
        ("@staticmethod\ndef log(a, b=2)", "self.log(1)", {"a": 1, "b": 2}),
    ],
)
def test_each_argument_reaches_its_own_parameter(heading, call, variables):
    code = CodeIndex({"f.py": SourceFile({1: f"{call}\n{heading}: pass"})})
    top = code.top_level("f.py")
    entered = Level(top, 1, {}, {}).entering(top.calls[0], code)
    assert {name: value.scalar for name, value in entered.variables.items()} == variables


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("if len(x):\n\n    y = f(x)", ["", "y = f(x)"]),
        ("if (\n    len(x)\n):\n    y = f(x)", ["y = f(x)"]),
        ("with lock:\n    y = f(\n  x)", ["y = f(", "  x)"]),
        ("if len(x): y = f(x)", None),
        ('if len(x):\n    y = """\n    """', None),
    ],
)
def test_a_block_gives_way_to_its_body(source, lines):
    code = CodeIndex({"f.py": SourceFile({1: source})})
    edit = edits.unwrapped(code, code.top_level("f.py"), ast.parse(source).body[0])
    assert (edit and (edit.lines, edit.replaces)) == (lines and (lines, source.count("\n") + 1))
