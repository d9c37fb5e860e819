"""The agent's socket. It has no file, answers its own user alone, and takes four fixed requests.

Unless the job chose the agent, they are for one who can read the memory already, and sends a descriptor to show it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import struct
from _thread import LockType, allocate_lock, get_ident, get_native_id, start_new_thread
from select import POLLIN, poll

from . import unseen, wire
from .descriptors import Descriptor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .process import Agent

_SECONDS = 2.0
_READABLE = {"environ", "io", "maps", "syscall", "wchan"}
_LINKS = {"cwd", "exe"}


def listen(agent: Agent) -> Descriptor:
    # Under gevent, our wait would block the whole job.
    if type(start_new_thread).__name__ != "builtin_function_or_method":
        raise RuntimeError
    server = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        server.bind(f"\0{wire.name_of('self')}")
        server.listen(16)
        listener = Descriptor(server.detach())
    finally:
        server.close()
    started = allocate_lock()
    started.acquire()
    # The thread inherits this mask, so none of the job's signals is delivered to it.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        # Not `threading`: the job would find it in threading.enumerate(), and might join it.
        unseen.threads.add(start_new_thread(_serve, (agent, listener, started)))
    except RuntimeError:
        listener.close()  # or hangdoc would wait for its answer
        raise
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    started.acquire(timeout=_SECONDS)
    return listener


def _serve(agent: Agent, listener: Descriptor, started: LockType) -> None:
    unseen.threads.add(get_ident())
    agent.thread_id = get_native_id()
    try:
        with open("/proc/thread-self/comm", "wb", buffering=0) as name:
            name.write(wire.THREAD_NAME.encode())
    except OSError:
        pass
    started.release()
    arrivals = poll()
    arrivals.register(listener.number or 0, POLLIN)
    # Not a blocking accept(), which would keep the job's next descriptor number reserved while it waits.
    while listener.number is not None and arrivals.poll() and (number := listener.number) is not None:
        try:
            server = _socket.socket(fileno=number)
            try:
                server.setblocking(False)
                client = _socket.socket(fileno=server._accept()[0])  # type: ignore[attr-defined]
            finally:
                server.detach()
        except OSError:  # out of descriptors, perhaps
            started.acquire(timeout=_SECONDS)
            continue
        try:
            _answer(agent, client)
        except Exception:
            pass
        finally:
            client.close()
    unseen.threads.discard(get_ident())  # a thread of the job's may get that number next


def _answer(agent: Agent, client: _socket.socket) -> None:
    if not _is_own_user(client):
        return
    client.settimeout(_SECONDS)
    text, has_proof = _receive(client)
    request, _, path = text.partition(b" ")
    is_trusted = has_proof or agent.is_open
    if request == wire.HELLO and is_trusted:
        _send(client, *agent.greeting())
        return
    if request == wire.HELLO and not agent.is_announced:  # it may be `run` that asks
        agent.announce()
    try:
        if not is_trusted:
            reply = wire.DONE + _for_finding_it(request, path.decode())
        else:
            reply = wire.DONE + _from_proc(request, path.decode())
    except Exception:
        reply = wire.FAILED
    client.sendall(reply, _socket.MSG_NOSIGNAL)


def _receive(client: _socket.socket) -> tuple[bytes, bool]:
    """The request, and whether a descriptor of our memory came with it."""
    text, extras, _, _ = client.recvmsg(256, _socket.CMSG_LEN(4), _socket.MSG_CMSG_CLOEXEC)
    numbers = [
        number for _, kind, data in extras if kind == _socket.SCM_RIGHTS for number in memoryview(data).cast("i")
    ]
    try:
        return text, any(map(_reads_our_memory, numbers))
    finally:
        for number in numbers:
            os.close(number)


def _reads_our_memory(number: int) -> bool:
    secret = os.urandom(16)
    try:
        return os.pread(number, len(secret), id(secret) + bytes.__basicsize__ - 1) == secret
    except (OSError, OverflowError):
        return False


def _for_finding_it(request: bytes, path: str) -> bytes:
    """As much as tells that this process is a rank, and of which job."""
    if (request, path) == (wire.READ, "environ"):
        entries = _from_proc(request, path).split(b"\0")
        return b"\0".join(each for each in entries if os.fsdecode(each.partition(b"=")[0]) in wire.SHOWN_VARIABLES)
    if (request, path) == (wire.READ, "maps"):
        names = {line.rpartition(b"/")[2] for line in _from_proc(request, path).splitlines()}
        return b"\n".join(b"/" + name for name in names if name.endswith(b".so") or b".so." in name)
    if (request, path) == (wire.LINK, "exe"):
        return _from_proc(request, path)
    raise PermissionError


def _from_proc(request: bytes, path: str) -> bytes:
    """What the kernel shows of a process only to those who may trace it."""
    *folders, name = ("N" if part.isdigit() else part for part in path.split("/"))
    is_readable = (name in _READABLE and folders in ([], ["task", "N"])) or (folders, name) == (["fdinfo"], "N")
    if request == wire.READ and is_readable:
        with open(f"/proc/self/{path}", "rb", buffering=0) as file:
            return file.readall()
    if request == wire.LINK and ((not folders and name in _LINKS) or (folders, name) == (["fd"], "N")):
        return os.fsencode(os.readlink(f"/proc/self/{path}"))
    if request == wire.LIST and path == "fd":
        return b"\0".join(os.fsencode(f"{name} {target}") for name, target in _descriptors())
    raise ValueError(path)


def _descriptors() -> list[tuple[str, str]]:
    found = []
    for name in os.listdir("/proc/self/fd"):
        try:
            found.append((name, os.readlink(f"/proc/self/fd/{name}")))
        except OSError:
            continue
    return found


class Run:
    """The `hangdoc run` that started the job. Once it is gone, anyone can take its socket's name, or get its PID."""

    def __init__(self, variable: str) -> None:
        self._address, self._inode, pid, reader = variable.split()
        self._pid, self.reader = int(pid), int(reader)

    def is_in_sight(self) -> bool:
        """It runs, and has the same PID for us."""
        try:
            return self._address == wire.address_of_run(self._pid)
        except (OSError, IndexError, ValueError):
            return False

    def tell(self, greeting: bytes, descriptors: list[int]) -> bool:
        """Never waits: it may be busy, suspended or gone."""
        try:
            run = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
            try:
                run.setblocking(False)
                run.connect(f"\0{self._address}")
                if _is_own_user(run) and ((_peer(run)[0] == self._pid and self.is_in_sight()) or self._still_listens()):
                    _send(run, greeting, descriptors)
                    return True
            finally:
                run.close()
        except OSError:
            pass
        return False

    def _still_listens(self) -> bool:
        """Slower, but it holds in a PID namespace too."""
        with open("/proc/net/unix", "rb") as sockets:
            return f" {self._inode} @{self._address}\n".encode() in sockets.read()


def _peer(connection: _socket.socket) -> tuple[int, ...]:
    return wire.CREDENTIALS.unpack(
        connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, wire.CREDENTIALS.size)
    )


def _is_own_user(connection: _socket.socket) -> bool:
    return _peer(connection)[1] == os.geteuid()


def _send(connection: _socket.socket, text: bytes, descriptors: list[int]) -> None:
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(descriptors)}i", *descriptors))]
    connection.sendmsg([wire.DONE + text], rights if descriptors else [], _socket.MSG_NOSIGNAL)
