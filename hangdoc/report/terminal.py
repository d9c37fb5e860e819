"""The report for people. The answer comes first, and it reads the same without colour."""

from __future__ import annotations

from typing import TextIO

from rich.console import Console

from hangdoc.diagnose.model.result import Diagnosis, Finding, Fix, Link
from hangdoc.evidence.ranges import name_ranks
from hangdoc.report import stacks, wording
from hangdoc.report.fixes import edit_heading, in_order, introduction, offered, patch_offer
from hangdoc.report.page import Page, coloured, styled

_PLAIN_WIDTH = 100
_VERDICT_STYLES = {"hung": "bold red", "progressing": "bold green", "finished": "bold green"}
_MAX_VALUES = 4
_LONGEST_HOST_LIST = 300
_MAX_LINKS = 8


def render_for(stream: TextIO | None, diagnosis: Diagnosis, verbose: bool) -> str:
    """In colour and at its width, if it is a terminal."""
    console = Console(file=stream)
    if stream is None or not console.is_terminal:
        return render(diagnosis, verbose)
    return coloured(_page(diagnosis, verbose, console.width).lines)


def render(diagnosis: Diagnosis, verbose: bool = False) -> str:
    return "".join(f"{line.plain.rstrip()}\n" for line in _page(diagnosis, verbose, _PLAIN_WIDTH).lines)


def _page(diagnosis: Diagnosis, verbose: bool, width: int) -> Page:
    page = Page(width)
    style = _VERDICT_STYLES.get(diagnosis.verdict, "bold yellow")
    page.line(styled(diagnosis.verdict.upper(), style), wording.after_the_verdict(diagnosis))
    for sentence in wording.circumstances(diagnosis):
        page.line(sentence)
    explained = any(finding.fixes for finding in diagnosis.findings)
    if verbose or not explained or diagnosis.verdict != "hung":
        page.prose(diagnosis.reason)
    causes, alternatives = (diagnosis.findings, []) if verbose else wording.causes_and_alternatives(diagnosis)
    for finding in causes:
        _add_finding(page, finding, verbose)
    if alternatives:
        page.gap()
        page.line("Less likely:")
    for finding in alternatives:
        page.prose(f"{finding.id}: {finding.summary}", "  - ")
    if verbose or not (explained or diagnosis.verdict == "progressing"):
        stacks.add_stacks(page, diagnosis, verbose)
    elif diagnosis.groups and not any(finding.chain for finding in diagnosis.findings):
        page.gap()
        stacks.add_table(page, diagnosis)
    _add_fixes(page, offered(diagnosis), patch_offer(diagnosis))
    _add_gaps_and_next_steps(page, diagnosis)
    return page


def _add_finding(page: Page, finding: Finding, verbose: bool) -> None:
    page.gap()
    page.prose(finding.summary, style="bold")
    page.prose(finding.explanation)
    page.line(styled(f"({finding.id}, {finding.confidence} confidence)", "dim"))
    add_pattern(page, finding)
    if finding.location:
        page.gap()
        add_excerpt(page, finding)
    if finding.first_divergence:
        page.gap()
    for line in finding.first_divergence:
        page.prose(line, "  ")
    if finding.chain:
        page.gap()
        add_chain(page, finding.chain)
    if verbose or (finding.fixes and not finding.values):
        page.gap()
        for evidence in finding.evidence[: None if verbose else _MAX_LINKS]:
            page.prose(evidence, "  - ")
    for place in finding.related_locations if verbose else []:
        page.line("  - See also ", styled(f"{place.file}:{place.line}", "cyan"), f", in {place.function}")


def add_pattern(page: Page, finding: Finding) -> None:
    if finding.pattern:
        page.gap()
        page.prose(finding.pattern)
    if finding.pattern and (hosts := finding.exclude_hosts):
        fits = len(hosts) <= _LONGEST_HOST_LIST
        page.line(f"  {wording.excluding(hosts)}" if fits else "  --json lists them in exclude_hosts.")


def add_excerpt(page: Page, finding: Finding) -> None:
    place = finding.location
    assert place
    page.line("  ", styled(f"{place.file}:{place.line}", "cyan"), f", in {place.function}")
    for number, text in wording.dedented(finding.excerpt):
        is_it, digits = number == place.line, len(str(finding.excerpt[-1][0]))
        page.line(styled(f"  {'>' if is_it else ' '} {number:>{digits}}  {text}", "bold" if is_it else ""))
    for found in finding.values:
        told = [f"{value} on {name_ranks(ids)}" for ids, value in found.values]
        rest = [f"and {len(told) - _MAX_VALUES} more"] if len(told) > _MAX_VALUES else []
        page.prose(f"`{found.expression}` is {'; '.join(told[:_MAX_VALUES] + rest)}", "  ", "yellow")


def add_chain(page: Page, chain: list[Link]) -> None:
    if len(chain) > _MAX_LINKS:  # the cause is last
        half = _MAX_LINKS // 2
        more = Link("and", f"{len(chain) - _MAX_LINKS + 1} more, which --json lists")
        chain = [*chain[: half - 1], more, *chain[-half:]]
    for link in chain:
        at = f" ({wording.file_line(place)}, in {place.function})" if (place := link.location) else ""
        page.prose(f"{link.who} {link.does}{at}", "  -> ")


def _add_fixes(page: Page, fixes: list[Fix], offer: tuple[str, list[str]] | None) -> None:
    if fixes:
        page.gap()
        page.line(styled("Fix", "bold"))
    for number, fix in enumerate(fixes, 1):
        told = introduction(fix)
        if not fix.edits and not fix.example:
            page.prose(f"{told} Cost: {_lowered(fix.cost)}", f"  {number}. ")
            continue
        page.prose(told, f"  {number}. ")
        for edit in in_order(fix.edits):
            page.line(f"     {edit_heading(edit)}")
            page.gap()
            for line in edit.lines:  # with the file's own indentation and no margin, so that they paste
                page.line(styled(line, "green"))
            page.gap()
        for line in fix.example:
            page.line(styled(f"       {line}", "green"))
        page.prose(f"Cost: {_lowered(fix.cost)}", "     ")
        if offer and number == 1:
            page.prose(offer[0], "     ")
            for command in offer[1]:
                page.line("       ", command)


def _lowered(sentence: str) -> str:
    return sentence[:1].lower() + sentence[1:]


def _add_gaps_and_next_steps(page: Page, diagnosis: Diagnosis) -> None:
    if gaps := wording.gaps_in_the_view(diagnosis):
        page.gap()
    for gap in gaps:
        page.prose(gap)
    if diagnosis.next_steps:
        page.gap()
        page.line(styled("Next", "bold"))
    for step in diagnosis.next_steps:
        for number, line in enumerate(step.split("\n")):
            page.line("    " if number else "  - ", line)
    for finding in diagnosis.findings[:1]:
        page.gap()
        page.line(styled(f"More: hangdoc explain {finding.id}", "dim"))
