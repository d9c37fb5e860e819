"""Writes the pages for the docs: python -m hangdoc.explain.docs docs/signatures"""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from hangdoc.explain import catalogue
from hangdoc.explain.article import parse

COMMAND = "python -m hangdoc.explain.docs docs/signatures"
_NOTICE = f"<!-- Generated from hangdoc/explain/pages/ by `{COMMAND}`. Edit it there. -->\n"
_INTRODUCTION = f"""\
# Kinds of hang

Each finding in a report has one of these ids. `hangdoc explain ID` prints the same page in a terminal.

{catalogue.TERMS}

What the pages say of GPUs comes from the source, documentation and threads of PyTorch, DeepSpeed and NCCL. See
[what hangdoc has run on](../frameworks.md#what-has-run).
"""


def generate() -> dict[str, str]:
    """The text of each file, by its name."""
    return {"README.md": _index(), **{f"{name}.md": _page(name) for name in catalogue.ids()}}


def write(folder: Path) -> None:
    wanted = generate()
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.glob("*.md"):
        if path.name not in wanted and path.read_bytes().startswith(_NOTICE.encode()):  # the page of a former id
            path.unlink()
    for name, text in wanted.items():
        (folder / name).write_text(text, encoding="utf-8", newline="\n")


def _index() -> str:
    lines = [_NOTICE, _INTRODUCTION]
    for group, names in catalogue.groups().items():
        lines += [f"## {group}", "", "| id | what happened | suspects |", "| --- | --- | --- |"]
        for name in names:
            article = parse(catalogue.source(name))
            lines.append(f"| {_link(name)} | {article.summary} | {article.suspects} |")
        lines.append("")
    return "\n".join(lines)


def _page(name: str) -> str:
    linked = re.sub(f"`({'|'.join(catalogue.ids())})`", lambda found: _link(found[1]), catalogue.source(name))
    return f"{_NOTICE}\n{linked}\n---\n\n{catalogue.TERMS} [All kinds of hang](README.md)\n"


def _link(name: str) -> str:
    return f"[`{name}`]({name}.md)"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write the signature pages as Markdown.")
    parser.add_argument("folder", type=Path)
    write(parser.parse_args().folder)
