import ast
import os
import re
import subprocess
import sys

import pytest

from hangdoc.diagnose.signatures import SIGNATURES, unknown
from hangdoc.errors import CannotLook
from hangdoc.explain import catalogue, docs
from hangdoc.explain.article import Code, Item, parse
from hangdoc.explain.terminal import render_for
from tests.support.jobs import HANGDOC, ROOT, hangdoc

every_page = pytest.mark.parametrize("name", catalogue.ids())


def article(name):
    return parse(catalogue.source(name))


def blocks(name, kind):
    return [block for section in article(name).sections.values() for block in section if isinstance(block, kind)]


def test_every_signature_has_a_page():
    assert {signature.ID for signature in (*SIGNATURES, unknown)} <= set(catalogue.ids())


def test_every_page_is_listed_once():
    assert sorted(catalogue.ids()) == sorted(path.stem for path in (ROOT / "hangdoc/explain/pages").iterdir())


def test_docs_are_current():
    found = {path.name: path.read_text() for path in (ROOT / "docs/signatures").iterdir()}
    assert found == docs.generate(), f"run: {docs.COMMAND}"


def test_docs_command_removes_only_its_own_leftovers(tmp_path):
    (tmp_path / "former-id.md").write_text(docs.generate()["unknown.md"])
    (tmp_path / "notes.md").write_text("mine")
    subprocess.run([sys.executable, "-m", "hangdoc.explain.docs", tmp_path], check=True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {**docs.generate(), "notes.md": "mine"}


def test_docs_link_the_ids():
    pages = docs.generate()
    row = "| [`p2p-deadlock`](p2p-deadlock.md) | Sends and receives wait in a cycle. | The ranks in the cycle |"
    assert row in pages["README.md"].splitlines()
    assert "[`transport-stall`](transport-stall.md)" in pages["p2p-deadlock.md"]


@every_page
def test_page_is_complete(name):
    page = article(name)
    assert page.id == name
    assert [heading for heading in page.sections if heading not in ("On a GPU", "Limits")] == [
        "What happens",
        "Why it hangs",
        "Example",
        "How to confirm",
        "What hangdoc blames",
        "What to gather" if name == "unknown" else "Fixes",
        "Looks like it, but is not",
        "Links",
    ]
    assert all(page.sections.values())
    before, after = (block for block in page.sections["Example"] if isinstance(block, Code))
    assert before != after
    assert all("Cost: " in fix.text for fix in page.sections.get("Fixes", []))
    assert all(link.url.startswith("https://") for link in page.sections["Links"])


@every_page
def test_page_refers_only_to_ids_that_exist(name):
    named = set(re.findall(r"`([a-z0-9]+(?:-[a-z0-9]+)+)`", catalogue.source(name)))
    assert named and named <= set(catalogue.ids()) - {name}


@every_page
def test_examples_parse(name):
    for code in blocks(name, Code):
        if code.language == "python":
            ast.parse(code.text, feature_version=(3, 9))
        else:
            subprocess.run([code.language, "-n"], input=code.text, text=True, check=True)


@every_page
def test_plain_page_fits_and_can_be_copied(name):
    text = render_for(None, name)
    lines = text.splitlines()
    urls = [f"    {item.url}" for item in blocks(name, Item) if item.url]
    assert [line for line in lines if "https://" in line] == urls
    assert [line for line in lines if len(line) > 80 and line not in urls] == []
    assert text.isascii() and not re.search(r"``|\*\*|\]\(http|^#|\x1b| $", text, re.MULTILINE)
    for code in blocks(name, Code):
        assert "\n".join(line and f"    {line}" for line in code.text.split("\n")) in text
    for span in re.findall(r"(?<!`)`([^`]+)`(?!`)", re.sub(r"(?s)```.*?```", "", catalogue.source(name))):
        assert " ".join(span.split()) in text


@every_page
def test_no_word_of_the_source_is_lost(name):
    written = re.sub(r"(?m)^```\w+", "", catalogue.source(name)) + catalogue.TERMS
    assert re.findall(r"\w+", render_for(None, name)) == re.findall(r"\w+", written)


def test_backticks_stay_only_where_code_would_read_as_prose():
    quoted = re.findall(r"`(.*?)`", render_for(None, "uneven-steps"))
    assert quoted == ["continue", "break", "with model.join():", "barrier"]


def test_list_has_a_line_for_each_id():
    done = hangdoc("explain")
    rows = [line.split(maxsplit=1) for line in done.stdout.splitlines() if line.startswith(" ")]
    assert (done.returncode, done.stderr) == (0, "")
    assert rows == [[name, article(name).summary] for name in catalogue.ids()]
    assert max(map(len, done.stdout.splitlines())) <= 80


@pytest.mark.parametrize("typed", ["rank-died", "RANK_DIED", "Rank died", "(rank-died,"])
def test_id_as_it_may_be_typed(typed):
    assert catalogue.resolve(typed) == "rank-died"


@pytest.mark.parametrize(
    ("typed", "remedy"),
    [
        ("zero3", "Did you mean zero3-divergent-module or zero3-unsynced-generate? "),
        ("lock", "Did you mean stale-lock? "),
        ("rendevous_incomplete", "Did you mean rendezvous-incomplete? "),
        ("xyzzy", "`hangdoc explain` lists"),
        ("-", "`hangdoc explain` lists"),
    ],
)
def test_wrong_id_suggests_the_nearest(typed, remedy):
    with pytest.raises(CannotLook) as refusal:
        catalogue.resolve(typed)
    assert refusal.value.remedy.startswith(remedy)


def test_narrow_terminal_gets_colour_and_shorter_lines():
    done = hangdoc("explain", "p2p-deadlock", env={"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "50"})
    plain = re.sub(r"\x1b\[[\d;]*m", "", done.stdout)
    assert plain != done.stdout
    assert plain.split() == render_for(None, "p2p-deadlock").split()
    assert max(len(line) for line in plain.splitlines() if not line.startswith("    ")) <= 50
    assert "    left, right = (rank - 1) % world_size, (rank + 1) % world_size\n" in plain


def test_explain_needs_no_linux():
    # sysconfig goes first: it finds this Python's own data by the platform's name.
    program = "import sys, sysconfig, hangdoc.cli; sysconfig.get_config_vars(); sys.platform = 'darwin'; "
    program += "sys.modules.update(dict.fromkeys(['hangdoc.collect', 'psutil', 'fcntl'])); hangdoc.cli.main()"
    done = subprocess.run([sys.executable, "-c", program, "explain", "Stale_Lock"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, render_for(None, "stale-lock"), "")


def test_reader_that_has_left_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run([*HANGDOC, "explain"], stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")


def test_full_disk_is_an_error():
    with open("/dev/full", "wb") as full:
        done = subprocess.run([*HANGDOC, "explain"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2 and "No space left" in done.stderr
