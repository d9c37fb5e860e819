"""The report for people. The answer comes first, and it reads the same without colour."""

from __future__ import annotations

import textwrap
from typing import TextIO

from rich.console import Console

from hangdoc.diagnose.result import Diagnosis, Finding, Fix
from hangdoc.evidence.ranges import name_ranks
from hangdoc.report import stacks
from hangdoc.report.fixes import edit_heading
from hangdoc.report.page import Page, styled

_PLAIN_WIDTH = 100
_VERDICT_STYLES = {"hung": "bold red", "progressing": "bold green", "finished": "bold green"}
_MISSING = {
    "dead": "no longer running",
    "never-started": "never started, or ended before joining",
    "out-of-sight": "not on this host, or not visible from here",
}
_MAX_VALUES = 4


def write(diagnosis: Diagnosis, stream: TextIO, verbose: bool) -> None:
    console = Console(file=stream, highlight=False, soft_wrap=True)
    if not console.is_terminal:
        stream.write(render(diagnosis, verbose))
        return
    for line in _page(diagnosis, verbose, console.width).lines:
        console.print(line)


def render(diagnosis: Diagnosis, verbose: bool = False) -> str:
    return "".join(f"{line.plain.rstrip()}\n" for line in _page(diagnosis, verbose, _PLAIN_WIDTH).lines)


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{int(seconds)} s"
    return f"{int(seconds / 60)} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _page(diagnosis: Diagnosis, verbose: bool, width: int) -> Page:
    page = Page(width)
    _add_headline(page, diagnosis)
    explained = any(finding.fixes for finding in diagnosis.findings)
    if verbose or not explained or diagnosis.verdict != "hung":
        page.prose(diagnosis.reason)
    for finding in diagnosis.findings:
        _add_finding(page, finding, verbose)
    if diagnosis.groups and not verbose and (explained or diagnosis.verdict == "progressing"):
        page.gap()
        stacks.add_table(page, diagnosis)
    else:
        stacks.add_stacks(page, diagnosis, verbose)
    for finding in diagnosis.findings[:1]:
        _add_fixes(page, finding.fixes)
    _add_gaps_in_the_view(page, diagnosis)
    return page


def _add_headline(page: Page, diagnosis: Diagnosis) -> None:
    verdict = styled(diagnosis.verdict.upper(), _VERDICT_STYLES.get(diagnosis.verdict, "bold yellow"))
    parts = ["" if diagnosis.step is None else f" at step {diagnosis.step}"]
    if count := len(diagnosis.ranks):
        hosts = len({summary.rank.host for summary in diagnosis.ranks})
        world = diagnosis.world_size
        seen = f"{count} of {world} ranks" if world and world != count else f"{count} rank{'s' * (count > 1)}"
        parts.append(f"{seen if world or count > 1 else '1 process'} on {hosts} host{'s' * (hosts > 1)}")
    if diagnosis.still_seconds is not None:
        parts.append(f"no progress for at least {duration(diagnosis.still_seconds)}")
        if (diagnosis.output_age_seconds or 0) > diagnosis.still_seconds + 5:
            parts.append(f"last output {duration(diagnosis.output_age_seconds or 0)} ago")
    page.line(verdict, " · ".join(parts))


def _add_finding(page: Page, finding: Finding, verbose: bool) -> None:
    page.gap()
    page.prose(finding.summary, style="bold")
    page.prose(finding.explanation)
    page.line(styled(f"({finding.id}, {finding.confidence} confidence)", "dim"))
    if finding.location:
        page.gap()
        _add_excerpt(page, finding)
    if verbose or (finding.fixes and not finding.values):
        page.gap()
        for evidence in finding.evidence:
            page.prose(evidence, "  - ")
    for place in finding.related_locations if verbose else []:
        page.line("  - See also ", styled(f"{place.file}:{place.line}", "cyan"), f", in {place.function}")


def _add_excerpt(page: Page, finding: Finding) -> None:
    place = finding.location
    assert place
    page.line("  ", styled(f"{place.file}:{place.line}", "cyan"), f", in {place.function}")
    numbers = [number for number, _ in finding.excerpt]
    texts = textwrap.dedent("\n".join(text for _, text in finding.excerpt)).split("\n")
    for number, text in zip(numbers, texts, strict=False):
        is_it = number == place.line
        page.line(
            styled(f"  {'>' if is_it else ' '} {number:>{len(str(numbers[-1]))}}  {text}", "bold" if is_it else "")
        )
    for found in finding.values:
        told = [f"{value} on {name_ranks(ids)}" for ids, value in found.values]
        rest = [f"and {len(told) - _MAX_VALUES} more"] if len(told) > _MAX_VALUES else []
        page.prose(f"`{found.expression}` is {'; '.join(told[:_MAX_VALUES] + rest)}", "  ", "yellow")


def _add_fixes(page: Page, fixes: list[Fix]) -> None:
    if fixes:
        page.gap()
        page.line(styled("Fix", "bold"))
    for number, fix in enumerate(fixes, 1):
        if not fix.edits and not fix.example:
            page.prose(f"{fix.title} {fix.detail} Cost: {_lowered(fix.cost)}", f"  {number}. ")
            continue
        page.prose(f"{fix.title} {fix.detail}", f"  {number}. ")
        for edit in fix.edits:
            page.line(f"     {edit_heading(edit)}")
            page.gap()
            for line in edit.lines:  # with the file's own indentation and no margin, so that they paste
                page.line(styled(line, "green"))
            page.gap()
        for line in fix.example:
            page.line(styled(f"       {line}", "green"))
        page.prose(f"Cost: {_lowered(fix.cost)}", "     ")


def _lowered(sentence: str) -> str:
    return sentence[:1].lower() + sentence[1:]


def _add_gaps_in_the_view(page: Page, diagnosis: Diagnosis) -> None:
    if diagnosis.missing or diagnosis.notes:
        page.gap()
    for missing in diagnosis.missing:
        why = "not asked for" if diagnosis.only_rank_asked_for else _MISSING[missing.reason]
        page.prose(f"Not read: {name_ranks(missing.ranks)} ({why}).")
    for note in diagnosis.notes:
        page.prose(note)
    if diagnosis.next_steps:
        page.gap()
        page.line(styled("Next", "bold"))
    for step in diagnosis.next_steps:
        for number, line in enumerate(step.split("\n")):
            page.line("    " if number else "  - ", line)
