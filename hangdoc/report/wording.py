"""What several formats say alike."""

from __future__ import annotations

import os
import shlex
import textwrap

from hangdoc.diagnose.model.result import Diagnosis, Finding, Location
from hangdoc.evidence.durations import duration
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.snapshot import Frame
from hangdoc.report import containers

MISSING_IN_SHORT = {"dead": "no longer running", "never-started": "never joined", "out-of-sight": "not read"}
_MISSING = {
    "dead": "no longer running",
    "never-started": "never started, or ended before joining",
    "out-of-sight": "not on this host, or not visible from here",
}


def first_finding(diagnosis: Diagnosis) -> Finding | None:
    return diagnosis.findings[0] if diagnosis.findings else None


def causes_and_alternatives(diagnosis: Diagnosis) -> tuple[list[Finding], list[Finding]]:
    """Of files, the later findings are alternatives to the first. Of a live job they are further causes."""
    findings = diagnosis.findings
    return (findings[:1], findings[1:]) if diagnosis.from_files else (findings, [])


def after_the_verdict(diagnosis: Diagnosis) -> str:
    """The rest of the headline."""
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
    return " · ".join(parts)


def circumstances(diagnosis: Diagnosis) -> list[str]:
    ending = diagnosis.ending.detail if diagnosis.ending else ""
    return list(filter(None, [ending, diagnosis.test and f"In the test {diagnosis.test}"]))


def gist(diagnosis: Diagnosis) -> str:
    """The report in one line."""
    finding = first_finding(diagnosis)
    place = f" ({finding.location.file}:{finding.location.line})" if finding and finding.location else ""
    test = f" in {diagnosis.test}" if diagnosis.test else ""
    return f"{diagnosis.verdict.upper()}{test}: {finding.summary if finding else diagnosis.reason}{place}"


def gaps_in_the_view(diagnosis: Diagnosis) -> list[str]:
    why = dict.fromkeys(_MISSING, "not asked for") if diagnosis.only_rank_asked_for else _MISSING
    why = why | {"out-of-sight": "on no host that was read"} if diagnosis.of_several_hosts else why
    why = dict.fromkeys(_MISSING, "not in the files") if diagnosis.from_files else why
    unread = [f"Not read: {name_ranks(missing.ranks)} ({why[missing.reason]})." for missing in diagnosis.missing]
    return unread + diagnosis.notes + containers.sentences(diagnosis)


def file_line(place: Location | Frame) -> str:
    return f"{os.path.basename(place.file)}:{place.line}"


def dedented(excerpt: list[tuple[int, str]]) -> list[tuple[int, str]]:
    texts = textwrap.dedent("\n".join(text for _, text in excerpt)).split("\n")
    return [(number, text) for (number, _), text in zip(excerpt, texts, strict=False)]


def excluding(hosts: str) -> str:
    return f"sbatch --exclude={shlex.quote(hosts)} ..."
