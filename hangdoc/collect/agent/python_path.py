"""The PYTHONPATH that brings the agent in, and means to the job what its own did.

One that is set only gains a folder, which leaves `sys.path` again. One that is unset is harder: a script that builds on
it gets our folder where it would have got nothing, and Python takes an empty entry for the current folder. No process
can tell afterwards what the script asked, so the scripts are read beforehand.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from hangdoc import agent
from hangdoc.collect.system import deadline

_BOOT = os.fsencode(Path(agent.__file__).with_name("boot"))
# Beside other entries, sitecustomize.py takes the folder in this spelling for an empty one.
_FOR_AN_EMPTY_ENTRY = _BOOT + b"/"

_SECONDS = 2.0
_MOST_SCRIPTS, _MOST_BYTES = 64, 1 << 18
_ASKS_IF_UNSET = re.compile(
    rb"""\$\{PYTHONPATH(:?[-=](?!(""|'')?\})|:?\?)"""
    rb"""|(\[|\btest) +(! +)?(-[nz] +"?\$\{?|-v +)PYTHONPATH\b"""
    rb"""|(\[|\btest) +"?x?\$\{?PYTHONPATH[-:}"]* +(\]|[!=]?= +("x?"|''|x)[ ;])"""
    rb"""|setdefault\(\s*["']PYTHONPATH["']|["']PYTHONPATH["'] not in """
)
_JOINS_IF_SET = re.compile(rb"\$\{PYTHONPATH:?\+(\$\{PYTHONPATH\}|[^}])*\}")
_JOINS_ALWAYS = re.compile(rb""":"?\$\{?PYTHONPATH\b|\$\{?PYTHONPATH(:?-)?\}?"?:(?![-+=?])""")
_ASSIGNS = re.compile(rb"(?m)(^|[;&]|-c) *PYTHONPATH\+?=\S* *($|[;&])")
_EXPORTS = re.compile(rb"\b(export|declare -x) [^\n;]*PYTHONPATH|\bset -\w*a|allexport")
_TAKES_A_DEFAULT = re.compile(
    rb"""(export +)?PYTHONPATH="?\$\{PYTHONPATH:?-"?(\$PWD|\$\{PWD\}|\$\(pwd\))?([\w./-]*)"?\}"""
)
_STARTS_PYTHON = re.compile(rb"\b(python[\d.]*|torchrun|deepspeed|accelerate|pytest|pip\d?|ray|uv)(?![\w/-])")
_TURNS = re.compile(rb"\b(cd|pushd|if|case|PYTHONPATH)\b|\|\||\(\) *\{")
_COMMENT = re.compile(rb"(?m)^\s*#.*")
_NAMES_A_SCRIPT = re.compile(
    rb"""(?<![\w./-])[\w./-]+\.(?:sh|bash)\b|(?:\b(?:source|bash|sh)|(?<!\S)\.) +["']?([\w./][\w./-]*)"""
)


def with_the_agent(given: bytes, command: Sequence[str]) -> bytes | None:
    """None where any value would change what the command does."""
    if given not in (b"", _BOOT, _FOR_AN_EMPTY_ENTRY):  # or it is unset, but for a `run` above this one
        entries = (b"" if entry == _FOR_AN_EMPTY_ENTRY else entry for entry in given.split(b":") if entry != _BOOT)
        return b":".join([_BOOT, *entries])
    text, python = deadline.within(_SECONDS, lambda: _scripts(list(map(os.fsencode, command)))) or (b"", b"")
    if _ASSIGNS.search(text) and not _EXPORTS.search(text):  # ours is exported, and so that would be too
        return None
    if default := _default_for_all(text):
        return b":".join([_BOOT, default])
    rest, guarded = _JOINS_IF_SET.subn(b"", text)
    if _ASKS_IF_UNSET.search(text + python) or (guarded and _JOINS_ALWAYS.search(rest)):
        return None
    return _BOOT if guarded else _FOR_AN_EMPTY_ENTRY


def _default_for_all(text: bytes) -> bytes | None:
    """What `${PYTHONPATH:-$PWD}` will come to, if we can tell and every Python is to get it. It can be set now."""
    if not (found := _TAKES_A_DEFAULT.search(text)):
        return None
    before, after = text[: found.start()], text[found.end() :]
    is_for_all = found[1] or _ASSIGNS.search(text) or len(_STARTS_PYTHON.findall(after)) < 2
    if _TURNS.search(before) or _STARTS_PYTHON.search(before) or not is_for_all:
        return None
    return (_current_folder() if found[2] else b"") + found[3]


def _current_folder() -> bytes:
    """As a shell names it."""
    with suppress(OSError):
        if os.path.samefile(named := os.environb.get(b"PWD", b""), "."):
            return named
    with suppress(OSError):
        return os.getcwdb()
    return b"."


def _scripts(command: list[bytes]) -> tuple[bytes, bytes]:
    """The command line, with each shell script after its name. And the Python scripts that it names."""
    seen: set[bytes] = set()

    def expanded(paths: Iterable[bytes]) -> bytes:
        file = next(map(os.path.abspath, filter(os.path.isfile, paths)), None)
        if file is None or file in seen or len(seen) == _MOST_SCRIPTS:
            return b""
        seen.add(file)
        return b"\n%s\n" % within(_text_of(file), os.path.dirname(file))

    def within(text: bytes, folder: bytes) -> bytes:
        def with_its_text(found: re.Match[bytes]) -> bytes:
            # Of "$HERE/env.sh" only "/env.sh" is known, which is then most often beside the script.
            name = found[1] or found[0]
            return found[0] + expanded([name, b"./" + name, os.path.join(folder, name.lstrip(b"/"))])

        return _NAMES_A_SCRIPT.sub(with_its_text, text)

    program = expanded(filter(None, map(shutil.which, command[:1])))
    python = (_text_of(file) for file in command if file.endswith(b".py") and os.path.isfile(file))
    return program + within(b" ".join(command), b"."), b"\n".join(python)


def _text_of(file: bytes) -> bytes:
    with suppress(OSError), open(file, "rb") as script:
        if b"\0" not in (text := script.read(_MOST_BYTES)):
            return _COMMENT.sub(b"", text)
    return b""
