"""A job hangs, is diagnosed live, and finishes after the first printed fix.

With HANGDOC_RECORD=1 this also writes the snapshot that tests/diagnose/fixes/test_recorded_tools.py checks.
"""

import os
import re
import shutil
from pathlib import Path

from tests.frameworks.environments import environment
from tests.frameworks.from_a_config.faults import STEPS, check_cause, check_line_and_fix
from tests.support.fixes import PATCH, apply_patch
from tests.support.jobs import SNAPSHOTS, dump_at_rest, free_port, hangdoc, started
from tests.support.scrub import scrubbed_snapshot

_A_STEP = "{'loss'"


def hang_and_mend(framework, command, folder, fault):
    saved = folder / "hang.json"
    with _train(framework, command, folder, fault) as job:
        job.wait_for(_A_STEP, 3)
        report = dump_at_rest(job.pid, "--all-ranks", "--save", saved)
    printed = hangdoc("analyze", saved, "--report", PATCH, cwd=folder).stdout
    check_cause(fault, report)
    check_line_and_fix(fault, printed)
    assert b"not-for-a-snapshot" not in saved.read_bytes()
    if fault.name and os.environ.get("HANGDOC_RECORD"):
        (SNAPSHOTS / f"{fault.name}.json").write_bytes(scrubbed_snapshot(saved.read_bytes(), str(folder)))
    apply_patch(folder)
    export = re.search(r"^# +(export .*)", (folder / PATCH).read_text(), re.MULTILINE)
    with _train(framework, command, folder, fault, export[1] if export else "true") as job:
        job.finish()
    assert job.log.count(_A_STEP) == STEPS


def _train(framework, command, folder, fault, before="true"):
    """`before` is a line of shell, as a fix may print one."""
    programs = environment(framework)
    (packages,) = programs.parent.glob("lib/*/site-packages")
    shutil.copy(Path(__file__).parent / "on_the_cpu.py", packages)
    (packages / "on_the_cpu.pth").write_text("import on_the_cpu\n")
    variables = {
        "FORCE_TORCHRUN": "1",
        "NPROC_PER_NODE": "2",
        "MASTER_PORT": str(free_port()),
        "HF_HOME": str(folder / "cache"),
        "MODELSCOPE_CACHE": str(folder / "cache"),
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPATH": "",
    }
    shell = f'{before}; PATH="$0:$PATH"; exec {command} "$@"'
    return started(["sh", "-c", shell, programs, *fault.overrides], folder, variables)
