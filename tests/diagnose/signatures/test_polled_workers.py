"""datasets.map polls its workers all the time. Only what they do is progress."""

import pytest

from hangdoc.evidence.config import Setting
from tests.frameworks.datasets import answers
from tests.support.configs import configured, fixes, written, yaml
from tests.support.constructed import library, recorded, report_of


@pytest.mark.parametrize("trouble", answers.STUCK)
def test_stuck_worker_is_named(trouble):
    snapshot = recorded(f"map-{trouble}")
    answers.check_stuck(trouble, report_of(snapshot))
    assert answers.is_hung_after_a_second(snapshot)


@pytest.mark.parametrize("trouble", answers.SLOW)
def test_slow_worker_is_at_work(trouble):
    assert not answers.is_hung_after_a_second(recorded(f"map-{trouble}"))


@pytest.mark.parametrize(("trouble", "is_offered"), [("lock", True), ("socket", False)])
def test_workers_are_turned_off_only_where_the_fork_is_to_blame(trouble, is_offered):
    snapshot = recorded(f"map-{trouble}")
    for frames in snapshot.stacks.values():
        if any(frame.function == "iflatmap_unordered" for frame in frames):
            frames[-1] = library("llamafactory/train/tuner.py", "run_exp")
    first = fixes(configured(snapshot, trainer=yaml(preprocessing_num_workers=Setting(16, 5))))[0]
    assert (written(first) == [("/job/t.yaml", 5, 1, ["preprocessing_num_workers: null"])]) == is_offered
