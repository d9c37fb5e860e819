"""hangdoc's collector in one file. It looks at a job for a few seconds, and writes a snapshot for `hangdoc analyze`.

    python3 THIS_FILE [PID] [--all-ranks] --save hang.json

It ends in a zip archive of hangdoc's modules, py-spy, nvidia-ml-py and PyYAML. They are used from memory; nothing is
installed.
"""

# Any Python 3 must get as far as the check of its version, so the syntax is old.
# ruff: noqa: UP036

import sys

# Python puts this file's folder first, which may be the job's, with a `random.py` of its own.
if __name__ == "__main__" and not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
    del sys.path[0]

import base64
import importlib
import importlib.util
import io
import zipfile
from typing import Any


class ArchiveImporter:
    """It comes before whatever the image has installed under the same names."""

    def __init__(self, members: "dict[str, bytes]") -> None:
        self._members = members

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        stem = name.replace(".", "/")
        for file in (stem + "/__init__.py", stem + ".py"):
            if file in self._members:
                loader = self  # type: Any
                return importlib.util.spec_from_loader(name, loader, origin=file, is_package=file != stem + ".py")
        return None

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        file = module.__file__ = module.__spec__.origin
        exec(compile(self._members[file], file, "exec", dont_inherit=True), module.__dict__)


ANOTHER_PYTHON = """Run it with another Python here, or from a container beside the job's:
  docker run --rm -i --pid=container:NAME --network=container:NAME --cap-add SYS_PTRACE python:3.12-slim \\
    python3 - < THIS_FILE > hang.json"""


def give_up(cause: str, remedy: str) -> None:
    sys.stderr.write("hangdoc: " + cause + "\n" + remedy + "\n")
    sys.exit(2)


def unpacked(packed: bytes) -> "dict[str, bytes]":
    """Its first line is for a reader."""
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(packed.partition(b"\n")[2]))) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def start(machine: str, packed: bytes) -> None:
    if sys.version_info < (3, 10):
        give_up("This file needs Python 3.10 or newer, and this is " + sys.version.split()[0] + ".", ANOTHER_PYTHON)
    for name in ("_ctypes", "zlib"):
        if importlib.util.find_spec(name) is None:
            give_up("This Python was built without " + name.lstrip("_") + ".", ANOTHER_PYTHON)
    try:
        members = unpacked(packed)
    except Exception:
        give_up("This file is damaged.", "Copy it again, or make another: hangdoc portable FILE")
    sys.meta_path.insert(0, ArchiveImporter(members))
    try:
        sys.exit(importlib.import_module("hangdoc.supervise.portable.main").main(machine, members.pop("py-spy")))
    except KeyboardInterrupt:
        sys.exit(130)
