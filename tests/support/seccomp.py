"""Usage: seccomp.py ERRNO COMMAND...

Runs the command under a real filter that answers ptrace and process_vm_readv with that error. After EPERM, py-spy
reads /proc/PID/mem instead. After EACCES it gives up, while the rest of /proc stays readable, as under Yama.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

CALLS = {"x86_64": (101, 310), "aarch64": (117, 270)}
LOAD_CALL_NUMBER, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, FAIL = 0x7FFF0000, 0x50000
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, MODE_FILTER = 22, 38, 2


def refusing(error):
    return [sys.executable, __file__, error]


def install(error):
    ptrace, process_vm_readv = CALLS[platform.machine()]
    steps = [
        (LOAD_CALL_NUMBER, 0, 0, 0),
        (JUMP_IF_EQUAL, 2, 0, ptrace),
        (JUMP_IF_EQUAL, 1, 0, process_vm_readv),
        (RETURN, 0, 0, ALLOW),
        (RETURN, 0, 0, FAIL | error),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
    assert prctl(PR_SET_SECCOMP, MODE_FILTER, program, 0, 0) == 0


if __name__ == "__main__":
    install(getattr(errno, sys.argv[1]))
    os.execvp(sys.argv[2], sys.argv[2:])
