"""A real `swift sft` job."""

from tests.frameworks.from_a_config.runs import hang_and_mend
from tests.frameworks.swift.jobs import EXPERT, prepare


def test_first_fix_lets_it_finish(tmp_path):
    prepare(tmp_path, EXPERT)
    hang_and_mend("swift", "swift sft train.yaml", tmp_path, EXPERT)
