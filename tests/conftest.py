import os

import pytest

# Where the tests themselves run on GitHub, their hangs are not the workflow's.
os.environ.pop("GITHUB_ACTIONS", None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs everything, so a skip there is a test that has quietly stopped running."""
    report = yield
    if report.skipped and os.environ.get("HANGDOC_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"not allowed to skip here: {report.longrepr[-1]}"
    return report
