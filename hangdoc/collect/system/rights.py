"""What a process of ours gives up once it holds the job's memory."""

from __future__ import annotations

import ctypes

_PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 4, 38
_CAPABILITY_VERSION_3 = 0x20080522
CAP_SYS_PTRACE = 1 << 19


def let_nobody_in() -> None:
    """Or whoever may trace us could take a descriptor that the job itself would have refused."""
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)


def give_up_ptrace() -> None:
    """A deputy reads for one who lacks it, and must reach no further than the job has allowed."""
    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    if libc.capget(header, sets) == 0:
        sets[:3] = [each & ~CAP_SYS_PTRACE for each in sets[:3]]
        libc.capset(header, sets)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)  # or root's py-spy would get it back
