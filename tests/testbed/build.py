"""Compiles the test bed's two libraries, once for each state of their sources."""

import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sysconfig
from pathlib import Path

from tests.support.jobs import ROOT
from tests.support.machine import program

_SOURCES = Path(__file__).with_name("native")
_CACHE = ROOT / ".ci" / ".cache" / "testbed"


def _key():
    digest = hashlib.sha256(f"{importlib.metadata.version('torch')} {sysconfig.get_config_var('SOABI')}".encode())
    for file in (Path(__file__), *sorted(path for path in _SOURCES.rglob("*") if path.is_file())):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _compile(folder):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    shared = ["-shared", "-fPIC", "-O0", "-w"]
    nvml = [program("gcc"), *shared, _SOURCES / "nvml.c", "-o", folder / "libnvidia-ml.so.1"]
    # Hidden and not stripped, as in torch's wheel: the recorder's address is in the full symbol table alone.
    backend = [program("g++"), *shared, "-std=c++20", "-fvisibility=hidden", "-DFMT_HEADER_ONLY", "-DUSE_DISTRIBUTED"]
    backend += [f"-I{path}" for path in (_SOURCES / "include", torch / "include", sysconfig.get_path("include"))]
    backend += [_SOURCES / "library.cpp", "-o", folder / "libtorch_cuda.so"]
    backend += [f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    for command in (nvml, backend):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[:8000]


@functools.cache
def libraries():
    """The folder that holds them."""
    folder = _CACHE / _key()
    _CACHE.mkdir(parents=True, exist_ok=True)
    with (_CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            shutil.rmtree(draft := _CACHE / "draft", ignore_errors=True)
            draft.mkdir()
            _compile(draft)
            draft.rename(folder)
    return folder
