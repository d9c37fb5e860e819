"""Makes the file: the loader, and at its end an archive of hangdoc's own modules and py-spy."""

from __future__ import annotations

import base64
import importlib.util
import io
import platform
import sys
import zipfile
from pathlib import Path

import yaml

import hangdoc
from hangdoc.collect.stacks import pyspy
from hangdoc.errors import CannotLook

_HERE = Path(__file__).parent
_NOT_FOR_COLLECTING = ("demo", "explain")
_IF_CUT_SHORT = "If Python stops at this line, the file was cut short. Copy it again."


def build() -> bytes:
    package, archive = Path(hangdoc.__file__).parent, io.BytesIO()
    modules = (file.relative_to(package) for file in sorted(package.rglob("*.py")))
    members = {f"hangdoc/{path}": package / path for path in modules if path.parts[0] not in _NOT_FOR_COLLECTING}
    members["msgspec.py"] = _HERE / "msgspec_standin.py"
    # Without its compiled part, PyYAML does the same in Python.
    members |= {f"yaml/{file.name}": file for file in sorted(Path(yaml.__file__).parent.glob("*.py"))}
    # NVIDIA's one module of pure Python. Without it, a rank at work on its GPU would look idle.
    if (nvml := importlib.util.find_spec("pynvml")) and nvml.origin and nvml.origin.endswith("/pynvml.py"):
        members["pynvml.py"] = Path(nvml.origin)
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=3, strict_timestamps=False) as packed:
        for name, file in members.items():
            packed.write(file, name)
        packed.writestr("py-spy", _py_spy())
    # In short lines, since Python prints the whole of a line that it cannot parse.
    call = f'start({platform.machine()!r}, b"""{_IF_CUT_SHORT}\n{base64.encodebytes(archive.getvalue()).decode()}""")'
    return f"#!/usr/bin/env python3\n{(_HERE / 'loader.py').read_text()}\n\n{call}\n".encode()


def _py_spy() -> bytes:
    program = Path(pyspy.executable()).read_bytes()
    if not program.startswith(b"\x7fELF"):
        raise CannotLook(
            f"{pyspy.executable()} is a wrapper, which would not run in a container.",
            f"Install the program itself beside hangdoc: {sys.executable} -m pip install 'py-spy>=0.4.1'",
        )
    return program
