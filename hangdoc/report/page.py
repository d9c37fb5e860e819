"""Lines for a terminal. All text passes through here, is made printable, and is never read as markup."""

from __future__ import annotations

import io
import textwrap

from rich.console import Console
from rich.text import Text

from hangdoc.report.printable import printable


def styled(text: str, style: str) -> Text:
    return Text(printable(text), style)


def coloured(lines: list[Text]) -> str:
    """With the escape codes that TERM and NO_COLOR allow."""
    draft = Console(file=(text := io.StringIO()), force_terminal=True, highlight=False)
    if lines:
        draft.print(Text("\n").join(lines), soft_wrap=True)
    return text.getvalue()


class Page:
    def __init__(self, width: int = 100) -> None:
        self.lines: list[Text] = []
        self.width = max(40, min(width, 110))

    def line(self, *parts: str | Text) -> None:
        """Never wrapped, so that code, paths and commands can be copied."""
        self.lines.append(Text.assemble(*(printable(part) if isinstance(part, str) else part for part in parts)))

    def wrapped(self, text: str, first: str) -> list[tuple[str, str]]:
        """Each line with its margin. Later ones are indented as far as `first` reaches."""
        lines = textwrap.wrap(text, self.width - len(first), break_long_words=False, break_on_hyphens=False)
        return [(" " * len(first) if number else first, line) for number, line in enumerate(lines)]

    def prose(self, text: str, first: str = "", style: str = "") -> None:
        for margin, line in self.wrapped(printable(text), first):
            self.line(margin, Text(line, style))

    def gap(self) -> None:
        if self.lines and self.lines[-1].plain:
            self.lines.append(Text())
