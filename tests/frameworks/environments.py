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
    """Its folder of programs. A package that asks for gigabytes of CUDA is in without-dependencies.txt."""
    lists, installed, programs = sorted((HERE / name).glob("*.txt")), KEPT / name / "installed.txt", KEPT / name / "bin"
    wanted = "".join(file.read_text() for file in lists)
    if not installed.exists() or installed.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", KEPT / name], check=True)
        for file in lists:
            alone = ["--no-deps"] * (file.name == "without-dependencies.txt")
            subprocess.run([programs / "pip", "install", "-q", "--no-compile", *alone, "-r", file], check=True)
        installed.write_text(wanted)
    return programs
