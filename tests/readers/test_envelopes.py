"""A log gives the same facts in whatever a platform keeps it, and under whatever its logger puts before each line."""

import json

import pytest

from hangdoc.readers.cleanup import clean
from tests.support.packing import PLATFORMS, TIME, what_was_read
from tests.support.pastes import call, py_spy, snapshot_of, steps, traceback, watchdogs

LOGS = {
    "timeouts": "zero_config:\n  stage: 3\n" + steps(3).replace("#", "█") + watchdogs([0, 1]),
    "stacks": py_spy(call("barrier"), 0) + "\nrank 1:\n" + traceback(call("broadcast"), "KeyboardInterrupt"),
    "times": "".join(f"2030-01-01 0{hour}:00:00 step {hour} loss 0.5{hour}\n" for hour in range(3))
    + "slurmstepd: error: *** JOB 9 ON n1 CANCELLED AT 2030-01-01T09:17:00 DUE TO TIME LIMIT ***\n",
}


@pytest.mark.parametrize("log", LOGS)
@pytest.mark.parametrize("platform", PLATFORMS)
def test_platform_changes_nothing(platform, log):
    found, expected = (what_was_read(snapshot_of(text)) for text in (PLATFORMS[platform](LOGS[log]), LOGS[log]))
    if log == "stacks":  # only the platform tells of time
        found["outside"]["files"]["logs"][0]["timing"] = {}
        expected["outside"]["files"]["logs"][0]["timing"] = {}
    assert found == expected


def test_platforms_time_measures_the_silence():
    said = {"10:00:00": "step 1 loss 0.51", "10:01:00": "step 2 loss 0.41", "12:01:00": "still waiting for rank 3"}
    text = "".join(json.dumps({"log": f"{line}\n", "time": f"2031-02-03T{at}Z"}) + "\n" for at, line in said.items())
    timing = snapshot_of(text).outside.files.logs[0].timing
    assert (timing.silence, timing.longest_pause) == (7200, 60)


def test_parts_of_a_line_are_joined_within_their_stream():
    text = f"{TIME} stdout P one \n{TIME} stderr F other\n{TIME} stdout F line"
    assert [line.text for line in clean(text)] == ["one line", "other"]


def test_journal_message_of_several_lines():
    head = "Feb 03 10:00:00 gpu-7 python[812]: "
    assert [line.text for line in clean(f"{head}first\n{' ' * len(head)}  second")] == ["first", "  second"]


@pytest.mark.parametrize(
    ("prefix", "writer", "label"),
    [
        ("(Worker_TP2 pid=318) ", "Worker_TP2 pid=318", 2),
        ("(Worker_DP1_TP2 pid=318) ERROR 02-03 10:00:00 [executor.py:5] ", "Worker_DP1_TP2 pid=318", None),
        ("(VllmWorker rank=1 pid=5) ", "VllmWorker rank=1 pid=5", 1),
        ("(EngineCore_DP0 pid=20) ", "EngineCore_DP0 pid=20", None),
        ("[2031-02-03 10:00:00 TP5] ", "TP5", 5),
        ("[2031-02-03 10:00:00 DP1 TP5 EP5] ", "DP1 TP5 EP5", None),
        ("[NeMo W 2031-02-03 10:00:00 nemo_logging:405] ", "", None),
        ("^C^C", "", None),
    ],
)
def test_prefix_tells_the_writer(prefix, writer, label):
    line = clean(f"{prefix}Traceback (most recent call last):")[-1]
    assert (line.text, line.writer, line.label) == ("Traceback (most recent call last):", writer, label)
