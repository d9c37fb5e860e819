"""The timing of CUDA and NCCL for a job on the CPU. See docs/development.md."""

import os
from pathlib import Path

from tests.testbed.build import libraries

_PYTHON_PATH = Path(__file__).with_name("path")


def _first_in(variable, entry):
    return os.pathsep.join(filter(None, (str(entry), os.environ.get(variable))))


def for_hangdoc(folder):
    """The variables with which hangdoc sees the cards of the job in this folder."""
    return {
        "TESTBED": str(Path(folder, "testbed").absolute()),
        "LD_LIBRARY_PATH": _first_in("LD_LIBRARY_PATH", libraries()),
    }


def prefix(folder):
    """The same, as the start of a command. It is empty for a job that is not on the test bed."""
    if not Path(folder, "testbed").exists():
        return []
    return ["env", *(f"{name}={value}" for name, value in for_hangdoc(folder).items())]


def environment(folder):
    """The variables that put a job on the test bed, or `hangdoc run` and its job. Each job needs its own folder."""
    for part in ("dev", "messages"):
        Path(folder, "testbed", part).mkdir(parents=True, exist_ok=True)
    own = {
        "TESTBED_LIBRARY": str(libraries() / "libtorch_cuda.so"),
        "PYTHONPATH": _first_in("PYTHONPATH", _PYTHON_PATH),
    }
    return {**for_hangdoc(folder), **own}
