"""The diagnosis: the findings, the fixes, and what to do next."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoc.diagnose.model.result import Diagnosis, Finding, Fix, Link
from hangdoc.report import wording
from hangdoc.report.closeup.views import Closeup
from hangdoc.report.fixes import edit_heading, in_order, introduction, offered, patch_offer
from hangdoc.report.html import parts
from hangdoc.report.html.markup import Content, Markup, sentence, tag

_LINKS_SHOWN = 10
_IN_MOTION = "Each rank was read at another moment, so their stacks, values and latest calls may well differ below."


def render(diagnosis: Diagnosis, closeup: Closeup) -> Markup:
    findings = diagnosis.findings
    first = _finding(findings[0], "h2") if findings else tag("h2", "summary", sentence(diagnosis.reason))
    others = [tag("article", "card", _finding(each, "h3")) for each in findings[1:]]
    if others and diagnosis.from_files:
        others = [tag("details", "", tag("summary", "", f"Less likely: {len(others)} more"), others)]
    is_healthy = diagnosis.verdict == "progressing" and not findings and len(diagnosis.ranks) > 1
    notes = [*wording.gaps_in_the_view(diagnosis), *closeup.faults]
    fixes = [_fix(fix, None if at else patch_offer(diagnosis)) for at, fix in enumerate(offered(diagnosis))]
    return tag(
        "section",
        "",
        tag("article", "card first", first, parts.hint(_IN_MOTION) if is_healthy and closeup.tree else None),
        others,
        _titled("Fix", tag("ol", "fixes", fixes)) if fixes else None,
        _titled("Notes", _listed(notes)) if notes else None,
        _titled("Next", tag("ul", "", map(_step, diagnosis.next_steps))) if diagnosis.next_steps else None,
        parts.hint(sentence(f"More: `hangdoc explain {findings[0].id}`")) if findings else None,
        id="diagnosis",
    )


def _titled(title: str, content: Content) -> Content:
    return tag("h3", "", title), content


def _listed(lines: list[str]) -> Markup | None:
    return tag("ul", "", (tag("li", "", sentence(line)) for line in lines)) if lines else None


def _finding(finding: Finding, heading: str) -> Iterator[Content]:
    yield tag(heading, "summary", sentence(finding.summary))
    yield tag("p", "tags", tag("span", "", finding.id), " ", tag("span", "", f"{finding.confidence} confidence"))
    yield (tag("p", "", sentence(text)) for text in (finding.explanation, finding.pattern) if text)
    if finding.pattern and finding.exclude_hosts:
        yield _to_copy([wording.excluding(finding.exclude_hosts)])
    if finding.location:
        yield tag("p", "where", parts.place(finding.location, whole=True))
        yield parts.source(finding.excerpt, finding.location.line)
    yield parts.values(finding.values)
    yield _chain(finding.chain)
    yield _listed(finding.first_divergence)
    evidence = [tag("li", "", sentence(line)) for line in finding.evidence]
    evidence += [tag("li", "", "See also ", parts.place(each, whole=True)) for each in finding.related_locations]
    if evidence:
        opens = not (finding.values or finding.chain)
        yield tag("details", "", tag("summary", "", "Evidence"), tag("ul", "", evidence), open=opens)


def _chain(chain: list[Link]) -> Content:
    """The cause is last."""

    def links(part: list[Link]) -> Markup:
        places = ((" ", parts.place(link.location)) if link.location else None for link in part)
        told = ((tag("b", "", link.who), " ", sentence(link.does)) for link in part)
        return tag("ol", "chain", (tag("li", "", *each) for each in zip(told, places, strict=True)))

    if not (earlier := chain[:-_LINKS_SHOWN]):
        return links(chain) if chain else None
    summary = tag("summary", "", parts.counted(len(earlier), "earlier wait"))
    return tag("details", "", summary, links(earlier)), links(chain[-_LINKS_SHOWN:])


def _fix(fix: Fix, offer: tuple[str, list[str]] | None) -> Markup:
    edits = in_order(fix.edits)
    return tag(
        "li",
        "",
        tag("p", "", tag("b", "", sentence(fix.title)), sentence(introduction(fix).removeprefix(fix.title))),
        ((tag("p", "where", tag("span", "place", edit_heading(edit))), _to_copy(edit.lines)) for edit in edits),
        _to_copy(fix.example),
        parts.hint("Cost: ", sentence(fix.cost)),
        (tag("p", "", sentence(offer[0])), _to_copy(offer[1])) if offer else None,
    )


def _step(step: str) -> Markup:
    first, *commands = step.split("\n")
    return tag("li", "", sentence(first), _to_copy(commands))


def _to_copy(lines: list[str]) -> Markup | None:
    """With the file's own indentation, so that they paste."""
    code = tag("pre", "", tag("code", "", ((line, Markup("\n")) for line in lines)))
    return tag("div", "paste", parts.scrolling("Code", code)) if lines else None
