"""The manual is short and complete, its links lead somewhere, and the reports that it quotes are real."""

import re

import pytest
import typer

from hangdoc import cli
from hangdoc.diagnose.signatures import SIGNATURES
from tests.support.jobs import ROOT, SNAPSHOTS, hangdoc
from tests.support.manual import blocks, is_from

README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
MANUAL = [README, *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = ROOT / "docs" / "reference.md"
MOST_PAGES, MOST_WORDS = 16, 14_000
# The snapshot behind each excerpt, in the page's order. test_tutorial.py checks the README's and the tutorial's.
QUOTED = {"report.md": ["host-fetch", "stages-sleep"], "frameworks.md": ["rl-trl-lock"]}


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = [
        (to.name, anchor) for to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set((ROOT / "docs").glob("*.md")) <= {to for to, _ in links(README)}


def test_the_manual_stays_short():
    """The generated pages of the signatures are apart from it."""
    assert len(MANUAL) <= MOST_PAGES
    assert sum(len(page.read_text().split()) for page in MANUAL) <= MOST_WORDS


def test_the_reference_has_every_command():
    listed = re.findall(r"^\| `hangdoc (\w+)", REFERENCE.read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(typer.main.get_command(cli.app).commands)


def test_the_reference_has_every_option_under_its_commands():
    program, text = typer.main.get_command(cli.app), REFERENCE.read_text()
    listed = {
        (command, option)
        for options, commands in re.findall(r"^\| (`-.*?) \| (.*?) \|", text, re.MULTILINE)
        for option in re.findall(r"`(-[\w-]+)", options)
        for command in commands.split(", ")
    }
    assert listed == {(name, option) for name, command in program.commands.items() for option in options_of(command)}
    assert all(f"`{option}`" in text for option in options_of(program))


def options_of(command):
    return [name for each in command.params if not each.hidden for name in each.opts if name.startswith("-")]


@pytest.mark.parametrize(
    "page", [page for page in MANUAL[1:] if page.stem not in ("tutorial", "development")], ids=lambda page: page.name
)
def test_quoted_reports_are_real(page):
    for excerpt, name in zip(blocks(page, "text"), QUOTED.get(page.name, []), strict=True):
        assert is_from(excerpt, hangdoc("analyze", SNAPSHOTS / f"{name}.json").stdout)


def test_the_readme_counts_the_causes():
    assert f"[{len(SIGNATURES)} causes]" in README.read_text()
