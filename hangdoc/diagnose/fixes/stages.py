"""Fixes that were written for a job whose ranks all run the same lines, made safe for a pipeline."""

from __future__ import annotations

import re
from dataclasses import replace

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.model.result import Finding, Fix, Location
from hangdoc.diagnose.source.call_path import Level
from hangdoc.diagnose.source.syntax import Loop

_ADDS_A_COLLECTIVE = re.compile(r"\b(all_reduce|broadcast\w*)\((?!.*group=)")
_JOINS = re.compile(r"\.join\(\):")
_NEEDS_A_GROUP = "Not every stage may run these lines, so give their collective the group of the ranks that do."


def fit_to_stages(case: Case, finding: Finding) -> None:
    """DDP's Join answers no transfer, and a new collective of the whole job hangs where a stage does not get to it."""
    finding.fixes = [fix for fix in finding.fixes if not any(map(_JOINS.search, fix.example))]
    if not (finding.location and _every_stage_runs(case, finding.location)):
        finding.fixes = list(map(_with_a_group, finding.fixes))


def _with_a_group(fix: Fix) -> Fix:
    lines = [*fix.example, *(line for edit in fix.edits for line in edit.lines)]
    if not any(map(_ADDS_A_COLLECTIVE.search, lines)):
        return fix
    return replace(fix, detail=f"{_NEEDS_A_GROUP} {fix.detail}".strip(), edits=[], example=lines)


def _every_stage_runs(case: Case, place: Location) -> bool:
    return all(
        any(_is_around(level, place) for rank in stage.readable for level in case.call_path(rank).levels)
        for stage in case.stages
    )


def _is_around(level: Level, place: Location) -> bool:
    """Each stage has a model of its own, whatever their source shares."""
    around = level.scope.statements_around(place.line) if level.scope.file == place.file else []
    loops = [statement for statement in around if isinstance(statement, Loop)]
    return bool(loops) and loops[-1] in level.loops and not level.in_model
