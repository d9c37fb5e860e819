"""`--report fix.patch`, from recordings of the jobs in another folder than they ran in."""

import re
import subprocess
from pathlib import Path

import pytest

from hangdoc.diagnose.pipeline.diagnosis import diagnose
from hangdoc.report import terminal
from hangdoc.supervise.output import delivery
from hangdoc.supervise.output.delivery import Output
from tests.support.constructed import recorded
from tests.support.fixes import PATCH, apply_patch
from tests.support.jobs import HANGDOC, SNAPSHOTS, hangdoc
from tests.support.scenarios import copy_jobs

_PRINTED = re.compile(r"^ {5}(?:Insert before|(Replace)) /job/(\S+):(\d+)(?:-(\d+))?.*\n\n((?:.+\n)+)", re.MULTILINE)


@pytest.fixture
def told(tmp_path, monkeypatch):
    copy_jobs(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(delivery, "tell", (lines := []).append)
    return lines


def write(name, *reports, change=lambda diagnosis: None):
    change(diagnosis := diagnose(snapshot := recorded(name)))
    assert Output(reports=[*map(Path, reports)], inputs=["hang.json"]).write_files(diagnosis, snapshot)
    return diagnosis


def test_the_printed_commands_make_the_printed_edits(told, tmp_path):
    report = hangdoc("analyze", SNAPSHOTS / "speech.json").stdout
    script = tmp_path / "speech_fusion.py"
    pasted = script.read_text().split("\n")
    edits = _PRINTED.findall(report.partition("\n  2. ")[0])
    for replaces, _, first, last, code in edits:
        pasted[int(first) - 1 : int(last or first) if replaces else int(first) - 1] = code.splitlines()
    commands = re.search(r"as a patch:\n +hangdoc (.*\n.*)", report)[1]
    subprocess.run(f"{' '.join(map(str, HANGDOC))} {commands}", shell=True, check=True, capture_output=True)
    assert edits and script.read_text() == "\n".join(pasted)
    again = hangdoc("analyze", SNAPSHOTS / "speech.json", "--report", PATCH)
    assert again.returncode == 3 and "patch -p1" not in again.stdout and not Path(PATCH).exists()
    assert again.stderr.startswith(f"hangdoc: No patch was written to fix.patch. {script} is not as it was")


def test_every_format_for_people_names_the_command(told):
    write("speech", PATCH, "a.txt", "a.md", "a.html")
    assert told == ["hangdoc: Wrote fix.patch. To apply it: patch -p1 < fix.patch"]
    assert all(
        re.search("patch -p1 (<|&lt;) fix.patch", Path(name).read_text()) for name in ("a.txt", "a.md", "a.html")
    )
    subprocess.run(["git", "apply", PATCH], check=True)


def test_without_an_edit_only_an_untouched_patch_of_ours_is_removed(told):
    write("speech", PATCH, "edited.patch")
    Path("edited.patch").write_text(Path(PATCH).read_text() + "+mine\n")
    diagnosis = write("rank-pause", PATCH, "edited.patch", "none.patch")
    assert not (Path(PATCH).exists() or Path("none.patch").exists())
    assert Path("edited.patch").read_text().endswith("+mine\n")
    assert all("The first fix is not an edit" in line for line in told[-3:])
    assert "is removed" in told[-3] and "is from before" in told[-2]
    assert "patch" not in terminal.render(diagnosis)


def test_the_user_is_told_where_the_patch_is_not_enough(told, tmp_path):
    write("speech", PATCH, "a.txt", change=lambda found: found.findings[0].fixes[0].example.append("export A=1"))
    for text in ("\n".join(told), Path(PATCH).read_text(), Path("a.txt").read_text()):
        assert "not enough" in text and "export A=1" in text
    apply_patch(tmp_path)


def test_a_later_writing_keeps_the_patch_that_the_user_has_applied(told, tmp_path):
    diagnosis, files = diagnose(snapshot := recorded("speech")), Output(reports=[Path(PATCH)])
    files.write_files(diagnosis, snapshot)
    apply_patch(tmp_path)
    files.write_files(diagnosis, snapshot)
    assert Path(PATCH).exists() and len(told) == 1
