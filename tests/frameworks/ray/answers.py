"""The right answer for each fault, live or recorded. A comment in the job marks the line."""

from tests.support.jobs import JOBS

# The job, the verdict, the finding and its suspects.
ANSWERS = {
    "pipe": ("train", "waiting", "blocking-io", [1]),
    "report": ("train", "hung", "rank-conditional-collective", [0]),
    "short": ("train", "hung", "uneven-steps", [1]),
    "fetch": ("groups", "waiting", "blocking-io", []),
    "first-only": ("groups", "waiting", "unknown", [1]),
    "save": ("groups", "hung", "rank-conditional-collective", [0]),
    "verl": ("verl", "waiting", "unknown", [1]),
}


def check(name, report):
    job, verdict, id, suspects = ANSWERS[name]
    assert report["verdict"] == verdict, report["reason"]
    (finding,) = report["findings"]
    assert (finding["id"], finding["suspect_ranks"]) == (id, suspects), finding["summary"]
    place, lines = finding["location"], (JOBS / f"ray_{job}.py").read_text().splitlines()
    assert place["file"].endswith(f"/ray_{job}.py") and lines[place["line"] - 1].endswith(f"# {name}")
