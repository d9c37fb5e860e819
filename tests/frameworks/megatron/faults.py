"""The right answer for each flaw of the job."""

from pathlib import Path

JOB = Path(__file__).parent / "job"
RANKS = 8
# The verdict; and the finding, its suspects and the comment on its line.
FAULTS = {
    "sleep": ("waiting", [("busy-rank", "high", [5], "sleeps")]),
    "world": ("hung", [("rank-conditional-collective", "high", [4, 5, 6, 7], "reports")]),
    "slow": ("waiting", []),
}


def check(flaw, report):
    lines = (JOB / "train.py").read_text().splitlines()
    found = [
        (each["id"], each["confidence"], each["suspect_ranks"], lines[each["location"]["line"] - 1].partition("# ")[2])
        for each in report["findings"]
    ]
    assert (report["verdict"], found) == FAULTS[flaw] and report["notes"] == []
    places = [{"pp": rank // 4, "dp": rank // 2 % 2, "tp": rank % 2} for rank in range(RANKS)]
    assert [rank["mesh"] for rank in report["ranks"]] == places
