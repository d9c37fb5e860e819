"""What hangdoc says of each recording. A change needs its reason in the commit: pytest --snapshot-update."""

import zlib

import pytest

from tests.support.constructed import recorded, report_of
from tests.support.jobs import SNAPSHOTS
from tests.support.text_file import TextFile


def frozen(finding):
    place = finding["location"] and f"{finding['location']['file'].rpartition('/')[2]}:{finding['location']['line']}"
    edits = [edit for fix in finding["fixes"] for edit in fix["edits"]]
    written = f"{zlib.crc32(repr(edits).encode()):08x}" if edits else None
    return f"{finding['id']} {finding['confidence']} {finding['suspect_ranks']} at {place} edits {written}"


@pytest.mark.parametrize("timing", ["gloo", "nccl"])
def test_findings(timing, snapshot):
    folder, lines = "" if timing == "gloo" else f"{timing}/", []
    for name in sorted(path.stem for path in (SNAPSHOTS / folder).glob("*.json")):
        report = report_of(recorded(folder + name))
        lines.append(f"{name}: {'; '.join([report['verdict'], *map(frozen, report['findings'])])}\n")
    assert "".join(lines) == snapshot(extension_class=TextFile)
