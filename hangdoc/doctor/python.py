"""The job's Python, and where its torch is. torch is only looked for, which is quick."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, TimeoutExpired

from hangdoc.doctor.children import child
from hangdoc.errors import CannotLook

_SECONDS = 20.0
_MARK = "torch is in "
# Without the current folder on the path, where a checkout of torch is no torch.
_FIND = f"""
import sys
sys.path[:] = filter(None, sys.path)
import importlib.util
print({_MARK!r} + importlib.util.find_spec("torch").origin)
"""


@dataclass(frozen=True)
class Python:
    program: str
    torch: Path


def named(python: str) -> str:
    """Links are kept: a virtual environment's Python is one."""
    python = os.path.join(python, "bin/python") if os.path.isdir(python) and os.sep in python else python
    if (found := shutil.which(python)) is None:
        raise CannotLook(f"There is no program {python}.", "Give --python the path of the job's Python.")
    return os.path.abspath(found)


def candidates(given: str | None, environment: Mapping[str, str]) -> list[str]:
    """What `python` means in this shell, then what `torchrun` does, and last hangdoc's own."""
    if given:
        return [given]
    path = environment.get("PATH", "")
    found = [shutil.which(name, path=path) for name in ("python", "python3")]
    folders = [f"{environment[name]}/bin" for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if environment.get(name)]
    if torchrun := shutil.which("torchrun", path=path):
        folders.insert(0, os.path.dirname(os.path.realpath(torchrun)))
    found += [shutil.which("python", path=folder) for folder in folders]
    return list(dict.fromkeys(os.path.abspath(each) for each in (*found, sys.executable) if each))


def find(given: str | None, environment: Mapping[str, str]) -> Python | None:
    return next(filter(None, (_with_torch(each, environment) for each in candidates(given, environment))), None)


def _with_torch(program: str, environment: Mapping[str, str]) -> Python | None:
    with tempfile.TemporaryFile() as answer:
        try:
            with child([program, "-c", _FIND], environment, answer, DEVNULL) as process:
                process.wait(_SECONDS)
        except (OSError, TimeoutExpired):
            return None
        answer.seek(0)
        origin = os.fsdecode(answer.read()).partition(_MARK)[2].partition("\n")[0]
    return Python(program, Path(origin).parent) if origin else None
