import compileall
import gc
import os
import sys
from pathlib import Path

import pytest

from tests import exhaustive

TESTS = Path(__file__).parent

# Where the tests themselves run on GitHub, their hangs are not the workflow's.
os.environ.pop("GITHUB_ACTIONS", None)
# Images often set PYTHONDONTWRITEBYTECODE. Each worker of each round would then compile every test again.
sys.dont_write_bytecode = False


def pytest_configure(config):
    """The tests start hangdoc a thousand times, and jobs write no byte code."""
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(TESTS.parent / "hangdoc", quiet=2)


@pytest.fixture(autouse=True, scope="session")
def state_folder(tmp_path_factory):
    """Where `run` keeps the evidence of the jobs that it ends."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    are_whole = not (config.getoption("lf", False) or any("::" in each for each in config.args))
    exhaustive.mark(items, TESTS, are_whole)


def pytest_collection_finish():
    """The garbage collector need not walk thousands of tests, or the ranks of a large job, again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs everything, so a skip there is a test that has quietly stopped running."""
    report = yield
    if report.skipped and os.environ.get("HANGDOC_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"not allowed to skip here: {report.longrepr[-1]}"
    return report
