"""The report for programs. docs/reference.md describes it; fields may be added, never renamed or dropped."""

from __future__ import annotations

import json
from dataclasses import asdict

from hangdoc.diagnose.model.result import Diagnosis, Finding, Fix, Group, RankSummary
from hangdoc.evidence.container import Container
from hangdoc.evidence.mesh import shared_place
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.redaction import json_without_secrets
from hangdoc.evidence.snapshot import Rank
from hangdoc.report.fixes import edit_heading, in_order

SCHEMA = 1
_MOST_INDENTED = 10_000


def render(diagnosis: Diagnosis) -> str:
    """Indenting takes Python's slow encoder, and nobody reads so many ranks by eye."""
    indent = 2 if len(diagnosis.ranks) <= _MOST_INDENTED else None
    return json_without_secrets(json.dumps(as_dict(diagnosis), indent=indent)) + "\n"


def as_dict(diagnosis: Diagnosis) -> dict[str, object]:
    ending = diagnosis.ending
    return {
        "schema": SCHEMA,
        "verdict": diagnosis.verdict,
        "reason": diagnosis.reason,
        "stall_seconds": _plain(diagnosis.stall_seconds),
        "still_seconds": diagnosis.still_seconds,
        "output_age_seconds": diagnosis.output_age_seconds,
        "step": diagnosis.step,
        "world_size": diagnosis.world_size,
        "ranks": [_rank(summary) for summary in diagnosis.ranks],
        "missing_ranks": sorted(rank for missing in diagnosis.missing for rank in missing.ranks),
        "missing": [{"ranks": missing.ranks, "reason": missing.reason} for missing in diagnosis.missing],
        "unread_hosts": [
            {"host": gap.host, "reason": gap.reason, "detail": gap.detail, "ranks": gap.ranks} for gap in diagnosis.gaps
        ],
        "groups": [_group(group) for group in diagnosis.groups],
        "findings": [_finding(finding) for finding in diagnosis.findings],
        "notes": diagnosis.notes,
        "next_steps": diagnosis.next_steps,
        "test": diagnosis.test,
        **({"job_exit_status": ending.status, "ended_by": ending.by} if ending else {}),
    }


def _plain(seconds: float) -> float:
    return int(seconds) if float(seconds).is_integer() else seconds


def _numbers(ids: list[str]) -> list[int]:
    return sorted(int(id) for id in ids if id.isdecimal())


def _rank(summary: RankSummary) -> dict[str, object]:
    rank = summary.rank
    return {
        "id": rank.id,
        "rank": rank.rank,
        "host": rank.host,
        "pid": rank.pid,
        "container": rank.container and _container(rank.container, rank),
        "mesh": shared_place([rank.mesh]) or None,
        "source": rank.source,
        "state": summary.state,
        "doing": summary.doing,
        "step": summary.step,
        "python": rank.python,
        "problem": rank.problem,
        "children": [{"pid": child.pid, "name": child.name, "state": child.state} for child in rank.children],
    }


def _container(container: Container, rank: Rank) -> dict[str, object]:
    return {
        "runtime": container.runtime,
        "name": container.name,
        "pid": container.pid,
        "host_pid": None if container.hides_host_pids else rank.pid,
        "versions": rank.versions,
    }


def _group(group: Group) -> dict[str, object]:
    frames = [
        {
            "function": shown.frame.function,
            "file": shown.frame.file if shown.origin == "user" else shown.frame.short_file or shown.frame.file,
            "line": shown.frame.line,
            "origin": shown.origin,
        }
        for shown in group.frames
    ]
    return {
        "ranks": _numbers(group.ids),
        "ids": group.ids,
        "thread": group.thread,
        "frames": frames,
        "parts_at": group.parts_at,
    }


def _finding(finding: Finding) -> dict[str, object]:
    read = [(found.expression, ids, value) for found in finding.values for ids, value in found.values]
    values = [{"expression": text, "ranks": _numbers(ids), "ids": ids, "value": value} for text, ids, value in read]
    told = [f"`{text}` is {value} on {name_ranks(ids)}." for text, ids, value in read]
    return {
        "id": finding.id,
        "confidence": finding.confidence,
        "summary": finding.summary,
        "explanation": finding.explanation,
        "suspect_ranks": _numbers(finding.suspect_ids),
        "suspect_ids": finding.suspect_ids,
        "fault": finding.fault,
        "suspect_hosts": finding.suspect_hosts,
        "pattern": finding.pattern or None,
        "lies_in": {"code": "code", "machine": "host"}.get(finding.fault),
        "exclude_hosts": finding.exclude_hosts,
        "location": asdict(finding.location) if finding.location else None,
        "related_locations": [asdict(location) for location in finding.related_locations],
        "modules": finding.modules,
        "step": finding.step,
        "values": values,
        "evidence": [*finding.first_divergence, *told, *finding.evidence],
        "chain": [asdict(link) for link in finding.chain],
        "fixes": [_fix(fix) for fix in finding.fixes],
    }


def _fix(fix: Fix) -> dict[str, object]:
    code = [line for edit in in_order(fix.edits) for line in (edit_heading(edit), *edit.lines)]
    detail = "\n".join(filter(None, [fix.detail, *code, *fix.example]))
    return {"title": fix.title, "detail": detail, "cost": fix.cost, "edits": [asdict(edit) for edit in fix.edits]}
