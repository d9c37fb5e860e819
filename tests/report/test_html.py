"""The page as a file. tests/report/test_browser.py has it in a browser."""

import json
import re
from html.parser import HTMLParser

import pytest

from hangdoc.diagnose.model.result import Ending
from hangdoc.diagnose.pipeline.diagnosis import diagnose, without_ranks
from hangdoc.report.closeup import tree
from hangdoc.report.html import overview
from hangdoc.supervise.output.delivery import Output
from tests.support import pastes
from tests.support.constructed import c10d, job, own, recorded
from tests.support.pages import AS_SHOWN, HOSTILE, page_of, spoiled


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text, self.data = [], "", None
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        tag, attributes = self.tags[-1] if self.tags else ("", {})
        if attributes.get("id") == "rank-data":
            self.data = json.loads(data)
        elif tag not in ("script", "style"):
            self.text += data

    def all(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]


def written(tmp_path, diagnosis, snapshot):
    assert Output(reports=[tmp_path / "hang.HTML"]).write_files(diagnosis, snapshot)
    return Parsed((tmp_path / "hang.HTML").read_text())


@pytest.mark.parametrize(
    ("make", "verdict", "sections"),
    [
        (lambda: recorded("rank-crash"), "hung", "ranks stacks waits timeline"),
        (lambda: job([own("main", 3)], [c10d("barrier"), own("main", 9)]), "waiting", "ranks stacks waits timeline"),
        (lambda: pastes.snapshot_of(pastes.py_spy(pastes.BACKWARD)), "inconclusive", "ranks stacks waits timeline"),
        (lambda: pastes.snapshot_of(pastes.watchdogs([1, 2, 3])), "hung", "ranks waits timeline"),
        (lambda: pastes.snapshot_of(pastes.steps(9)), "progressing", ""),
    ],
)
def test_the_answer_is_first_and_every_link_leads_somewhere(make, verdict, sections, tmp_path):
    diagnosis = diagnose(snapshot := make())
    page = written(tmp_path, diagnosis, snapshot)
    ids = page.all("id")
    assert [each["id"] for tag, each in page.tags if tag == "section"] == ["diagnosis", *sections.split(), "versions"]
    assert len(set(ids)) == len(ids) and {link[1:] for link in page.all("href")} <= set(ids) and not page.all("src")
    answer = diagnosis.findings[0].summary if diagnosis.findings else diagnosis.reason
    assert page.text.strip().startswith(f"{verdict.upper()}: {answer}") and "fault in hangdoc" not in page.text


@pytest.mark.parametrize(("status", "verdict"), [(0, "FINISHED"), (7, "FAILED")])
def test_a_job_that_left_no_snapshot(status, verdict, tmp_path):
    page = written(tmp_path, without_ranks(Ending("job", status), None), None)
    assert f"{verdict}: The job ended with exit status {status}." in page.text


def test_text_from_the_job_stays_text():
    page, harmless = Parsed(page_of(spoiled(HOSTILE))), Parsed(page_of(spoiled("x")))
    assert [(tag, [*each]) for tag, each in page.tags] == [(tag, [*each]) for tag, each in harmless.tags]
    assert f"fit_one{AS_SHOWN}" in page.text and f"# {AS_SHOWN}" in page.text and f'["words{AS_SHOWN}"]' in page.text
    assert page.data["hosts"][0][0] == f"node01{AS_SHOWN}" and not re.search("[\x1b\u202e]", page.text)


def test_the_card_of_a_crowded_host_names_its_suspect():
    waiting = [[c10d("barrier"), own("main", rank % 12)] for rank in range(260)]
    card = page_of(job(*waiting, [own("load", 99)])).partition('class="host"')[2].partition("</div>")[0]
    assert "rank 260 suspect" in Parsed(card).text


def test_a_page_that_is_written_again_shows_the_hang_as_it_was(tmp_path):
    diagnosis = diagnose(snapshot := recorded("mismatch"))
    first = written(tmp_path, diagnosis, snapshot).text
    for rank in snapshot.ranks:  # as under `run --no-kill`
        rank.samples = []
    assert written(tmp_path, diagnosis, snapshot).text == first


@pytest.mark.parametrize(
    ("module", "function", "left"), [(tree, "merge", "They wait for rank 1."), (overview, "lay_out", "high confidence")]
)
def test_a_fault_in_one_part_leaves_the_rest(module, function, left, tmp_path, monkeypatch):
    monkeypatch.setattr(module, function, lambda *_: 1 / 0)
    page = written(tmp_path, diagnose(snapshot := recorded("mismatch")), snapshot)
    assert "could not be drawn (ZeroDivisionError)" in page.text and left in page.text


def test_other_reports_do_not_pay_for_the_page(tmp_path):
    diagnosis = diagnose(snapshot := recorded("mismatch"))
    Output(reports=[tmp_path / "hang.md"]).write_files(diagnosis, snapshot)
    assert diagnosis.closeup is None
