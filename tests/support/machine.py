"""What some tests need of the machine. Each skips with the reason where it is lacking."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

JOB_PYTHONS = ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14"]
WITHOUT_PTRACE = ["setpriv", "--bounding-set", "-sys_ptrace", "--inh-caps", "-sys_ptrace"]
# It may still read every file, because the interpreter and the checkout are often under /root.
AS_NOBODY = ["setpriv", "--reuid", "nobody", "--regid", "nogroup", "--clear-groups"]
AS_NOBODY += ["--inh-caps", "+dac_read_search", "--ambient-caps", "+dac_read_search"]

IS_ROOT = os.geteuid() == 0 and bool(shutil.which("setpriv"))
needs_root = pytest.mark.skipif(not IS_ROOT, reason="needs root and setpriv")


def program(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or pytest.skip(f"needs {name}")


def python(version):
    return _find_python(version) or pytest.skip(f"needs python{version} on PATH")


@functools.cache
def _find_python(version):
    if version == "{}.{}".format(*sys.version_info):
        return sys.executable
    candidates = [Path(folder, f"python{version}") for folder in os.get_exec_path()]
    candidates += Path.home().glob(f".pyenv/versions/{version}.*/bin/python")
    for candidate in filter(Path.is_file, candidates):
        # A pyenv shim exists for versions that it then refuses to run.
        done = subprocess.run([candidate, "-c", "import sys; print(sys.executable)"], capture_output=True, text=True)
        if done.returncode == 0:
            return done.stdout.strip()
    return None
