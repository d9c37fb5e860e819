"""The import contracts in pyproject.toml notice each kind of violation."""

import re
import shutil
import subprocess

from tests.support.jobs import BIN, ROOT

PLANTED = {
    "diagnose/core/graph": "hangdoc.diagnose.frameworks.pytorch",
    "diagnose/model/ops": "hangdoc.diagnose.facts.case",
    "diagnose/facts/motion": "hangdoc.diagnose.signatures.unknown",
    "diagnose/frameworks/lightning": "hangdoc.diagnose.frameworks.pytorch",
    "diagnose/signatures/rank_stopped": "hangdoc.diagnose.signatures.busy_rank",
    "diagnose/source/index": "subprocess",
    "diagnose/facts/work": "psutil",
    "diagnose/facts/links": "hangdoc.readers.pyspy",
    "diagnose/facts/leaving": "hangdoc.collect.system.procfs",
    "report/terminal": "hangdoc.diagnose.core.verdict",
    "evidence/mesh": "hangdoc.diagnose.model.ops",
    "agent/ring": "msgspec",
    "collect/rank": "torch",
    "collect/system/tcp": "psutil",
    "collect/memory/heap": "hangdoc.collect.stacks.pyspy",
}
CYCLE = {"diagnose/facts/records": "hangdoc.diagnose.facts.activity"}


def test_each_planted_violation_is_named(tmp_path):
    shutil.copytree(ROOT / "hangdoc", tmp_path / "hangdoc", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for module, imported in (PLANTED | CYCLE).items():
        with (tmp_path / "hangdoc" / f"{module}.py").open("a") as file:
            file.write(f"import {imported}\n")
    done = subprocess.run([BIN / "lint-imports", "--no-cache"], cwd=tmp_path, capture_output=True, text=True)
    told = re.sub(r"\s+", " ", done.stdout)
    assert done.returncode == 1 and "No import cycle in diagnose BROKEN" in told
    assert ".records -> .activity" in told or ".activity -> .records" in told
    for module, imported in PLANTED.items():
        assert f"hangdoc.{module.replace('/', '.')} -> {imported}" in told
