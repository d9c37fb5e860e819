"""The Markdown report as the body of a GitHub issue."""

import pytest
from markdown_it import MarkdownIt

from hangdoc import __version__
from hangdoc.diagnose.model.result import Finding
from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.report import markdown
from tests.support import pastes
from tests.support.constructed import c10d, job, own

GITHUBS_LIMIT = 65_536


def two_ranks():
    return job([own("main", 3)], [c10d("barrier"), own("main", 9)])


def versions_in(snapshot):
    return markdown.render(diagnose(snapshot)).partition("### Versions\n\n")[2].splitlines()


def test_versions_name_ranks_only_where_they_disagree():
    snapshot = two_ranks()
    for rank, deepspeed in zip(snapshot.ranks, ("0.14.0", "0.15.1"), strict=True):
        rank.python, rank.versions = "3.11.7", {"accelerate": "1.0", "deepspeed": deepspeed, "torch": "2.5.1+cu124"}
    assert versions_in(snapshot) == [
        "- torch 2.5.1+cu124",
        "- deepspeed 0.14.0 on rank 0; 0.15.1 on rank 1",
        "- accelerate 1.0",
        "- Python 3.11.7",
        f"- hangdoc {__version__}",
    ]


def test_versions_from_logs_and_pastes():
    log = "[INFO] [Rank -1] DeepSpeed info: version=0.14.2, git-hash=unknown\nNCCL version 2.20.5+cuda12.4\n"
    doubtful = "transformers==4.40.0\ntransformers==4.41.0\n"
    assert versions_in(pastes.snapshot_of(log + doubtful, pastes.py_spy(pastes.BACKWARD, 0)))[:-1] == [
        "- torch not in the files",
        "- deepspeed 0.14.2",
        "- NCCL 2.20.5+cuda12.4",
        "- Python 3.11.1",
    ]


def test_the_alternatives_from_a_log_are_set_apart():
    diagnosis = diagnose(pastes.snapshot_of(pastes.watchdogs([1, 2, 3]), "world_size=4"))
    first, second = (finding.id for finding in diagnosis.findings[:2])
    before, _, after = markdown.render(diagnosis).partition("### Less likely")
    assert f"({first}, " in before and f"({second}, " in after and f"({second}, " not in before


@pytest.mark.parametrize("bulk", ["frames", "notes", "summary"])
def test_it_fits_and_keeps_the_answer_and_the_versions(bulk):
    diagnosis = diagnose(two_ranks())
    answer = diagnosis.findings[0].summary
    if bulk == "frames":
        shown = diagnose(job([own("é`" * 200, 1)])).groups[0].frames
        diagnosis.groups[0].frames += shown * 200
    elif bulk == "notes":
        diagnosis.notes += ["n" * 400] * 160
    else:
        diagnosis.findings.append(Finding("unknown", "low", "é" * 40_000))
    text = markdown.render(diagnosis, verbose=True)
    assert len(text.encode()) < GITHUBS_LIMIT and answer in text and "(cut to fit a GitHub issue)" in text
    assert MarkdownIt().parse(text)[-4].content == f"hangdoc {__version__}"  # so no fence is left open


def test_it_mentions_nobody_and_refers_to_no_other_issue():
    snapshot = two_ranks()
    snapshot.test = "@someone #12 GH-13 `<b>`"
    shown = MarkdownIt().render(markdown.render(diagnose(snapshot)))
    assert "@\u200bsomeone #\u200b12 G\u200bH-13 <code>&lt;b&gt;</code>" in shown
