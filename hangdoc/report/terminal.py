"""The report for people. The answer comes first, and it reads the same without colour."""

from __future__ import annotations

import os
import shlex
import textwrap
from typing import TextIO

from rich.console import Console
from rich.text import Text

from hangdoc.diagnose.model.result import Diagnosis, Finding, Fix, Link
from hangdoc.evidence.durations import duration
from hangdoc.evidence.ranges import name_ranks
from hangdoc.report import containers, stacks
from hangdoc.report.fixes import edit_heading, in_order, introduction, patch_offer
from hangdoc.report.page import Page, coloured, styled

_PLAIN_WIDTH = 100
_VERDICT_STYLES = {"hung": "bold red", "progressing": "bold green", "finished": "bold green"}
_MISSING = {
    "dead": "no longer running",
    "never-started": "never started, or ended before joining",
    "out-of-sight": "not on this host, or not visible from here",
}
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
    page.line(headline(diagnosis))
    for sentence in circumstances(diagnosis):
        page.line(sentence)
    explained = any(finding.fixes for finding in diagnosis.findings)
    if verbose or not explained or diagnosis.verdict != "hung":
        page.prose(diagnosis.reason)
    alternatives = diagnosis.findings[1:] if diagnosis.from_files and not verbose else []
    for finding in diagnosis.findings[: -len(alternatives) or None]:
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
    for finding in diagnosis.findings[:1]:
        _add_fixes(page, finding.fixes, patch_offer(diagnosis))
    _add_gaps_and_next_steps(page, diagnosis)
    return page


def headline(diagnosis: Diagnosis) -> Text:
    verdict = styled(diagnosis.verdict.upper(), _VERDICT_STYLES.get(diagnosis.verdict, "bold yellow"))
    parts = ["" if diagnosis.step is None else f" at step {diagnosis.step}"]
    if count := len(diagnosis.ranks):
        hosts = len({summary.rank.host for summary in diagnosis.ranks})
        world = diagnosis.world_size
        seen = f"{count} of {world} ranks" if world and world > count else f"{count} rank{'s' * (count > 1)}"
        if not world and all(summary.rank.rank is None for summary in diagnosis.ranks) and not diagnosis.from_files:
            seen = f"{count} processes"
        where = "in the files" if diagnosis.from_files else f"on {hosts} host{'s' * (hosts > 1)}"
        parts.append(f"{seen if world or count > 1 else '1 process'} {where}")
    if diagnosis.still_seconds is not None and not diagnosis.working:
        parts.append(f"no progress for at least {duration(diagnosis.still_seconds)}")
        if (diagnosis.output_age_seconds or 0) > diagnosis.still_seconds + 5:
            parts.append(f"last output {duration(diagnosis.output_age_seconds or 0)} ago")
    return Text.assemble(verdict, " · ".join(parts))


def circumstances(diagnosis: Diagnosis) -> list[str]:
    ending = diagnosis.ending.detail if diagnosis.ending else ""
    return list(filter(None, [ending, diagnosis.test and f"In the test {diagnosis.test}"]))


def gist(diagnosis: Diagnosis) -> str:
    """The report in one line."""
    finding = diagnosis.findings[0] if diagnosis.findings else None
    place = f" ({finding.location.file}:{finding.location.line})" if finding and finding.location else ""
    test = f" in {diagnosis.test}" if diagnosis.test else ""
    return f"{diagnosis.verdict.upper()}{test}: {finding.summary if finding else diagnosis.reason}{place}"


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
        page.line(f"  sbatch --exclude={shlex.quote(hosts)} ..." if fits else "  --json lists them in exclude_hosts.")


def add_excerpt(page: Page, finding: Finding) -> None:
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


def add_chain(page: Page, chain: list[Link]) -> None:
    if len(chain) > _MAX_LINKS:  # the cause is last
        half = _MAX_LINKS // 2
        chain = [
            *chain[: half - 1],
            Link("and", f"{len(chain) - _MAX_LINKS + 1} more, which --json lists"),
            *chain[-half:],
        ]
    for link in chain:
        place = link.location
        at = f" ({os.path.basename(place.file)}:{place.line}, in {place.function})" if place else ""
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


def gaps_in_the_view(diagnosis: Diagnosis) -> list[str]:
    why = dict.fromkeys(_MISSING, "not asked for") if diagnosis.only_rank_asked_for else _MISSING
    why = why | {"out-of-sight": "on no host that was read"} if diagnosis.of_several_hosts else why
    why = dict.fromkeys(_MISSING, "not in the files") if diagnosis.from_files else why
    unread = [f"Not read: {name_ranks(missing.ranks)} ({why[missing.reason]})." for missing in diagnosis.missing]
    return unread + diagnosis.notes + containers.sentences(diagnosis)


def _add_gaps_and_next_steps(page: Page, diagnosis: Diagnosis) -> None:
    if gaps := gaps_in_the_view(diagnosis):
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
