"""The agent's socket. It has no file, answers its own user alone, and takes five fixed requests."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import struct
import sys
from _thread import LockType, allocate_lock, get_native_id, start_new_thread
from select import POLLIN, poll

from . import wire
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
        start_new_thread(_serve, (agent, listener, started))
    except RuntimeError:
        listener.close()  # or hangdoc would wait for its answer
        raise
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    started.acquire(timeout=_SECONDS)
    return listener


def _serve(agent: Agent, listener: Descriptor, started: LockType) -> None:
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


def _answer(agent: Agent, client: _socket.socket) -> None:
    if not _is_own_user(client):
        return
    client.settimeout(_SECONDS)
    request, _, path = client.recv(256).partition(b" ")
    if request == wire.HELLO:
        _send(client, *agent.greeting())
        return
    try:
        reply = wire.DONE + (_flight_record() if request == wire.FLIGHT else _from_proc(request, path.decode()))
    except Exception:
        reply = wire.FAILED
    client.sendall(reply, _socket.MSG_NOSIGNAL)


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


def _flight_record() -> bytes:
    """PyTorch's own, which also has the collectives that DDP issues in C++. NCCL's needs the GPU, and is left alone."""
    record: bytes = sys.modules["torch._C._distributed_c10d"]._dump_fr_trace_json(True, True)
    return record


def tell(address: str, greeting: bytes, descriptors: list[int]) -> None:
    """Never waits: `run` may be busy, suspended or gone."""
    try:
        run = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        try:
            run.setblocking(False)
            run.connect(f"\0{address}")
            if _is_own_user(run):
                _send(run, greeting, descriptors)
        finally:
            run.close()
    except OSError:
        pass


def _is_own_user(connection: _socket.socket) -> bool:
    peer = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, wire.CREDENTIALS.size)
    return bool(wire.CREDENTIALS.unpack(peer)[1] == os.geteuid())


def _send(connection: _socket.socket, text: bytes, descriptors: list[int]) -> None:
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(descriptors)}i", *descriptors))]
    connection.sendmsg([wire.DONE + text], rights if descriptors else [], _socket.MSG_NOSIGNAL)
