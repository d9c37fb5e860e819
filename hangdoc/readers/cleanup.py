"""The one clean-up stage: pasted text to lines without colours, prefixes or wrapping, each with who wrote it."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

from hangdoc.readers import envelopes

GAP = "\n[...]\n"  # in place of what was left out of a long log
MAX_LINE = 4000
MAX_RANKS = 100_000
_MAX_PREFIXES = 6
_MAX_REMEMBERED = 50_000
_MAX_GLUED = 100_000
_ESCAPES = re.compile(
    r"(?:\x1b|\^\[|␛|\ufffd|\\x1b|\\u001b|\\033|#033)\[[0-9;?]{0,30}[A-Za-z]|\x1b\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)"
    r"|\[[0-9;]{1,12}m(?![a-z]\])|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b\ufeff]"
)
_SPELLINGS = {
    "&lt;": "<",
    "&gt;": ">",
    "&quot;": '"',
    "&amp;": "&",
    "\xa0": " ",
    "\r\r\n": "\n",
    "\r\n": "\n",
    "\u201c": '"',
    "\u201d": '"',
    "\u2019": "'",
}
# Where one writer's line was glued to another's, or to a progress bar.
_GLUED = re.compile(
    r"(?<=\^C)(?=[^\s^])|"
    r"\r|(?<=[^\s:])(?=\[rank\d{1,5}\]:|Traceback \(most|slurmstepd: |srun: )|(?<=[ts]\])(?=[A-Z{\[]|20\d\d-|\d\d/)"
)
_GLUES = ("\r", "^C", "[rank", "Traceback", "slurmstepd: ", "srun: ", "t]", "s]")  # far quicker to look for
_PREFIX = re.compile(
    r"""[ ]{0,8}(?:
      \[rank(?:[ ]?(?=\d{1,5}\]:)|=)(?P<rank>\d{1,5})\]:?
    | \[(?:default|\d{1,5},)(?P<label>\d{1,5})\](?:<std(?:out|err)>)?:
    | \((?P<actor>(?:[\w.:=()-]{1,60}[ ]){0,4}pid=\d{1,8}(?:,[ ]ip=[\d.]{7,15})?)\)
    | \[\d{4}-\d\d-\d\d[ ][\d:.]{8,18}[ ](?P<axes>(?:[A-Z_]{2,10}\d{1,5}[ ]?){1,6})\]
    | (?:DEBUG|INFO|WARNING|ERROR|CRITICAL)[ ]\d\d-\d\d[ ][\d:.]{8,15}[ ]\[?[\w./]{1,80}:\d{1,6}\]
    | \[NeMo[ ][A-Z][ ]\d{4}-\d\d-\d\d[ ][\d:]{8}[ ][\w.]{1,80}:\d{1,6}\]
    | \[?(?:\d{4}[-/]\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?\]?(?=\s|$)
    | \[?(?P<number>\d{1,9})(?::(?!\d)|\t|[ ]?\||\]:?(?=\s|$)(?![ ](?:finished|joined)))
    | \[(?P<pod>pod/[\w./-]{1,200})\]
    | (?P<host>[a-z0-9][\w.-]{1,62})(?::|[ ]{1,20}\|)(?=\s|$)
    | >(?=[ >]|$) | \|\|(?=[ ]|$) | \[std(?:out|err)\]
    )[ ]?""",
    re.VERBOSE,
)
_AXIS = re.compile(r"(?:(?<![A-Za-z])[A-Z]{1,2}P|rank=)(\d{1,5})")
_NO_DIGITS = str.maketrans("", "", "0123456789")
_USUAL_WIDTHS = (80, 100, 120)
_NUMBERED = re.compile(r" {0,8}\[?(\d{1,9})(?::(?!\d)|[]\t]| ?\|)")
_NAMED = re.compile(r"[a-z0-9][\w.-]{1,62}(?=: | {1,20}\| )")
# What a line begins with once its prefixes are off. All that stands before it again and again is one more prefix.
_BEGINNING = re.compile(
    r' {0,2}(?:\[rank(?:\d{1,5}\]:|=\d)|(?<=\s)File "[^"]{1,400}", line \d|Thread \w{1,20} \((?:idle|active|most))'
)
_NO_PREFIX = re.compile(r"(?:\(Python\)|\(C\)|│|Current)$|%\||it/s|s/it|Error")
_DIGITS = re.compile(r"\d+")
_TIME = re.compile(r"\d:\d\d|\d{10}")
_MAX_LEAD = 120
_STARTS_ANEW = re.compile(r" {2,}\S|\[rank\d|\[[EWI]\d* |Thread |Process |Traceback |[│╭╰]")


@dataclass(slots=True)
class Line:
    number: int
    text: str
    raw: str  # with its prefixes
    rank: int | None = None
    label: int | None = None  # a launcher's number for the writer, which may count within a host
    writer: str = ""  # a host, pod or actor
    known: bool = False  # some reader understood it
    received: str = ""  # when, by the platform that kept the log

    def rank_or(self, *others: int | None) -> int | None:
        """Its own, or else the first of these that is known."""
        return next((each for each in (self.rank, *others) if each is not None), None)


def clean(text: str) -> list[Line]:
    if text.rstrip().count("\n") == 2 * text.count(GAP):
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    text, times = envelopes.opened(text)
    for spelling, meant in _SPELLINGS.items():
        text = text.replace(spelling, meant)
    rows = _unwrapped(_ESCAPES.sub("", text).split("\n"))
    numbers = [int(found[1]) for _, row in rows if (found := _NUMBERED.match(row))]
    counts_lines = len(numbers) > 2 and all(one < other for one, other in pairwise(numbers)) and numbers[0] > 0
    names = Counter(found[0] for _, row in rows if (found := _NAMED.match(row)))
    hosts = {name for name, count in names.items() if count > 2}
    lines: list[Line] = []
    alike: dict[str, Line] = {}  # the ranks of a large job repeat each other's rows
    for number, row in rows:
        if not row and lines and not lines[-1].raw:
            continue
        if same := alike.get(row):
            lines.append(Line(number, same.text, same.raw, same.rank, same.label, same.writer))
            continue
        if "\\n  File " in row:  # a traceback inside a JSON string or a repr
            row = row.replace("\\n", "\r").replace('\\"', '"')
        last = None
        may_be_glued = any(map(row.removeprefix("[").__contains__, _GLUES))
        for piece in _GLUED.split(row, max(1, len(rows) + _MAX_GLUED - len(lines))) if may_be_glued else [row]:
            for start in range(0, len(piece) or 1, MAX_LINE):
                line = _without_prefixes(number, piece[start : start + MAX_LINE], hosts, counts_lines)
                if last and not line.writer:
                    line.writer = last.writer
                lines.append(last := line)
        if last and last.raw == row and len(alike) < _MAX_REMEMBERED:
            alike[row] = last
    _drop_unknown_prefixes(lines, hosts)
    for line in lines if any(times) else ():
        line.received = times[line.number - 1]
    return lines


def _drop_unknown_prefixes(lines: list[Line], hosts: set[str]) -> None:
    """Platforms and loggers have too many to list."""
    leads: Counter[str] = Counter()
    for line in lines:
        if "[rank" in line.text or 'File "' in line.text or "Thread " in line.text:
            found = _BEGINNING.search(line.text, 0, _MAX_LEAD + 450)
            lead = line.text[: found.start()].rstrip() if found else ""
            if 2 < len(lead) < _MAX_LEAD and not _NO_PREFIX.search(lead):
                leads[_DIGITS.sub("0", lead)] += 1
    shapes = [re.escape(shape).replace("0", r"\d{1,20}") for shape, count in leads.most_common(8) if count > 1]
    pattern = re.compile(f"(?:{'|'.join(sorted(shapes, key=len, reverse=True))})(?: |$)")
    prefixed = [(line, found[0]) for line in (lines if shapes else ()) if (found := pattern.match(line.text))]
    # One that holds a time or a line's number names no writer.
    spellings = {lead.strip() for _, lead in prefixed}
    names_writers = len(spellings) * 3 < len(prefixed) and not any(map(_TIME.search, spellings))
    for line, lead in prefixed:
        rest = _without_prefixes(line.number, line.text[len(lead) :], hosts, False)
        line.text, line.rank = rest.text, line.rank if rest.rank is None else rest.rank
        line.writer = line.writer or lead.strip() * names_writers


def _unwrapped(rows: list[str]) -> list[tuple[int, str]]:
    """A terminal breaks every long line at one width, so that many have just that length and none has more."""
    width = max(map(len, rows))
    # A log's longest line also comes again and again, with other numbers.
    shapes = {shape(row) for row in rows if len(row) == width}
    if width < 40 or len(shapes) < 2 - (width in _USUAL_WIDTHS):
        return list(enumerate(rows, 1))
    joined: list[tuple[int, list[str]]] = []
    for number, row in enumerate(rows, 1):
        if joined and len(joined[-1][1][-1]) == width and not _starts_anew(row, joined[-1][1][0]):
            joined[-1][1].append(row)
        else:
            joined.append((number, [row]))
    return [(number, "".join(parts)) for number, parts in joined]


def _starts_anew(row: str, before: str) -> bool:
    start = shape(row[:16])
    begins_alike = len(start.strip()) > 4 and start == shape(before[:16])
    return begins_alike or bool(_STARTS_ANEW.match(row) or _PREFIX.match(row))


def _without_prefixes(number: int, raw: str, hosts: set[str], counts_lines: bool) -> Line:
    line, start = Line(number, "", raw), 0
    for _ in range(_MAX_PREFIXES):
        found = _PREFIX.match(raw, start)
        if not found or (found["host"] and (raw[start] == " " or not _is_a_host(found["host"], hosts))):
            break
        if found["rank"]:
            line.rank = int(found["rank"])
        elif label := found["label"] or (not counts_lines and found["number"]):
            line.label = int(label) if int(label) < MAX_RANKS else None
        elif worker := found["axes"] or ("Worker" in (found["actor"] or "") and found["actor"]):
            places = _AXIS.findall(worker)
            line.label = int(places[0]) if len(places) == 1 else line.label
        line.writer = found["actor"] or found["axes"] or found["pod"] or found["host"] or line.writer
        start = found.end()
    line.text = raw[start:].rstrip()
    if "`" in line.text:
        line.text = "" if line.text.strip("` ") in ("", "text", "python", "bash", "shell") else line.text.strip("`")
    return line


def _is_a_host(name: str, frequent: set[str]) -> bool:
    """And not `torch.OutOfMemoryError`, or a word of prose."""
    return not name.endswith(("Error", "Exception")) and (name in frequent or any(map(str.isdigit, name)))


def shape(text: str) -> str:
    """What stays the same when a message comes again."""
    return text.translate(_NO_DIGITS)


def squeezed(text: str) -> str:
    return "".join(text.lower().split())


def phrase(pattern: str) -> re.Pattern[str]:
    """For squeezed text: in lower case, and its spaces are only for the eye."""
    return re.compile(pattern, re.VERBOSE)


class Squeezed:
    """All lines as one string without white space, in which a message is found however it was wrapped."""

    def __init__(self, lines: list[Line]) -> None:
        self.lines = lines
        parts = [squeezed(line.text) for line in lines]
        self.text = "".join(parts)
        self._ends = list(accumulate(map(len, parts)))

    def lines_up_to(self, number: int) -> int:
        """How many have that number or a lower one."""
        return bisect_right(self.lines, number, key=lambda line: line.number)

    def claim(self, start: int, end: int) -> Line:
        """The line at `start`. It and those up to `end` count as understood."""
        first = bisect_right(self._ends, start)
        for line in self.lines[first : bisect_right(self._ends, end - 1) + 1]:
            line.known = True
        return self.lines[first]

    def find(self, pattern: re.Pattern[str]) -> Iterator[tuple[Line, re.Match[str]]]:
        return ((self.claim(*found.span()), found) for found in pattern.finditer(self.text))
