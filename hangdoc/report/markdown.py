"""The report as Markdown, for a CI summary or an issue. Text from the job is escaped or fenced, never markup."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

from hangdoc.diagnose.model.result import Diagnosis, Finding, Fix
from hangdoc.report import stacks, terminal, wording
from hangdoc.report.fixes import edit_heading, in_order, introduction, offered, patch_offer
from hangdoc.report.page import Page
from hangdoc.report.printable import printable
from hangdoc.report.versions import versions

# GitHub refuses an issue of more than 65,536 characters. The rest is for the user's own words.
MOST_BYTES = 60_000
# For one paragraph or listing, tried in turn until the whole fits.
_MOST_CHARACTERS = (50_000, 35_000, 15_000, 4_000, 500)
_MOST_FRAMES = 1000
_CUT = "… (cut to fit a GitHub issue)"

# Besides the syntax, what GitHub would turn into a link, a mention or a formula.
_MARKUP = re.compile(r"[\\`*\[\]<>&~|#$!]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)]")
# A backslash does not stop these: GitHub looks for them in the rendered text.
_LINKED = re.compile(r"@|://|www\.|#(?=\d)|GH-(?=\d)", re.IGNORECASE)
_QUOTED = re.compile(r"(?<!`)`([^`]+)`(?!`)")


def render(diagnosis: Diagnosis, verbose: bool = False) -> str:
    for most in _MOST_CHARACTERS:
        writer = _Writer(most)
        blocks, last = list(filter(None, writer.blocks(diagnosis, verbose))), writer.versions(diagnosis)
        sizes = accumulate(len(block.encode(errors="replace")) + 2 for block in (last, _CUT, *blocks))
        fitting = [block for block, size in zip(blocks, list(sizes)[2:], strict=True) if size <= MOST_BYTES]
        if len(fitting) == len(blocks):
            break
    return "\n\n".join([*fitting, *[_CUT] * (len(fitting) < len(blocks)), last]) + "\n"


def _escaped(text: str) -> str:
    escaped = _MARKUP.sub(lambda found: f"\\{found[0]}", text)
    return _LINKED.sub(lambda found: f"{found[0][0]}&#8203;{found[0][1:]}", escaped)


@dataclass
class _Writer:
    most: int

    def _text(self, text: str) -> str:
        text = printable(text).strip()
        parts = _QUOTED.split(text if len(text) <= self.most else text[: self.most] + _CUT)
        return "".join(f"`{part}`" if at % 2 else _escaped(part) for at, part in enumerate(parts))

    def _fenced(self, lines: Iterable[str], language: str = "text") -> str:
        body = "\n".join(printable(line).rstrip() for line in lines).strip("\n")
        body = body if len(body) <= self.most else f"{body[: self.most]}\n{_CUT}"
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", body))])
        return f"{fence}{language}\n{body}\n{fence}" if body else ""

    def _page(self, page: Page) -> str:
        return self._fenced(line.plain for line in page.lines)

    def blocks(self, diagnosis: Diagnosis, verbose: bool) -> Iterator[str]:
        """What matters least is last, since that is what may have to go."""
        yield f"## {self._text(diagnosis.verdict.upper() + wording.after_the_verdict(diagnosis))}"
        yield from map(self._text, wording.circumstances(diagnosis))
        yield self._text(diagnosis.reason)
        causes, alternatives = wording.causes_and_alternatives(diagnosis)
        for finding in causes:
            yield from self._finding(finding)
        if diagnosis.groups:
            stacks.add_table(table := Page(), diagnosis)
            yield self._page(table)
        for number, fix in enumerate(offered(diagnosis), 1):
            yield from self._fix(number, fix)
            if number == 1 and (offer := patch_offer(diagnosis)):
                yield from (self._text(offer[0]), self._fenced(offer[1], "sh"))
        yield "### Less likely" * bool(alternatives)
        for finding in alternatives:
            yield from self._finding(finding)
        if gaps := wording.gaps_in_the_view(diagnosis):
            yield from ("### Notes", *map(self._text, gaps))
        if diagnosis.next_steps:
            yield from ("### Next", self._fenced(line for step in diagnosis.next_steps for line in step.split("\n")))
        if diagnosis.groups:
            yield from self._stacks(diagnosis, verbose)

    def versions(self, diagnosis: Diagnosis) -> str:
        told = (self._text(f"{name} {version}"[:200]) for name, version in versions(diagnosis))
        return "### Versions\n\n" + "\n".join(f"- {each}" for each in told)

    def _finding(self, finding: Finding) -> Iterator[str]:
        yield f"**{self._text(finding.summary)}** ({finding.id}, {finding.confidence} confidence)"
        yield self._text(finding.explanation)
        terminal.add_pattern(pattern := Page(), finding)
        yield self._page(pattern)
        if finding.location:
            terminal.add_excerpt(excerpt := Page(), finding)
            yield self._page(excerpt)
        terminal.add_chain(chain := Page(), finding.chain)
        yield self._page(chain)
        yield "\n".join(f"- {self._text(evidence)}" for evidence in (*finding.first_divergence, *finding.evidence))

    def _fix(self, number: int, fix: Fix) -> Iterator[str]:
        yield f"### Fix {number}"
        yield self._text(introduction(fix))
        for edit in in_order(fix.edits):
            yield from (self._text(edit_heading(edit)), self._fenced(edit.lines, "python"))
        yield self._fenced(fix.example, "python")
        yield f"Cost: {self._text(fix.cost)}"

    def _stacks(self, diagnosis: Diagnosis, verbose: bool) -> Iterator[str]:
        """A maintainer will ask for every frame, so they are there even if not asked for, out of the way."""
        yield from ("### Stacks", "Innermost call first.")
        stacks.add_stacks(short := Page(), diagnosis, verbose=False)
        yield self._page(short)
        before = accumulate((len(group.frames) for group in diagnosis.groups), initial=0)
        groups = [group for group, frames in zip(diagnosis.groups, before, strict=False) if frames < _MOST_FRAMES]
        stacks.add_stacks(whole := Page(), replace(diagnosis, groups=groups), verbose=True)
        if len(groups) < len(diagnosis.groups):
            whole.line(_CUT)
        yield f"<details{' open' * verbose}><summary>Every frame</summary>\n\n{self._page(whole)}\n\n</details>"
