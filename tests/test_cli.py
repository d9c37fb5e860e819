import gzip
import json
import subprocess
import sys

import pytest

from hangdoc import cli
from tests.support.jobs import HANGDOC, SNAPSHOTS, hangdoc

HUNG = SNAPSHOTS / "speech.json"
DATA = HUNG.read_bytes()


@pytest.fixture
def call(tmp_path, monkeypatch, capfd):
    """In this process: starting hangdoc takes far longer than a refusal."""

    def call(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["hangdoc", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return subprocess.CompletedProcess(arguments, ending.value.code, *capfd.readouterr())

    return call


def assert_refused(done, words):
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
    assert len(done.stderr.splitlines()) == 2


def test_exit_status_and_report_files(tmp_path):
    done = hangdoc("analyze", HUNG, "--json", "--report", tmp_path / "a.json", "--report", tmp_path / "a.txt")
    assert (done.returncode, done.stderr) == (3, "")
    assert (tmp_path / "a.json").read_text() == done.stdout
    assert (tmp_path / "a.txt").read_text().startswith("HUNG at step 3")
    assert hangdoc("analyze", SNAPSHOTS / "lookalike-sleep.json").returncode == 0


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + DATA,
        DATA.decode().encode("utf-16"),
        gzip.compress(DATA),
        json.dumps(json.loads(DATA), indent=1, sort_keys=True).encode(),
    ],
    ids=["bom", "utf-16", "gzip", "reformatted"],
)
def test_snapshot_as_it_may_arrive(data):
    done = subprocess.run([*HANGDOC, "analyze", "-"], input=data, capture_output=True)
    expected = hangdoc("analyze", HUNG).stdout.replace(f"analyze {HUNG} --report", "analyze FILE... --report")
    assert (done.returncode, done.stdout.decode()) == (3, expected)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (bytes(range(256)), "is not text"),
        (DATA[:5000], "damaged or cut short"),
        (gzip.compress(DATA)[:500], "damaged or cut short"),
        (DATA.replace(b'"version":1', b'"version":99'), "format version 99"),
        (DATA.replace(b'"pending":[', b'"pending":[0,'), "does not fit its model"),
        (DATA.replace(b'"stack":"', b'"stack":"x'), "is absent"),
        (DATA.replace(b'"parent":0', b'"parent":50'), "has no parent"),
    ],
    ids=range(8),
)
def test_bad_snapshot(call, tmp_path, data, words):
    (tmp_path / "bad").write_bytes(data)
    assert_refused(call("analyze", tmp_path / "bad"), words)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["analyze", "absent.json"], "No such file"),
        (["analyze", "."], "Nothing in . can be read"),
        (["analyze", HUNG, SNAPSHOTS / "router.json"], "cannot be merged"),
        (["analyze", "a.json", "--report", "./a.json"], "would overwrite the input"),
        (["analyze", HUNG, "--report", "a.pdf"], "report format"),
        (["dump", "--save", "absent/a.json"], "there is no folder"),
        (["dump", "--save", "a.json", "--report", "a.json"], "both name"),
        (["watch", "--stall", "nan"], "is not a time"),
        (["watch", "--on-hang", " "], "is empty"),
        (["watch", "--on-hang", "mail -s 'hung"], "does not parse"),
        (["watch", "--on-hang", "absent-pager --now"], "starts with absent-pager"),
        (["watch", "--on-hang", "./absent.sh"], "starts with ./absent.sh"),
        (["explain", "uneven-step"], "Did you mean uneven-steps?"),
        (["explain", ""], "No kind of hang has the id ''"),
        (["explain", "../pages/unknown"], "No kind of hang has the id '../pages/unknown'"),
        (["explain", "two\nlines"], "lists them all"),
        (["demo", "--python", "absent"], "no program absent"),
    ],
)
def test_wrong_call(call, arguments, words):
    assert_refused(call(*arguments), words)


def test_refusal_of_the_real_command(tmp_path):
    assert_refused(hangdoc("analyze", "absent.json", cwd=tmp_path), "No such file")


def test_full_disk_does_not_cost_the_diagnosis(tmp_path):
    (tmp_path / "full.txt").symlink_to("/dev/full")
    done = hangdoc("analyze", HUNG, "--report", tmp_path / "full.txt")
    assert done.returncode == 3
    assert "Rank 1 skipped" in done.stdout and "No space left" in done.stderr


def test_ascii_terminal():
    done = hangdoc("analyze", HUNG, env={"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 3 and "Rank 1 skipped" in done.stdout


def test_hangdoc_never_imports_a_framework():
    program = "import hangdoc, pkgutil, sys\n"
    program += "for found in pkgutil.walk_packages(hangdoc.__path__, 'hangdoc.'): __import__(found.name)\n"
    program += "print('hangdoc.demo.run' in sys.modules, {'torch', 'deepspeed', 'numpy'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "True set()\n"


def test_collector_loads_no_library_for_the_terminal():
    command = [sys.executable, "-X", "importtime", "-m", "hangdoc", "collect"]
    done = subprocess.run(command, input="", capture_output=True, text=True)
    assert done.returncode == 0 and "#hangdoc-hello" in done.stdout
    assert not {"typer", "rich"} & {line.split()[-1] for line in done.stderr.splitlines()}


def test_help_cuts_no_summary_short():
    commands = hangdoc("--help").stdout.partition("Commands:")[2]
    assert "report why and end it" in commands
    assert "..." not in commands


def test_help_imports_no_command():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hangdoc", "--help"], capture_output=True, text=True
    )
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "explain" in done.stdout
    assert {name for name in imported if name.startswith("hangdoc.")} == {"hangdoc.cli", "hangdoc.errors"}
