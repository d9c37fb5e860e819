"""Shared memory, locked memory and open files. A rank that runs out fails alone, and the others wait for it."""

from __future__ import annotations

import os
import resource

from hangdoc.collect.system import procfs
from hangdoc.doctor.machine import Machine
from hangdoc.doctor.result import Check, Remedy, size

_MB = 2**20
_TINY_SHM = 128 * _MB  # Docker and Kubernetes give 64 MB
_SMALL_SHM = 512 * _MB  # NCCL asks for a size of 1 GB, of which a running job has taken some
_LEAST_LOCKED = 1024 * _MB
_CAP_IPC_LOCK = 1 << 14
_USUAL_FILES, _LEAST_HARD_FILES = 1024, 4096

ENLARGE_SHM = Remedy(
    "Enlarge /dev/shm: `docker run --shm-size=8g`; in Kubernetes, mount an emptyDir with `medium: Memory` there; on a "
    "host:",
    ("sudo mount -o remount,size=8g /dev/shm",),
    "memory, as far as it is filled.",
)


def shared_memory(machine: Machine) -> Check:
    folder = machine.root / "dev/shm"
    users = "NCCL and DataLoader workers pass data through it."
    if not os.access(folder, os.W_OK | os.X_OK):
        mount = Remedy("Mount one that all may write.", ("sudo mount -t tmpfs -o mode=1777 shm /dev/shm",))
        return Check("fail", "/dev/shm is missing, or you may not write to it.", [users], [mount])
    space = os.statvfs(folder)
    total, free = space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize
    if not total:  # that is how tmpfs says so
        return Check("ok", "/dev/shm has no limit.")
    summary = f"/dev/shm has {size(free)} free" + (f" of {size(total)}." if size(free) != size(total) else ".")
    if free >= (_SMALL_SHM if machine.has_several_gpus else _TINY_SHM):
        return Check("ok", summary)
    clear = Remedy("See what fills it. Jobs that were killed leave their files.", ("ls -lhS /dev/shm | head",))
    breaks = free < _MB or (free < _TINY_SHM and machine.has_several_gpus)
    remedies = [clear] * (free < total / 2) + [ENLARGE_SHM] * (total < 16 * _SMALL_SHM)
    return Check("fail" if breaks else "warn", summary, [users], remedies)


def locked_memory(machine: Machine) -> Check:
    if not machine.rdma_cards:
        return Check("n/a", "Its limit matters with InfiniBand or RoCE, and a job gets none here.")
    soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if soft == resource.RLIM_INFINITY or int(procfs.status(procfs.self_pid()).get("CapEff", "0"), 16) & _CAP_IPC_LOCK:
        return Check("ok", "A process may lock any amount.")
    if soft >= _LEAST_LOCKED:
        return Check("ok", f"A process may lock {size(soft)}.")
    remedy = Remedy(
        "Lift the limit: `docker run --ulimit memlock=-1`; `LimitMEMLOCK=infinity` for slurmd's service; or this line "
        "in /etc/security/limits.conf, and a new login:",
        ("* - memlock unlimited",),
    )
    if hard == resource.RLIM_INFINITY:
        remedy = Remedy("Lift the limit where the job starts.", ("ulimit -l unlimited",))
    detail = "Between hosts, NCCL then cannot register its buffers with the network card (ibv_reg_mr fails)."
    status_quo = f"A process may lock only {size(soft)}."
    breaks = machine.settings.spans_hosts and bool(machine.gpus.cards) and soft <= 64 * _MB
    return Check("fail" if breaks else "warn", status_quo, [detail], [remedy])


def open_files(machine: Machine) -> Check:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft >= _USUAL_FILES and hard >= _LEAST_HARD_FILES:
        more = f", and raise that to {hard}" if soft < _LEAST_HARD_FILES else ""
        return Check("ok", f"A process may open {soft} files{more}.")
    remedy = Remedy("Raise the limit where the job starts.", (f"ulimit -n {min(hard, 65536)}",))
    if hard < _LEAST_HARD_FILES:
        remedy = Remedy(
            "Raise the hard limit: `docker run --ulimit nofile=65536`, or this line in /etc/security/limits.conf, and "
            "a new login:",
            ("* - nofile 65536",),
        )
    detail = "Each connection to a rank takes one, and so does each tensor that a DataLoader worker hands over."
    return Check("fail" if soft < 256 else "warn", f"A process may open only {soft} files.", [detail], [remedy])
