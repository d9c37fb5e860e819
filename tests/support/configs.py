"""Gives a snapshot a config, and picks the fixes from its report."""

from msgspec.structs import replace

from hangdoc.evidence.config import Config, Options
from tests.support.constructed import report_of


def fixes(snapshot):
    report = report_of(snapshot)
    assert report["notes"] == []
    return report["findings"][0]["fixes"]


def configured(snapshot, **changes):
    changed = replace(snapshot.ranks[0].config or Config("/job"), **changes)
    for rank in snapshot.ranks:
        rank.config = changed
    return snapshot


def yaml(**settings):
    return Options("/job/t.yaml", 2, settings)


def written(fix):
    return [(edit["file"], edit["line"], edit["replaces"], edit["lines"]) for edit in fix["edits"]]
