"""The file in a model's folder of which transformers runs a copy, from a stand-in job's memory to the patch."""

import sys
import time
from types import SimpleNamespace

import pytest

from hangdoc.collect.capture.methods import add_methods
from hangdoc.collect.frameworks.pytorch.module_tree import ModelReading
from hangdoc.collect.memory.heap import open_heap
from hangdoc.collect.source.library import SourceLibrary
from hangdoc.collect.stacks import pyspy
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.fixes.config.packages import kept_outside
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.evidence.config import Config
from hangdoc.evidence.snapshot import Rank, Snapshot
from hangdoc.evidence.zero3 import Model
from hangdoc.supervise.output.patch.from_edits import make_patch
from tests.support.fixes import PATCH, apply_patch
from tests.support.jobs import started

pytestmark = [pytest.mark.live, pytest.mark.light]

COPY = "cache/transformers_modules/tiny/modeling.py"
CODE = "class Net:\n    def forward(self, x):\n        return x\n"
JOB = """
import sys
from cache.transformers_modules.tiny.modeling import Net

class Config:
    pass

model = Net()
model.config = Config()
model.config._name_or_path = sys.argv[1]
print(id(model), "ready", flush=True)
sys.stdin.read()
"""


def fix_for(folder, named, files):
    """An edit of the copy as hangdoc offers it, and the snapshot of a job whose config has `named`."""
    for name, text in {COPY: CODE, "job.py": JOB, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    library = SourceLibrary(lambda _: True)
    with started([sys.executable, "job.py", named], folder) as job:
        job.wait_for("ready")
        rank = Rank("0", python=pyspy.dump(job.pid).python, config=Config(str(folder)))
        reader = SimpleNamespace(pid=job.pid, rank=rank, started=time.time(), absolute=lambda file: str(folder / file))
        reader.heap = lambda: open_heap(job.pid, rank.python)
        add_methods(reader, ModelReading("net", Model([]), {}, {"Net": int(job.log.split()[0])}), library)
    snapshot = Snapshot([rank], sources=library.kept({str(folder / COPY)}))
    (fix,) = kept_outside(Case(snapshot), [Fix("", "", "", [Edit(str(folder / COPY), 3, 0, ["        x += 1"])])])
    return fix, snapshot


def test_patch_is_written_against_the_models_folder(tmp_path):
    fix, snapshot = fix_for(tmp_path, "tiny", {"tiny/modeling.py": CODE})
    original = tmp_path / "tiny" / "modeling.py"
    assert snapshot.sources[str(tmp_path / COPY)].original == str(original)
    (tmp_path / PATCH).write_bytes(make_patch(fix.edits, snapshot, is_live=True).diff)
    apply_patch(tmp_path)
    assert original.read_text() == CODE.replace("return", "x += 1\n        return")
    assert (tmp_path / COPY).read_text() == CODE
    assert "is not as it was" in make_patch(fix.edits, snapshot, is_live=True).refusal


@pytest.mark.parametrize(
    ("named", "files"),
    [("tiny", {"tiny/modeling.py": f"{CODE}# newer\n"}), ("org/tiny", {}), ("", {"modeling.py": CODE})],
    ids=["differs", "from-the-hub", "unnamed"],
)
def test_without_an_equal_file_there_the_edit_is_only_shown(tmp_path, named, files):
    fix, snapshot = fix_for(tmp_path, named, files)
    assert snapshot.sources[str(tmp_path / COPY)].original is None
    assert (fix.edits, fix.example) == ([], ["# Before transformers_modules/tiny/modeling.py:3", "        x += 1"])
