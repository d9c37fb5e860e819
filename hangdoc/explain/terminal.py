"""The list and the pages as text for a terminal or a pipe."""

from __future__ import annotations

from typing import TextIO

from rich.console import Console
from rich.text import Text

from hangdoc.explain import catalogue
from hangdoc.explain.article import Article, Code, Item, parse
from hangdoc.report.page import Page, coloured, styled

_WIDTH = 80
_INDENT = "  "
_CODE = "cyan"
_GLUE = "\N{NO-BREAK SPACE}"


def render_for(stream: TextIO | None, typed: str | None) -> str:
    """The page that `typed` names, or else the list. In colour, and narrower if need be, on a terminal."""
    console = Console(file=stream)
    on_terminal = stream is not None and console.is_terminal
    width = min(console.width, _WIDTH) if on_terminal else _WIDTH
    page = _listing(width) if typed is None else _page(parse(catalogue.source(catalogue.resolve(typed))), width)
    return coloured(page.lines) if on_terminal else "".join(f"{line.plain}\n" for line in page.lines)


def _listing(width: int) -> Page:
    page = Page(width)
    column = max(map(len, catalogue.ids())) + 2
    for group, names in catalogue.groups().items():
        page.line(styled(group, "bold"))
        for name in names:
            page.line(_INDENT, styled(name.ljust(column), _CODE), parse(catalogue.source(name)).summary)
        page.gap()
    _prose(page, "`hangdoc explain ID` says why it hangs, how to confirm it and how to fix it.", "")
    return page


def _page(article: Article, width: int) -> Page:
    page = Page(width)
    page.prose(f"{article.id}: {article.summary}", style="bold")
    for heading, blocks in article.sections.items():
        page.gap()
        page.line(styled(heading, "bold"))
        for number, block in enumerate(blocks):
            if number and not (isinstance(block, Item) and isinstance(blocks[number - 1], Item)):
                page.gap()
            if isinstance(block, Code):
                for line in block.text.split("\n"):
                    page.line(styled(line and _INDENT * 2 + line, _CODE))
            elif isinstance(block, Item):
                _prose(page, block.text, f"{_INDENT}{block.marker} ")
                if block.url:
                    page.line(_INDENT * 2, block.url)
            else:
                _prose(page, block.text, _INDENT)
    page.gap()
    _prose(page, catalogue.TERMS, "")
    return page


def _prose(page: Page, text: str, first: str) -> None:
    """Unlike Page.prose, this colours what is in backticks, and keeps it on one line so that it can be copied."""
    glued = "`".join(part.replace(" ", _GLUE) if is_code else part for part, is_code in _spans(text))
    for margin, line in page.wrapped(glued, first):
        parts = (_inline(part.replace(_GLUE, " ")) if is_code else part for part, is_code in _spans(line))
        page.line(margin, *parts)


def _inline(code: str) -> Text:
    """Without colour, a plain word or a command would run into the sentence. Only those keep their backticks."""
    quote = "`" if " " in code or (code.isalpha() and code.islower()) else ""
    return Text.assemble(quote, (code, _CODE), quote)


def _spans(text: str) -> list[tuple[str, bool]]:
    return [(part, number % 2 == 1) for number, part in enumerate(text.split("`"))]
