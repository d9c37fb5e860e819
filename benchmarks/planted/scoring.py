"""Compares reports with what was planted, and makes the table."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from benchmarks.planted.generate import Truth

Finding = dict[str, Any]


@dataclass(frozen=True)
class Score:
    name: str
    truth: Truth
    findings: list[Finding]
    error: str = ""  # why hangdoc gave no report, which is a miss

    def _matches(self, finding: Finding) -> bool:
        return finding["id"] == self.truth.kind and sorted(finding["suspect_ranks"]) == self.truth.suspects

    @property
    def right(self) -> bool:
        return bool(self.findings) and self._matches(self.findings[0])

    @property
    def right_line(self) -> bool:
        return self.right and _place(self.findings[0]) in self.truth.lines

    @property
    def wrong_with_high(self) -> bool:
        """Any finding counts, not only the first."""
        return any(each["confidence"] == "high" and not self._matches(each) for each in self.findings)


def _place(finding: Finding) -> str:
    location = finding["location"]
    return f"{PurePath(location['file']).name}:{location['line']}" if location else "no line"


def planted(truth: Truth) -> str:
    step = "" if truth.step is None else f", step {truth.step}"
    return f"{truth.kind} {truth.suspects} ({truth.variant}, {truth.framework}, {truth.world} ranks{step})"


def _row(title: str, scores: list[Score]) -> str:
    with_a_line = sum(bool(each.truth.lines) for each in scores)
    lines = f"{sum(each.right_line for each in scores)} of {with_a_line}" if with_a_line else "-"
    right, wrong = sum(each.right for each in scores), sum(each.wrong_with_high for each in scores)
    return f"| {title} | {len(scores)} | {right} | {lines} | {wrong} |"


def _miss(score: Score) -> str | None:
    if not score.right or score.wrong_with_high:
        found = "; ".join(f"{each['id']} {each['suspect_ranks']} ({each['confidence']})" for each in score.findings)
        return f"- {score.name}: planted {planted(score.truth)}, found {found or score.error or 'nothing'}"
    if score.truth.lines and not score.right_line:
        lines = " or ".join(score.truth.lines)
        return f"- {score.name}: right, but at {_place(score.findings[0])} and not {lines}: {planted(score.truth)}"
    return None


def table(scores: list[Score]) -> str:
    kinds = sorted({each.truth.kind for each in scores})
    return "\n".join(
        [
            "| kind | jobs | right | right line | wrong with `high` |",
            "| --- | ---: | ---: | ---: | ---: |",
            *(_row(f"`{kind}`", [each for each in scores if each.truth.kind == kind]) for kind in kinds),
            _row("all", scores),
            "",
            *filter(None, map(_miss, scores)),
        ]
    )
