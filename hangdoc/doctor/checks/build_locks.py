"""Locks that a killed build left in torch's cache of extensions. The next job to load that extension waits for ever."""

from __future__ import annotations

import os
import shlex
import stat
from collections.abc import Mapping

from hangdoc.collect.local_waits import lock_files
from hangdoc.collect.system import deadline, procfs
from hangdoc.diagnose.frameworks.python import SHARED_FILE_SYSTEM
from hangdoc.doctor.machine import Machine
from hangdoc.doctor.result import Check, Remedy, together
from hangdoc.evidence import redaction
from hangdoc.evidence.durations import duration
from hangdoc.evidence.host import STOPPED_STATES

_SECONDS = 5.0
_LONGEST_BUILD_SECONDS = 6 * 3600
_MOST_LOCKS = 16


def check(machine: Machine) -> Check:
    folder, depth = _cache(machine.settings.environment)
    shown = redaction.path(folder)
    try:
        locks = deadline.within(_SECONDS, lambda: _locks(folder, depth))
    except OSError as error:
        return Check("unknown", f"Cannot read {shown}: {error.strerror}.")
    if locks is None:
        return Check("unknown", f"The file system of {shown} does not answer. A job would wait for it too.")
    if not locks:
        return Check("ok", f"None in {shown}.")
    waits = _torch_waits_for_the_file(machine)
    parts = [_judged(path, folder, waits, mode) for path, mode in list(locks.items())[:_MOST_LOCKS]]
    if (rest := len(locks) - _MOST_LOCKS) > 0:
        parts.append(Check("unknown", f"{rest} more locks were not looked at."))
    found = together(parts)
    if commands := tuple(command for part in parts for remedy in part.remedies for command in remedy.commands):
        text = "Unless another host or container is building there now, delete what is left."
        found.remedies = [Remedy(text, commands, "one more build.")]
    return found


def _cache(environment: Mapping[str, str]) -> tuple[str, int]:
    """And how deep its builds are. The default has a level for each Python and CUDA."""
    if given := environment.get("TORCH_EXTENSIONS_DIR"):
        return os.path.abspath(given), 1
    home = environment.get("HOME") or os.path.expanduser("~")
    return os.path.abspath(os.path.join(environment.get("XDG_CACHE_HOME") or f"{home}/.cache", "torch_extensions")), 2


def _locks(folder: str, depth: int) -> dict[str, int]:
    """With their modes."""
    found: dict[str, int] = {}
    try:
        builds = sorted(entry.path for entry in os.scandir(folder) if entry.is_dir())
    except FileNotFoundError:
        return found
    for build in builds:
        try:
            if stat.S_ISREG(mode := os.stat(f"{build}/lock").st_mode):
                found[f"{build}/lock"] = mode
        except FileNotFoundError:
            found |= _locks(build, depth - 1) if depth > 1 else {}
    return found


def _torch_waits_for_the_file(machine: Machine) -> bool | None:
    """Up to 2.13 the file itself is the lock. Later, the kernel holds one on it, and a file that stays is harmless."""
    source = machine.torch_file("utils/cpp_extension.py")
    return None if source is None else b"FileBaton(" in source


def _judged(path: str, folder: str, torch_waits: bool | None, mode: int) -> Check:
    name = redaction.path(os.path.relpath(path, folder))
    lock = lock_files.read(procfs.self_pid(), path, "baton")
    if lock.exists is False:
        return Check("ok", f"{name} has just been released.")
    if lock.age_seconds is None:
        return Check("unknown", f"{name} cannot be read.")
    if lock.holders:
        holder = lock.holders[0]
        if holder.state not in STOPPED_STATES:
            return Check("ok", f"{name} is in use by process {holder.pid}.")
        detail = f"A job would wait for it. `kill -CONT {holder.pid}` lets it go on."
        return Check("warn", f"{name} is held by process {holder.pid}, which is stopped.", [detail])
    # Only the old kind is created executable.
    is_the_old_kind = bool(mode & stat.S_IXUSR)
    if torch_waits is False and not is_the_old_kind:
        return Check("ok", f"{name} is harmless: this torch does not wait for a file that nobody has locked.")
    delete = [Remedy("", (f"rm {shlex.quote(lock.path)}",))]
    age = f"{days} days" if (days := int(lock.age_seconds // 86400)) > 1 else duration(lock.age_seconds)
    left = f"{name} is {age} old, and no process here holds it."
    is_hidden = not lock.searched_all or SHARED_FILE_SYSTEM.fullmatch(lock.file_system or "")
    if is_hidden and lock.age_seconds < _LONGEST_BUILD_SECONDS:
        return Check("warn", f"{left} One that is out of sight may, as on another host.", remedies=delete)
    if torch_waits or (torch_waits is None and is_the_old_kind):
        return Check("fail", f"{left} A job that loads this extension waits for ever.", remedies=delete)
    return Check("warn", f"{left} torch 2.13 and older would wait for it for ever.", remedies=delete)
