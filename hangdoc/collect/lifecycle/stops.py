"""Who stopped a process, and whether it waits for input."""

from __future__ import annotations

import platform

from hangdoc.collect.system import procfs
from hangdoc.evidence.host import FREEZER_WAITS, STOPPED_STATES
from hangdoc.evidence.lifecycle import Process, Stop

_READ_CALLS = {"x86_64": "0", "aarch64": "63", "ppc64le": "3"}


def stop(pid: int) -> Stop | None:
    own = procfs.read_stat(pid)
    if own is None or own.state not in STOPPED_STATES:
        return Stop("freezer") if (procfs.read(pid, "wchan") or "") in FREEZER_WAITS else None
    if own.state == "t" and (tracer := int(procfs.status(pid).get("TracerPid", "0"))):
        return Stop("tracer", tracer=Process(tracer, procfs.program(tracer)))
    # The kernel forgets the signal once the parent has been told of it.
    name = procfs.signal_name(own.exit_status & 0x7F)
    if name is None and own.in_background and reads_input(pid):
        name = "SIGTTIN"
    return Stop("terminal" if name in ("SIGTTIN", "SIGTTOU") else "tracer" if own.state == "t" else "signal", name)


def reads_input(pid: int) -> bool:
    call = (procfs.read(pid, "syscall") or "").split()
    if len(call) < 2 or call[0] != _READ_CALLS.get(platform.machine()):
        return False
    return call[1] == "0x0" or procfs.link(pid, f"fd/{int(call[1], 16)}") == "/dev/tty"
