"""`python -m tests.gpu` has to work on the day that a GPU is at hand, so it is rehearsed on gloo."""

import sys

import pytest

from hangdoc.evidence import fileformat
from tests.support.jobs import ROOT, started

pytestmark = [pytest.mark.live, pytest.mark.patient]


def test_it_grades_a_case_and_keeps_it_without_the_machines_paths(tmp_path):
    command = [sys.executable, "-m", "tests.gpu", tmp_path / "kept", "p2p-exchange", "--device", "cpu"]
    with started(command, tmp_path, cwd=ROOT) as run:
        run.finish()
    assert "1 right, 0 weaker, 0 wrong, 0 broken" in run.log
    kept = {path.name: path.read_text() for path in (tmp_path / "kept" / "p2p-exchange").iterdir()}
    assert {"job.log", "py-spy-0.txt", "load.txt"} <= kept.keys()
    assert not any(name in text for text in kept.values() for name in (sys.prefix, sys.base_prefix, str(ROOT)))
    rank = fileformat.decode(kept["snapshot.json"].encode()).ranks[2]
    assert rank.host == "node01"
    assert [(group.timeout_seconds, group.has_an_open_call) for group in rank.process_groups] == [(1800, True)]
