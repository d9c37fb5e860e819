"""hangdoc as users get it: in an environment of its own, without torch, away from the checkout."""

import re
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.support import machine
from tests.support.jobs import BIN, ROOT
from tests.support.terminal import terminal

pytestmark = [pytest.mark.live, pytest.mark.patient]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of the working tree, committed or not."""
    repository = folder / "repository"
    shutil.copytree(ROOT / "hangdoc", repository / "hangdoc")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "."],
    ):
        run(machine.program("git"), *arguments, cwd=repository)
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize(("source", "version"), [(wheel, "3.10"), (git_url, "3.13")])
def test_demo_runs_when_installed(source, version, tmp_path):
    run(machine.python(version), "-m", "venv", tmp_path / "env")
    run(tmp_path / "env/bin/pip", "install", source(tmp_path))
    (scratch := tmp_path / "scratch").mkdir()
    bare = {"cwd": scratch, "env": {"TMPDIR": str(scratch)}}
    done = run(tmp_path / "env/bin/hangdoc", "demo", **bare)
    assert "This is a stand-in" in done.stderr
    assert "Rank 2 skipped vision_tower, which ranks 0-1,3 ran." in done.stdout
    assert list(scratch.iterdir()) == []
    assert not [
        each for each in psutil.process_iter(["cmdline"]) if str(scratch) in " ".join(each.info["cmdline"] or [])
    ]
    refused = subprocess.run([tmp_path / "env/bin/hangdoc", "demo", "--real"], capture_output=True, text=True, **bare)
    assert refused.returncode == 2
    assert "needs torch and deepspeed" in refused.stderr


def test_uvx_keeps_its_python_from_the_job_and_the_reports_commands_can_be_typed(tmp_path):
    uvx = [BIN / "uvx", "--cache-dir", tmp_path / "cache", "--from", git_url(tmp_path), "hangdoc"]
    (own := tmp_path / "bin").mkdir()
    (own / "python").symlink_to(sys.executable)
    path = f"PATH={own}:/usr/bin:/bin"
    assert run("env", path, *uvx, "run", "--", "sh", "-c", "command -v python").stdout == f"{own}/python\n"
    with terminal(tmp_path) as screen:
        screen.enter("export", path)
        screen.enter(*uvx, "analyze", ROOT / "fixtures/snapshots/speech.json")
        screen.wait_for("status 3")
        screen.press("-l", re.search(r"in this shell: (.*)", screen.text)[1])
        screen.press("Enter")
        screen.enter("hangdoc", "analyze", ROOT / "fixtures/snapshots/speech.json")
        screen.wait_for("status 3", 2)
        assert screen.text.count("in this shell") == 1
