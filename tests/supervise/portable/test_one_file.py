"""The one file, run for real on a bare Python. These fail when the collector outgrows its stand-in."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from hangdoc.collect.stacks import pyspy
from hangdoc.evidence import fileformat
from hangdoc.evidence.snapshot import Snapshot
from hangdoc.supervise.portable import build, loader, msgspec_standin
from tests.support.jobs import ROOT, SNAPSHOTS, started

RECORDED = [SNAPSHOTS / "speech.json", SNAPSHOTS / "host-baton-zero3.json"]
# The file's own look, without the waits between samples. Then what else the tests ask of its modules.
DRIVER = """
import json, sys, time
time.sleep = lambda seconds: None
file, pid, *recorded = sys.argv[1:]
sys.argv[:] = [file, pid]
try:
    exec(compile(open(file).read(), file, "exec"), {"__name__": "__main__"})
except SystemExit as end:
    assert end.code == 0
from hangdoc.evidence import fileformat
for name in recorded:
    sys.stdout.buffer.write(fileformat.encode(fileformat.decode(open(name, "rb").read())))
print(json.dumps([module.__file__ for name, module in sys.modules.items() if name.startswith("hangdoc.")]))
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Packing py-spy would double the time. The live tests do that, and here the file finds one on PATH."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "_py_spy", lambda: b"no program")
        (path := tmp_path_factory.mktemp("portable") / "one.py").write_bytes(build.build())
    return path


@pytest.fixture(scope="module")
def output(file):
    # Under Yama, it must let a process that is not its ancestor read it.
    script = "import ctypes\nctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)\n"
    (file.parent / "idle.py").write_text(f"{script}print('ready', flush=True)\ninput()\n")
    (file.parent / "sft.yaml").write_text("{max_steps: 5}")
    with started([sys.executable, "-S", "idle.py", "sft.yaml"], file.parent) as job:
        job.wait_for("ready")
        env = {"PATH": os.path.dirname(pyspy.executable()), "HANGDOC_DEBUG": "1"}
        command = [sys.executable, "-I", "-S", "-c", DRIVER, file, str(job.pid), *RECORDED]
        done = subprocess.run(command, env=env, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.splitlines()


def test_it_takes_a_snapshot_with_the_standard_library_alone(output, file):
    snapshot = fileformat.decode(output[0])
    assert snapshot.ranks[0].source == "py-spy"
    assert snapshot.ranks[0].config.trainer.settings["max_steps"].value == 5
    assert "input()" in snapshot.sources[str(file.parent / "idle.py")].blocks.values()


def test_snapshots_come_through_the_stand_in_unchanged(output):
    assert list(map(fileformat.decode, output[1:-1])) == [fileformat.decode(each.read_bytes()) for each in RECORDED]


def test_code_that_this_look_did_not_reach_needs_no_more_than_the_file_has(output):
    names = {*json.loads(output[-1]), *(path.relative_to(ROOT) for path in ROOT.glob("hangdoc/collect/**/*.py"))}
    for name in (name for name in names if "/remote/" not in str(name)):
        text = (ROOT / name).read_text()
        imported = set(re.findall(r"^ *(?:import (?=[\w.]+(?:$| as |  #))|from (?=\S+ import ))(\w+)", text, re.M))
        assert imported <= {*sys.stdlib_module_names, "msgspec", "hangdoc", "pynvml", "yaml"}, name
        for path in re.findall(r"msgspec\.([\w.]*\w)", text):
            found = msgspec_standin
            for attribute in path.split("."):
                assert (found := getattr(found, attribute, None)), f"{name}: the stand-in lacks msgspec.{path}"


def test_a_snapshot_has_only_types_that_the_stand_in_writes():
    known = "Struct List Dict Set FrozenSet Tuple VarTuple Union Literal Str Int Float Bool None"
    waiting, seen = [msgspec.inspect.type_info(Snapshot)], set()
    for kind in waiting:
        assert type(kind).__name__.removesuffix("Type") in known.split(), kind
        if id(kind) not in seen:
            seen.add(id(kind))
            waiting += [each.type for each in getattr(kind, "fields", ())]
            waiting += [*getattr(kind, "types", ()), *getattr(kind, "item_types", ())]
            waiting += [getattr(kind, part) for part in ("item_type", "key_type", "value_type") if hasattr(kind, part)]


def test_it_brings_what_reads_a_gpu(file):
    packed = file.read_bytes().rpartition(b"Copy it again.\n")[2].removesuffix(b'""")\n')
    assert loader.unpacked(b"\n" + packed)["pynvml.py"] == Path(importlib.util.find_spec("pynvml").origin).read_bytes()


def test_a_bad_copy_says_so(file):
    data = file.read_bytes()
    for copy, told in ((data[:20_000], b"was cut short"), (data[:20_000] + data[-9_000:], b"is damaged")):
        done = subprocess.run([sys.executable, "-I", "-S", "-"], input=copy, capture_output=True)
        assert done.returncode and told in done.stderr and len(done.stderr) < 400, done.stderr[:1000]


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        ("[1", list[int]),
        ("[true]", list[int]),
        ('"a"', list[str]),
        ("[1]", tuple[int, int]),
        ('{"a":1}', dict[int, int]),
    ],
)
def test_the_stand_in_refuses_what_msgspec_does(data, kind):
    for module in (msgspec, msgspec_standin):
        with pytest.raises(module.MsgspecError):
            module.json.decode(data, type=kind)
