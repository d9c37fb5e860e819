"""The reader of another process's objects, against every CPython that it claims to know."""

import json
import random
import sys
from contextlib import contextmanager

import pytest

from hangdoc.collect.memory.heap import BadRead, open_heap
from hangdoc.collect.memory.interpreter import Modules, module_globals
from hangdoc.collect.source.masking import Vocabulary
from hangdoc.collect.source.values import ValueReader
from hangdoc.collect.stacks import pyspy
from hangdoc.diagnose.source.evaluate import show
from tests.support import machine
from tests.support.jobs import started

TARGET = """
import collections, functools, os, sys

class Plain:
    def __init__(self):
        self.a, self.b = 1, "word"

class Slotted:
    __slots__ = ("a", "b")

def decorated(function):
    return functools.wraps(function)(lambda: function())

@decorated
def method():
    pass

inline, materialised, crowded, emptied, reordered, slotted = Plain(), Plain(), Plain(), Plain(), Plain(), Slotted()
vars(materialised)
for number in range(300):
    setattr(crowded, f"field{number}", number)
del emptied.a
reordered.__dict__ = {"b": "word", "a": 1}
slotted.a = 1
numbers = {"a": -5, "b": 2**40, 3: 4}
ordered = collections.OrderedDict(a=0.25, b=True)
wrapped = collections.UserDict(a=None)
named = collections.namedtuple("Pair", "a b")(1, [])
big = {str(number): number for number in range(70000)}
texts = ["ascii", "caf\\xe9", "\\u03b2eta", "\\U0001f600", type("Text", (str,), {})("subclass")]
huge, unique = 10**40, {1, 2, 3}
os.environ["RANK"] = "7"
print("ready", flush=True)
sys.stdin.read()
"""


@contextmanager
def reading(python, source, folder):
    (folder / "target.py").write_text(source)
    with started([python, "target.py"], folder) as job:
        job.wait_for("ready", seconds=120)
        dump = pyspy.dump(job.pid)
        with open_heap(job.pid, dump.python) as heap:
            modules = Modules(heap, dump.interpreter)
            yield heap, modules, module_globals(heap, modules.find("__main__"), "target.py")


@pytest.fixture(scope="module", params=machine.JOB_PYTHONS)
def target(request, tmp_path_factory):
    with reading(machine.python(request.param), TARGET, tmp_path_factory.mktemp("target")) as found:
        yield found


def values(heap, addresses):
    return ValueReader(heap, Vocabulary({"a", "b", "field299"}, {"word"}), {}).variables(addresses, 2)


@pytest.mark.parametrize(
    ("name", "items"),
    [
        ("inline", {"a": "1", "b": "'word'"}),
        ("materialised", {"a": "1", "b": "'word'"}),
        ("crowded", {"a": "1", "b": "'word'", "field299": "299"}),
        ("emptied", {"b": "'word'"}),
        ("reordered", {"a": "1", "b": "'word'"}),
        ("slotted", {"a": "1"}),
        ("numbers", {"a": "-5", "b": str(2**40)}),
        ("ordered", {"a": "0.25", "b": "True"}),
        ("wrapped", {"a": "None"}),
        ("named", {"0": "1", "1": "list of 0", "a": "1", "b": "list of 0"}),
    ],
)
def test_attributes_and_keys(target, name, items):
    heap, _, variables = target
    found = values(heap, {name: variables[name]})[name]
    assert {key: show(value) for key, value in found.items.items()} == items


def test_sizes_texts_and_functions(target):
    heap, modules, variables = target
    assert heap.integer(heap.mapping(variables["big"])["69999"]) == 69999
    assert heap.length(variables["unique"]) == 3
    assert [heap.text(text) for text in heap.sequence(variables["texts"])] == [
        "ascii",
        "café",
        "βeta",
        "😀",
        "subclass",
    ]
    file, line = heap.function_place(variables["method"])
    assert (file.endswith("target.py"), TARGET.splitlines()[line - 1]) == (True, "@decorated")
    assert modules.environment("RANK", "WORLD_SIZE") == {"RANK": "7"}


def test_what_is_not_allowed_or_too_large_is_left_out(target):
    heap, modules, variables = target
    found = values(heap, {name: variables[name] for name in ("huge", "big", "texts")})
    assert (found["huge"].scalar, found["big"].items) == (None, None)
    assert {text.scalar for text in found["texts"].items.values()} == {None}
    assert module_globals(heap, modules.find("__main__"), "imported.py") == {}


def test_any_address_gives_a_value_or_a_bad_read(target):
    """Memory may be freed between py-spy's read and ours."""
    heap, _, variables = target
    draw = random.Random(0)
    near = [draw.choice(list(variables.values())) + 8 * draw.randint(-400, 400) for _ in range(3000)]
    addresses = {str(number): address for number, address in enumerate([0, -1, 2**63 - 1, *near])}
    assert len(values(heap, addresses)) == len(addresses)
    with pytest.raises(BadRead):
        heap.attributes(variables["inline"] + 8)


@pytest.mark.live
def test_tensor_shapes(tmp_path):
    shapes = [[], [0], [1], [0, 4], [1, 1, 1], [3, 7, 5], [2, 3, 4, 5, 6]]
    source = f"""import sys, torch
for number, shape in enumerate({json.dumps(shapes)}):
    globals()[f"t{{number}}"] = torch.zeros(shape, dtype=torch.bfloat16)
view, weight, wide = torch.arange(24).view(4, 6).t()[1:], torch.nn.Parameter(torch.ones(2)), torch.ones([1] * 7)
print("ready", flush=True); sys.stdin.read()"""
    with reading(sys.executable, source, tmp_path) as (heap, _, variables):
        found = values(heap, variables)
    assert [(found[f"t{number}"].shape, found[f"t{number}"].dtype) for number in range(7)] == [
        (s, "bfloat16") for s in shapes
    ]
    assert (found["view"].shape, found["view"].dtype, found["weight"].shape) == ([5, 4], "int64", [2])
    assert (found["wide"].kind, found["wide"].shape) == ("tensor", None)
