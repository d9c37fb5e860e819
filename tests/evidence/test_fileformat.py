import json

import pytest
from msgspec.structs import replace

from hangdoc.evidence import fileformat
from hangdoc.evidence.outline import outline_of
from hangdoc.evidence.ranges import name_ranks
from tests.support.constructed import report_of
from tests.support.jobs import ROOT


@pytest.mark.parametrize("version", range(1, fileformat.VERSION + 1))
def test_every_released_format_opens(version):
    data = (ROOT / "fixtures" / "formats" / f"v{version}.json").read_bytes()
    assert json.loads(data)["version"] == version
    (finding,) = report_of(fileformat.decode(data))["findings"]
    assert (finding["suspect_ranks"], finding["modules"], finding["step"]) == ([1], ["trunk.ears", "trunk.bridge"], 3)
    assert finding["values"][0]["value"] == "None"
    assert finding["fixes"][0]["edits"]


def test_saved_job_with_a_dead_host_opens():
    """Its other ranks are in DDP's backward, where no frame shows a collective."""
    report = report_of(fileformat.decode((ROOT / "fixtures" / "formats" / "v1-hosts.json").read_bytes()))
    assert (report["verdict"], report["findings"][0]["exclude_hosts"]) == ("waiting", "node1")
    assert [rank["host"] for rank in report["ranks"]] == ["node0", "node2"]


@pytest.mark.parametrize("kind", ["", "-hosts"])
def test_current_format_opens_whole(kind):
    data = (ROOT / "fixtures" / "formats" / f"v{fileformat.VERSION}{kind}.json").read_bytes()
    saved, again = json.loads(data), json.loads(fileformat.encode(fileformat.decode(data)))
    for before, after in zip(threads(saved), threads(again), strict=True):
        before.setdefault("frame_digests", after["frame_digests"])
    assert again == saved


def threads(file):
    return [thread for rank in file["snapshot"]["ranks"] for sample in rank["samples"] for thread in sample["threads"]]


def by_outline(data):
    outline, read = outline_of(data)
    return replace(outline, ranks=list(map(read, outline.ranks)))


@pytest.mark.parametrize("read", [fileformat.decode, by_outline])
def test_one_digest_of_a_thread_becomes_one_for_each_frame(read):
    file = json.loads((ROOT / "fixtures" / "formats" / "v1.json").read_bytes())
    first = file["snapshot"]["ranks"][0]["samples"][0]
    file["snapshot"]["ranks"][0]["samples"] = [
        {"time": time, "threads": [first["threads"][0] | {"locals_digest": digest}]}
        for time, digest in enumerate("aab")
    ]
    snapshot = read(json.dumps(file).encode())
    before, stayed, moved = (sample.threads[0] for sample in snapshot.ranks[0].samples)
    assert len(before.frame_digests) == len(snapshot.stacks[before.stack])
    assert before.frame_digests == stayed.frame_digests and set(before.frame_digests).isdisjoint(moved.frame_digests)


@pytest.mark.parametrize(
    ("ids", "text"),
    [
        (["3"], "rank 3"),
        ([5, 0, 2, 1], "ranks 0-2,5"),
        (["10", "9", "pid 7"], "ranks 9-10, pid 7"),
        (["pid 7"], "pid 7"),
    ],
)
def test_ranks_fold(ids, text):
    assert name_ranks(ids) == text
