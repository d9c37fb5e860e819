"""The pytest test that started a job."""

from __future__ import annotations

from hangdoc.collect.discovery.job import Job
from hangdoc.collect.discovery.retitled import live_environment
from hangdoc.collect.discovery.table import Process
from hangdoc.collect.system import procfs
from hangdoc.evidence import redaction

_VARIABLE = "PYTEST_CURRENT_TEST"
_PYTEST = ("pytest", "py.test")


def current_test(job: Job) -> str | None:
    """pytest keeps its name in the environment. A job that was forked, or given one of its own, did not inherit it."""
    lineage = [job.members[0].process, *job.members[0].process.ancestors()]
    # Nearest first, as far as the first pytest: one further up runs another test, which merely contains this one.
    runner = next((index for index, process in enumerate(lineage) if process.program in _PYTEST), None)
    for process in lineage if runner is None else lineage[: runner + 1]:
        is_live = runner is not None and process.is_python
        live = live_environment(process.pid, _VARIABLE) if is_live else {}
        if name := live.get(_VARIABLE) or _inherited(process):
            return redaction.pytest_name(name.removesuffix(" (call)"))
    return None


def _inherited(process: Process) -> str | None:
    return (procfs.environment(process.pid) or {}).get(_VARIABLE)
