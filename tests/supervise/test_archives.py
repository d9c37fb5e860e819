"""Archives and compressed files give what the files in them give."""

import bz2
import gzip
import io
import lzma
import stat
import subprocess
import sys
import tarfile
import zipfile

import pytest

from hangdoc.errors import CannotLook
from hangdoc.readers import archives
from hangdoc.supervise import analyze
from tests.support.constructed import SNAPSHOTS
from tests.support.mock_channels import dump, entry
from tests.support.packing import as_tar, as_zip, what_was_read
from tests.support.pastes import call, py_spy, watchdogs

FOLDER = {
    "logs/stacks-2.txt": py_spy(call("barrier"), 1).encode(),
    "logs/stacks-1.txt": py_spy(call("all_reduce"), 1).encode(),
    "logs/rank2.log.gz": gzip.compress(py_spy(call("broadcast")).encode()),
    "logs/trace_3.bz2": bz2.compress(dump(entry(4, "all_gather", 9))),
    "logs/model.pt": as_zip({"model/data.pkl": b"\x80\2N."}),
    "logs/empty.err": b"",
    "logs/.hidden": watchdogs([7]).encode(),
    "__MACOSX/logs/rank2.log": watchdogs([7]).encode(),
}
PACKINGS = {
    "tar": as_tar,
    "tar.gz": lambda files: gzip.compress(as_tar(files)),
    "tar.xz": lambda files: lzma.compress(as_tar(files)),
    "tar.bz2": lambda files: bz2.compress(as_tar(files)),
    "zip": as_zip,
    "zip of a tar.gz": lambda files: as_zip({"logs.tgz": gzip.compress(as_tar(files))}),
}
LOG = watchdogs(range(3000)).encode()


@pytest.fixture
def load(tmp_path):
    def load(data):
        (tmp_path / "given").write_bytes(data)
        return analyze.load([str(tmp_path / "given")], [])

    return load


@pytest.mark.parametrize("name", PACKINGS)
def test_archive_is_read_as_its_folder_is(tmp_path, load, name):
    for path, data in FOLDER.items():
        (tmp_path / "job" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "job" / path).write_bytes(data)
    found = load(PACKINGS[name](FOLDER))
    assert what_was_read(found) == what_was_read(analyze.load([str(tmp_path / "job")], []))
    assert [rank.id for rank in found.ranks] == ["1", "2", "3"]
    refusals = [each.refusal for each in found.outside.files.logs if each.refusal]
    assert refusals == ["it is empty.", "it is a PyTorch checkpoint, not a log."]


@pytest.mark.parametrize("name", ["tar.xz", "zip"])
def test_archive_on_standard_input(name):
    command = [sys.executable, "-m", "hangdoc", "analyze", "-"]
    done = subprocess.run(command, input=PACKINGS[name]({"job.log": watchdogs([0, 1]).encode()}), capture_output=True)
    assert done.returncode == 3 and b"job.log" in done.stdout


def test_snapshot_in_an_archive(load):
    data = (SNAPSHOTS / "lookalike-sleep.json").read_bytes()
    assert load(as_zip({"saved.json": data, "job.log": LOG[:999]})) == load(data)


def test_gzip_of_several_members(load):
    assert len(load(gzip.compress(LOG[:5000]) + gzip.compress(LOG[5000:])).ranks) == 3000


@pytest.mark.parametrize(
    "pack", [gzip.compress, lzma.compress, lambda data: bz2.compress(data, 1), lambda data: as_tar({"a.log": data})]
)
def test_what_is_cut_short_is_read_as_far_as_it_goes(load, pack):
    data = pack(LOG)
    whole, cut = load(data), load(data[: len(data) * 2 // 3])
    assert [each.outside.files.logs[0].cut_short for each in (whole, cut)] == [False, True]
    assert 1000 < len(cut.ranks) < 2500


def test_tar_that_is_cut_between_two_files(load):
    [file] = load(as_tar({"a.log": LOG[:500], "b.log": LOG[:500]})[:1100]).outside.files.logs
    assert file.cut_short and file.name.endswith("/a.log")


def test_tar_whose_header_claims_more_than_any_disk_holds(load):
    header = tarfile.TarInfo("a.log")
    header.size = 1 << 80
    assert load(header.tobuf(tarfile.GNU_FORMAT) + LOG[:500]).outside.files.logs[0].cut_short


def test_links_are_not_followed(tmp_path, load):
    (tmp_path / "secret").write_bytes(LOG)
    tarred, zipped = io.BytesIO(), io.BytesIO()
    link, other = tarfile.TarInfo("job.log"), zipfile.ZipInfo("job.log")
    link.type, link.linkname, other.external_attr = tarfile.SYMTYPE, str(tmp_path / "secret"), stat.S_IFLNK << 16
    with tarfile.open(fileobj=tarred, mode="w") as tar, zipfile.ZipFile(zipped, "w") as archive:
        tar.addfile(link)
        archive.writestr(other, link.linkname)
    for data in (tarred, zipped):
        with pytest.raises(CannotLook, match="Nothing in"):
            load(data.getvalue())


def nested(times):
    return gzip.compress(nested(times - 1)) if times else LOG[:999]


BLANK = b"\n" * (3 << 20)
REFUSALS = {
    "checkpoint": (FOLDER["logs/model.pt"], "is a PyTorch checkpoint"),
    "damaged": (gzip.compress(LOG)[:-8] + b"12345678", "is damaged"),
    "cut zip": (as_zip(FOLDER)[:-40], "zip file that is damaged or cut short"),
    "cut bz2": (bz2.compress(LOG)[:200], "nothing of it can be unpacked"),
    "nested": (nested(5), "packed more than 4 times"),
    "bomb": (gzip.compress(BLANK), "200 times its size"),
    "bomb in a zip": (as_zip({"a": BLANK}), "200 times its size"),
    "bombs in a tar": (as_tar({name: lzma.compress(BLANK) for name in "abc"}), "200 times its size"),
    "many": (as_zip({f"{number}": b"" for number in range(4100)}), "more than 4096 files"),
    "zstd": (b"\x28\xb5\x2f\xfd" + bytes(20), "is packed with zstd" if sys.version_info < (3, 14) else "is "),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusal(load, monkeypatch, name):
    monkeypatch.setattr(archives, "MAX_BYTES_AT_ANY_RATIO", 2 << 20)
    with pytest.raises(CannotLook, match=REFUSALS[name][1]):
        load(REFUSALS[name][0])
