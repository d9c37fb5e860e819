"""Files as they arrive: packed, in folders, or not fit to be read."""

import gzip
import json
import os
import pickle

import pytest

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.errors import CannotLook
from hangdoc.supervise import analyze
from tests.support.mock_channels import dump, entry
from tests.support.pastes import watchdog, watchdogs

LOG = watchdogs([0, 1]) + watchdog(2, operation="BROADCAST")


def diagnosed(path):
    return diagnose(analyze.load([str(path)], []))


@pytest.mark.parametrize(
    "data", [LOG.encode("utf-8-sig"), LOG.encode("utf-16"), gzip.compress(LOG.encode("utf-16"))], ids=range(3)
)
def test_log_as_it_may_arrive(tmp_path, data):
    (tmp_path / "log").write_bytes(data)
    assert diagnosed(tmp_path / "log").findings[0].suspect_ids == ["2"]


@pytest.mark.parametrize("form", [bytes, lambda data: json.dumps(pickle.loads(data)).encode()], ids=["pickle", "json"])
def test_folder_of_recorder_dumps_with_a_rank_missing(tmp_path, form):
    for rank, operation in {0: "all_gather", 1: "broadcast", 3: "all_gather"}.items():
        (tmp_path / f"any-{rank}").write_bytes(form(dump(entry(4, operation, 9))))
    (tmp_path / "weights").write_bytes(pickle.dumps(os.getcwd))
    os.mkfifo(tmp_path / "pipe")
    found = diagnosed(tmp_path)
    assert (found.verdict, found.findings[0].id, found.findings[0].suspect_ids) == (
        "hung",
        "collective-mismatch",
        ["1"],
    )
    assert "Left out" in found.notes[-1] and "names a class or function" in found.notes[-1]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (pickle.dumps({"entries": [os.getcwd]}, 0), "not a whole"),
        (pickle.dumps({"entries": [os.getcwd]}, 1), "is a pickle"),
        *((pickle.dumps({"entries": [os.getcwd]}, protocol), "names a class or function") for protocol in (2, 5)),
        (b"\x80\2" + b"(" * 1000, "nested more than 100 deep"),
        (b'{"pg_config": {}, "x": ' + b"[" * 100_000, "nested too deep"),
        (b'[{"pid": ' + b"[" * 100_000, "nested too deep"),
        (b"\x80\2" + b"N" * (2 << 20), "larger than 1 MB"),
        (b'{"schema": 1, "verdict": "hung"}', "is a report"),
        (b'```json\n{"format":"hangdoc-snapshot","version":1}\n```', "a snapshot with other text around it"),
    ],
    ids=range(10),
)
def test_refusal(tmp_path, monkeypatch, data, words):
    monkeypatch.setattr(analyze, "MAX_DUMP_BYTES", 1 << 20)
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(CannotLook, match=words):
        diagnosed(tmp_path / "bad")
