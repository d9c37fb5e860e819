"""A virtual environment for each framework, kept between runs."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.jobs import ROOT

HERE = Path(__file__).parent
NAMES = sorted(file.parent.name for file in HERE.glob("*/requirements.txt"))
KEPT = Path(os.environ.get("HANGDOC_ENVIRONMENTS", ROOT / ".ci" / ".cache" / "frameworks"))


def environment(name):
    """Its folder of programs."""
    wanted, installed, programs = HERE / name / "requirements.txt", KEPT / name / "installed.txt", KEPT / name / "bin"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        subprocess.run([sys.executable, "-m", "venv", KEPT / name], check=True)
        subprocess.run([programs / "pip", "install", "-q", "--no-compile", "-r", wanted], check=True)
        installed.write_text(wanted.read_text())
    return programs
