"""Secrets that are planted in a command, a test's parameters and the source reach no output, and files stay private."""

import json
import os
import stat

import pytest

from tests.support import machine
from tests.support.jobs import HANGDOC, SNAPSHOTS, hangdoc, started
from tests.support.standin import at_the_start, prepare, standin

pytestmark = [pytest.mark.live, pytest.mark.light]

REPORTS = [f"report.{kind}" for kind in ("json", "xml", "md", "html", "txt")]
TO_ALL = [*(word for name in REPORTS for word in ("--report", name)), "--save", "saved.json", "-v"]
SUITE = """
import subprocess, sys, pytest

@pytest.mark.parametrize(
    ("stage", "key", "mode", "url", "split", "token"),
    [("zero3", "5e5a3e" * 6, "eval", "https://ci:open-sesame@db.invalid/runs", "val", "hf_" + "Sesame7" * 5)],
)
def test_train(stage, key, mode, url, split, token):
    subprocess.Popen([sys.executable, "torchrun", "4", "train.py"], stdin=subprocess.PIPE).wait()
"""


def outputs_of_run(folder, command, status, more=()):
    on_github = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(folder / "summary")}
    with started([*HANGDOC, "run", *TO_ALL, "--on-hang", "cat > hook", "--", *command], folder, on_github) as job:
        job.finish(60, status)
    return {"terminal": job.log, **{name: (folder / name).read_text() for name in (*REPORTS, *more)}}


def holding(word, outputs):
    return [name for name, text in outputs.items() if word in text.lower()]


@pytest.mark.parametrize(
    "command",
    [
        ["WANDB_API_KEY=sesame", "absent-program"],
        ["DB=sesame absent-program train.py"],
        ["absent-program --token sesame"],
        ["absent-program\n--login 'sesame' ./train.py"],
    ],
)
def test_command_that_cannot_start_is_not_repeated(command, tmp_path):
    assert holding("sesame", outputs_of_run(tmp_path, command, 127)) == []


def test_program_that_is_there_is_named_in_full(tmp_path):
    (tmp_path / "my script").touch()
    assert "Cannot run ./my script: " in outputs_of_run(tmp_path, ["./my script"], 126)["terminal"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["run -- DB=sesame train"],
        ["run", "--login sesame", "train"],
        ["watch", "--", "1", "train", "--login", "sesame"],
    ],
)
def test_command_in_the_wrong_place_is_not_repeated(arguments):
    done = hangdoc(*arguments)
    assert "Error: " in done.stderr and "sesame" not in done.stdout + done.stderr


def test_hang_in_a_test_shows_no_secret_of_the_command_the_parameters_or_the_source(tmp_path):
    secrets = """
    pw = given = "sesame"
    assert pw == "sesame" and given in ("sesame", "sesame2")
    """
    branch = ("if images is not None:", 'if images is not None and os.sep != "sesame" and mode == "eval":')
    prepare(tmp_path, at_the_start(secrets), branch, ("import os\n", 'import os\nmode = "eval"\n'))
    (tmp_path / "test_suite.py").write_text(SUITE)
    command = ["sh", "-c", "WANDB_API_KEY=sesame pytest -q -p no:cacheprovider test_suite.py >/dev/null"]
    outputs = outputs_of_run(tmp_path, command, 124, more=("saved.json", "summary", "hook"))
    assert holding("sesame", outputs) == holding("5e5a3e", outputs) == []
    assert "::error " in outputs["terminal"]
    name = "test_suite.py::test_train[zero3-…-eval-https://…@db.invalid/runs-val-…]"
    assert json.loads(outputs["report.json"])["test"] == name
    assert holding("runs-val", outputs) == list(outputs)
    assert 'mode == "eval"' in outputs["hook"] and "given in" in outputs["saved.json"]


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_files_keep_their_mode(tmp_path):
    modes = {"saved.json": 0o600, "report.md": 0o600, "report.txt": 0o664}
    for name, mode in modes.items():
        (tmp_path / name).touch()
        (tmp_path / name).chmod(mode)
    with standin(tmp_path) as job:
        hangdoc("dump", job.pid, *TO_ALL, cwd=tmp_path, umask=0o027)
    assert all((tmp_path / name).stat().st_size for name in modes)
    assert {name: mode_of(tmp_path / name) for name in (*modes, "report.json")} == {**modes, "report.json": 0o640}


@machine.needs_root
@pytest.mark.parametrize("prefix", [[], ["setpriv", "--bounding-set=-chown"]], ids=["replaced", "in-place"])
def test_file_keeps_its_owner_and_group(prefix, tmp_path):
    (report := tmp_path / "report.txt").touch(0o640)
    os.chown(report, 12345, 12346)
    done = hangdoc("analyze", SNAPSHOTS / "speech.json", "--report", report, prefix=prefix)
    assert report.read_text().startswith("HUNG"), done.stderr
    assert (report.stat().st_uid, report.stat().st_gid, mode_of(report)) == (12345, 12346, 0o640)
