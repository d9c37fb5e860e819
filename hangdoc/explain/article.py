"""Parses the little Markdown that the pages use: headings, paragraphs, flat lists, links as items, and fenced code."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

_SUSPECTS = "What hangdoc blames"
_FENCE = re.compile(r"^```(\w+)\n(.*?)\n```$", re.MULTILINE | re.DOTALL)
_ITEM = re.compile(r"^(-|\d+\.) ", re.MULTILINE)
_LINK = re.compile(r"\[(.+)\]\((\S+)\)")


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Item:
    marker: str
    text: str
    url: str | None = None


@dataclass(frozen=True)
class Code:
    language: str
    text: str


Block = Heading | Paragraph | Item | Code


@dataclass(frozen=True)
class Article:
    id: str
    summary: str
    sections: dict[str, list[Paragraph | Item | Code]]

    @property
    def suspects(self) -> str:
        """The first sentence of that section, which is written to stand alone."""
        return self.sections[_SUSPECTS][0].text.partition(". ")[0].removesuffix(".")


def parse(markdown: str) -> Article:
    title, summary, *blocks = _blocks(markdown)
    sections: dict[str, list[Paragraph | Item | Code]] = {}
    for block in blocks:
        if isinstance(block, Heading):
            section = sections.setdefault(block.text, [])
        else:
            section.append(block)
    return Article(title.text, summary.text, sections)


def _blocks(markdown: str) -> Iterator[Block]:
    # Code comes out first: its comments and blank lines would pass for headings and breaks.
    position = 0
    for fence in _FENCE.finditer(markdown):
        yield from _prose(markdown[position : fence.start()])
        yield Code(fence[1], fence[2])
        position = fence.end()
    yield from _prose(markdown[position:])


def _prose(markdown: str) -> Iterator[Block]:
    for chunk in filter(None, map(str.strip, markdown.split("\n\n"))):
        if chunk.startswith("#"):
            yield Heading(chunk.lstrip("# "))
        elif _ITEM.match(chunk):
            parts = _ITEM.split(chunk)
            for marker, lines in zip(parts[1::2], parts[2::2], strict=True):
                text = " ".join(lines.split())
                link = _LINK.fullmatch(text)
                yield Item(marker, link[1], link[2]) if link else Item(marker, text)
        else:
            yield Paragraph(" ".join(chunk.split()))
