"""Builds HTML. Every plain string is escaped, so that text from the job can only ever be text."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from html import escape
from typing import TypeAlias

from hangdoc.report.printable import printable

_VOID = {"input", "meta", "link"}
_QUOTED = re.compile(r"`([^`]+)`")


class Markup(str):
    """Already HTML. Whatever is made of it by a string's own methods is plain text again."""


Content: TypeAlias = "str | Iterable[Content] | None"


def joined(*parts: Content) -> Markup:
    return Markup("".join(map(_html, parts)))


def _html(part: Content) -> str:
    if part is None or isinstance(part, Markup):
        return part or ""
    return escape(printable(part), quote=False) if isinstance(part, str) else joined(*part)


def tag(name: str, classes: str = "", /, *content: Content, **attributes: str | float | None) -> Markup:
    """`aria_label` is aria-label. An attribute that is None or False is left out."""
    given = {"class": classes or None} | {key.strip("_").replace("_", "-"): each for key, each in attributes.items()}
    written = "".join(
        f" {key}" if value is True else f' {key}="{escape(printable(str(value)))}"'
        for key, value in given.items()
        if value is not None and value is not False
    )
    return Markup(f"<{name}{written}>" + ("" if name in _VOID else f"{joined(*content)}</{name}>"))


def sentence(text: str) -> Markup:
    """A diagnosis puts code between backticks."""
    return joined(tag("code", "", part) if at % 2 else part for at, part in enumerate(_QUOTED.split(text)))


def data(id: str, value: object) -> Markup:
    """For the page's script. Without a "<", nothing in it can end the element."""
    text = json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
    return tag("script", "", Markup(text), type="application/json", id=id)
