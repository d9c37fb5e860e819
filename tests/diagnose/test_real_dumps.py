"""What py-spy, faulthandler, the Flight Recorder and the job itself wrote of one scenario of each signature."""

import pytest

from tests.support.dumps import KEPT, analyzed, contains, kept, outcome
from tests.support.scenarios import BY_NAME

# No file says that a rank was stopped by a signal. The cause of `purpose-bare` is in a process that is no rank.
WITHOUT_A_CAUSE = {"rank-stop-zero3": "ranks only", "purpose-bare": "misses"}
# Their dumps fit another cause as well.
AMONG_OTHERS = {"host-order", "p2p-slow-stage", "rank-pause", "ahead-spin"}


@pytest.mark.parametrize(("timing", "name"), [(timing, name) for timing in KEPT for name in KEPT[timing]])
def test_the_cause_is_found_and_no_dump_alone_misleads(timing, name, tmp_path):
    scenario, folders = BY_NAME[name], kept(timing, name, tmp_path).values()
    is_listed = name in AMONG_OTHERS or (timing, name) == ("gloo", "join-too-few")
    assert outcome(scenario, analyzed(*folders)) == WITHOUT_A_CAUSE.get(name, "in the list" if is_listed else "first")
    for folder in folders:
        findings = analyzed(folder)
        for first in (each for each in findings[:1] if each.confidence != "low" and not contains(each, scenario)):
            # Timeouts show that the calls differ, and not why.
            assert (folder.name, first.id) == ("timeouts", "collective-mismatch")
            assert first.suspect_ids == list(map(str, scenario.suspects))
