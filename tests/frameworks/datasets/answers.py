"""The right answer for each trouble of a worker, live or recorded."""

from pathlib import Path

from tests.support.constructed import report_of
from tests.support.servers import marked_line

JOB = Path(__file__).parent / "job"
STUCK = {"lock": "thread-deadlock", "socket": "blocking-io"}
SLOW = ["computes", "pauses", "server"]


def check_stuck(trouble, report):
    (finding,) = report["findings"]
    assert (report["verdict"], finding["id"]) == ("hung", STUCK[trouble])
    assert finding["location"]["line"] == marked_line(JOB / "prepare.py", trouble)


def is_hung_after_a_second(snapshot):
    snapshot.stall_seconds = 1
    return report_of(snapshot)["verdict"] == "hung"
