import ast

import pytest

from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.source.index import CodeIndex
from hangdoc.evidence.snapshot import SourceFile


def with_k(source, **options):
    edit = edits.with_keyword(
        CodeIndex({"f.py": SourceFile({1: source})}), "f.py", ast.parse(source).body[0].value, "k", "1", **options
    )
    if edit is None:
        return None
    lines = source.split("\n")
    lines[edit.line - 1 : edit.line - 1 + edit.replaces] = edit.lines
    return ast.unparse(ast.parse("\n".join(lines)))


@pytest.mark.parametrize(
    ("source", "edited"),
    [
        ("f()", "f(k=1)"),
        ("f(\n)", "f(k=1)"),
        ("f(a)", "f(a, k=1)"),
        ("f((a))", "f(a, k=1)"),
        ("f(a,)", "f(a, k=1)"),
        ("f(é, b=(c),\n)", "f(é, b=c, k=1)"),
        ("f(\n    a,\n    b=(c)\n\n)", "f(a, b=c, k=1)"),
        ("f((a,))", "f((a,), k=1)"),
        ("f(a, k=0)", "f(a, k=1)"),
        ("f((x for x in y))", "f((x for x in y), k=1)"),
        ("f(x for x in y)", None),
        ("f(**options)", None),
    ],
)
def test_keyword_goes_into_any_call_or_is_not_offered(source, edited):
    assert with_k(source) == edited


def test_keyword_goes_beside_options_that_are_known_to_lack_it():
    assert with_k("f(**options)", not_in_options=True) == "f(**options, k=1)"
