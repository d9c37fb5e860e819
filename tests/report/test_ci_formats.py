import json
import os

import pytest
from junitparser import Error, Failure, JUnitXml
from markdown_it import MarkdownIt

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.model.result import Ending
from hangdoc.diagnose.pipeline.diagnosis import diagnose, without_ranks
from hangdoc.diagnose.pipeline.status import status_of
from hangdoc.evidence import fileformat
from hangdoc.report import junit, markdown, table
from tests.support.constructed import c10d, job, own, recorded
from tests.support.jobs import SNAPSHOTS, hangdoc

HOSTILE = "<img src=x> ]]> &amp; ``` **b** _i_ [a](http://x) @all\x1b[2J\ufffe\n::error::x ##[error]%0A,|"


def hostile_snapshot():
    """In the script's name, a module's name and the test's."""
    data, text = fileformat.encode(recorded("speech")), json.dumps(HOSTILE)[1:-1].encode()
    snapshot = fileformat.decode(data.replace(b"/speech_fusion", b"/" + text).replace(b'.bridge"', b"." + text + b'"'))
    snapshot.test = HOSTILE
    return snapshot


def only_case(diagnosis):
    (suite,) = JUnitXml.fromstring(junit.render(diagnosis).encode())
    (case,) = suite
    assert (suite.tests, suite.failures + suite.errors) == (1, len(case.result))
    return case


def test_junit_fails_on_a_hang_and_holds_the_report():
    (failure,) = only_case(diagnose(recorded("speech"))).result
    assert (type(failure), failure.type) == (Failure, "zero3-divergent-module")
    assert "Rank 1 skipped trunk.ears" in failure.message and "\nFix\n" in failure.text


@pytest.mark.parametrize(
    ("ending", "kinds"),
    [(Ending("job", 0), []), (Ending("job", 1), [Failure]), (Ending("timeout"), [Error]), (Ending("signal"), [Error])],
)
def test_junit_follows_how_the_job_ended(ending, kinds):
    assert [type(result) for result in only_case(without_ranks(ending, None)).result] == kinds


def test_junit_keeps_text_as_text():
    case = only_case(diagnose(hostile_snapshot()))
    assert case.name.startswith("<img src=x> ]]> &amp;") and "\\x1b" in case.result[0].text


def test_markdown_holds_the_answer_and_a_fix_that_pastes():
    diagnosis = diagnose(recorded("speech"))
    tokens = MarkdownIt().parse(markdown.render(diagnosis))
    assert tokens[1].content.startswith("HUNG at step 3")
    (code,) = [token.content for token in tokens if token.info == "python"]
    assert code.splitlines() == diagnosis.findings[0].fixes[0].edits[0].lines


def test_markdown_keeps_text_as_text():
    def shape(diagnosis):
        tokens = MarkdownIt().enable("table").parse(markdown.render(diagnosis, verbose=True))
        return {each.type for token in tokens for each in (token, *(token.children or []))}

    spoiled = diagnose(hostile_snapshot())
    assert "<img" in spoiled.findings[0].summary
    assert shape(spoiled) <= shape(diagnose(recorded("speech"))) - {"html_inline", "link_open", "em_open"}
    assert "\x1b" not in markdown.render(spoiled)


def on_github(tmp_path, snapshot_file, workspace, *options):
    summary = tmp_path / "summary"
    summary.write_text("earlier\n")
    variables = {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": workspace, "GITHUB_STEP_SUMMARY": str(summary)}
    return hangdoc("analyze", snapshot_file, *options, env=os.environ | variables), summary.read_text()


def test_github_gets_an_annotation_on_the_line_and_a_summary(tmp_path):
    place = diagnose(recorded("speech")).findings[0].location
    done, summary = on_github(tmp_path, SNAPSHOTS / "speech.json", os.path.dirname(place.file))
    assert done.stderr.startswith(f"::error file=speech_fusion.py,line={place.line},title=hangdoc%3A zero3-")
    assert summary.startswith("earlier\n\n## HUNG at step 3")


def test_github_gets_nothing_without_a_hang(tmp_path):
    done, summary = on_github(tmp_path, SNAPSHOTS / "lookalike-sleep.json", "/")
    assert (done.stderr, summary) == ("", "earlier\n")


@pytest.mark.parametrize("option", ["-v", "--json"])
def test_text_from_the_job_is_no_command_to_github(tmp_path, option):
    (tmp_path / "saved").write_bytes(fileformat.encode(hostile_snapshot()))
    done, _ = on_github(tmp_path, tmp_path / "saved", "/", option)
    commands = [line for line in (done.stdout + done.stderr).splitlines() if line.strip().startswith("::")]
    assert len(commands) == 1 and "##[" not in done.stdout + done.stderr
    assert len(commands[0].split("::")[1].split(",")) == 3 and "%250A" in commands[0]
    assert option != "--json" or json.loads(done.stdout)["test"] == HOSTILE


@pytest.mark.parametrize(("width", "height"), [(200, 100), (79, 22), (30, 5)])
def test_table_fits_the_terminal(width, height):
    long_line = [own(HOSTILE, 3)]
    status = status_of(Case(job(long_line, *[[c10d("barrier"), own("main", 9)]] * 63, seconds=30)))
    lines = [line.plain for line in table.lines(status, 32, width, height)]
    assert len(lines) <= height and max(map(len, lines)) <= width and "\x1b" not in "".join(lines)
    assert lines[0].startswith("waiting, ranks 0-63")
    assert width < 79 or lines[3].split() == [
        "1",
        "in",
        "barrier",
        "-",
        "train.py:9",
        "main",
        "32",
        "s",
        "2",
        "s",
        "ago",
    ]
    assert (lines[-1].startswith("and ranks")) == (height < 66)
