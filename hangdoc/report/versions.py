"""The versions that whoever reads an issue will ask for."""

from __future__ import annotations

from hangdoc import __version__
from hangdoc.diagnose.model.result import Diagnosis
from hangdoc.evidence.ranges import name_ranks

_FIRST = ("torch", "deepspeed", "transformers")
_MOST_RELEASES = 4


def versions(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    """Names and versions. Ranks are named only where they disagree, which may itself be the cause."""
    found: dict[str, dict[str, list[str]]] = {}
    for rank in (summary.rank for summary in diagnosis.ranks):
        for name, version in (*rank.versions.items(), *([("Python", rank.python)] if rank.python else ())):
            found.setdefault(name, {}).setdefault(version, []).append(str(rank.id))
    names = [name for name in _FIRST if name in found] + sorted(found.keys() - {*_FIRST, "Python"})
    told = [(name, _releases(found[name])) for name in names]
    if "torch" not in found:
        told.insert(0, ("torch", "not in the files" if diagnosis.from_files else "not read"))
    if "Python" in found:
        told.append(("Python", _releases(found["Python"])))
    return [*told, ("hangdoc", __version__)]


def _releases(ranks: dict[str, list[str]]) -> str:
    if len(ranks) == 1:
        return next(iter(ranks))
    told = [f"{version} on {name_ranks(ids)}" for version, ids in ranks.items()]
    return "; ".join(told[:_MOST_RELEASES]) + "; and others" * (len(told) > _MOST_RELEASES)
