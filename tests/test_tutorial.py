"""The commands of docs/tutorial.md, as they stand there, typed into one shell."""

import re

import pytest

from tests.support.jobs import ROOT, dump_at_rest, started, wait_until
from tests.support.manual import blocks, is_from

pytestmark = [pytest.mark.live, pytest.mark.patient]

TUTORIAL = ROOT / "docs" / "tutorial.md"
THEIR_FOLDER = "/srv/job"


def enter(shell, commands):
    """The status of the last command, and what they all printed."""
    before = len(shell.log)
    shell.process.stdin.write(f'{{\n{commands}\n}} < /dev/null; echo "[status $?]"\n'.encode())
    shell.process.stdin.flush()
    ended = wait_until(lambda: re.search(r"\[status (\d+)\]\n", shell.log[before:]), 240, lambda: shell.log[-4000:])
    return int(ended[1]), ended.string[: ended.start()]


def as_printed(report, folder):
    """For the reader: a busy machine takes longer over a look, and beneath pytest a report names the test."""
    report = re.sub(r"In the test .*\n", "", report)
    return re.sub(r"(no progress for at least) .*", r"\1 2 s", report.replace(str(folder), THEIR_FOLDER))


def test_from_the_demo_to_the_fix(tmp_path):
    demo, start, dump, end, catch, fix = blocks(TUTORIAL, "sh")
    report_shown, patch_shown = blocks(TUTORIAL, "text")
    (script,), (on_the_front_page,) = blocks(TUTORIAL, "python"), blocks(ROOT / "README.md", "text")
    (tmp_path / "train.py").write_text(script)
    patch = tmp_path / "fix.patch"

    with started(["bash"], tmp_path) as shell:
        status, output = enter(shell, demo)
        assert status == 0 and "HUNG" in output, output

        enter(shell, start)
        assert "Traceback" not in (log := (tmp_path / "train.log").read_text()), log
        status, output = enter(shell, dump)
        if status == 0:  # on a busy machine the job may still be on its way to the deadlock
            dump_at_rest(enter(shell, "echo $job")[1].strip())
            status, output = enter(shell, dump)
        assert status == 3, output
        assert is_from(report_shown, as_printed(output, tmp_path)), output
        assert is_from(on_the_front_page, as_printed(output, tmp_path)), output
        assert is_from(patch_shown, first_patch := patch.read_text())
        enter(shell, end)

        patch.unlink()
        status, output = enter(shell, catch)
        assert status == 124 and "Rank 1 skipped vision_tower" in output, output
        assert patch.read_text() == first_patch

        status, output = enter(shell, fix)
        assert status == 0 and output.count("step 5 done") == 2, output
        wait_until(lambda: [each.pid for each in shell.processes()] == [shell.pid], what="the shell to be alone")
