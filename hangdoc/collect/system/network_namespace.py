"""A way to the kernel's socket tables of another network namespace, where a download would otherwise look idle.

A netlink socket answers for the namespace in which it was made. So a helper goes there, makes one and hands it back.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from hangdoc.collect.system import procfs

_SOCK_DIAG = socket.AF_NETLINK, socket.SOCK_RAW, 4
_HELPER_SECONDS = 5
# A process of its own, since one with threads may not join a user namespace, and none can leave it again.
_HELPER = """
import _socket, ctypes, fcntl, os, struct, sys
pid, back, *kind = map(int, sys.argv[1:])
NS_GET_USERNS, setns = 0xB701, ctypes.CDLL(None).setns
network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
if setns(network, 0) and (setns(fcntl.ioctl(network, NS_GET_USERNS), 0) or setns(network, 0)):
    sys.exit(1)
made = _socket.socket(*kind)
_socket.socket(fileno=back).sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", made.fileno()))])
"""


@dataclass
class _Way:
    pid: int
    kernel: socket.socket | None = None
    is_refused: bool = False
    in_use: threading.Lock = field(default_factory=threading.Lock)


_ways: dict[str, _Way] = {}
_changing = threading.Lock()


def namespace_of(pid: int) -> str | None:
    """None for our own."""
    theirs = procfs.link(pid, "ns/net")
    return None if theirs == procfs.link(procfs.self_pid(), "ns/net") else theirs


@contextmanager
def socket_tables(pid: int) -> Iterator[socket.socket]:
    """Read each answer to its end. Raises OSError where we are neither root nor the namespace's owner."""
    if (namespace := namespace_of(pid)) is None:
        with socket.socket(*_SOCK_DIAG) as own:
            yield own
        return
    with (way := _way_into(namespace, pid)).in_use:
        if way.kernel is None and not way.is_refused:
            way.kernel = _made_beside(pid)
            way.is_refused = way.kernel is None and namespace_of(pid) == namespace
        if way.kernel is None:
            raise PermissionError(namespace)
        try:
            yield way.kernel
        except BaseException:  # the rest of an answer would pass for the next one
            way.kernel.close()
            way.kernel = None
            raise


def _way_into(namespace: str, pid: int) -> _Way:
    with _changing:
        if namespace not in _ways:
            # Our socket keeps a namespace alive, so let go of those whose process has gone.
            for name, way in list(_ways.items()):
                if namespace_of(way.pid) != name and not way.in_use.locked():
                    del _ways[name]
                    if way.kernel:
                        way.kernel.close()
            _ways[namespace] = _Way(pid)
        return _ways[namespace]


def _made_beside(pid: int) -> socket.socket | None:
    with ExitStack() as stack:
        ours, theirs = map(stack.enter_context, socket.socketpair())
        numbers = (pid, theirs.fileno(), *_SOCK_DIAG)
        try:
            done = subprocess.run(
                [sys.executable, "-I", "-S", "-c", _HELPER, *(str(int(number)) for number in numbers)],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                pass_fds=[theirs.fileno()],
                # Without a rank's variables, which hangdoc may have inherited.
                env={name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"},
                timeout=_HELPER_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise TimeoutError from None
        descriptors = socket.recv_fds(ours, 1, 1)[1] if done.returncode == 0 else []
        return socket.socket(fileno=descriptors[0]) if descriptors else None
