"""The system call that a thread is blocked in, from /proc/PID/task/TID/syscall."""

from __future__ import annotations

import os
import platform
import re
import select
import struct
from dataclasses import dataclass

from hangdoc.collect.local_waits import channels
from hangdoc.collect.system import procfs, sockets
from hangdoc.evidence.host import Action, Call, Channel

# Calls that take the same arguments, as far as they are read here, share a name.
_NUMBERS = {
    "x86_64": {
        "read": (0, 17, 19, 45, 47, 217), "write": (1, 18, 20, 40, 44, 46, 74, 75), "fstat": (3, 5),
        "open": (2,), "openat": (257,), "stat": (4, 6, 21, 82, 83, 87), "statat": (262, 332),
        "connect": (42,), "accept": (43, 288), "flock": (73,), "fcntl": (72,), "wait4": (61,), "waitid": (247,),
        "poll": (7,), "ppoll": (271,), "select": (23, 270), "epoll": (232, 281), "futex": (202,), "sleep": (35, 230),
    },
    "aarch64": {
        "read": (61, 63, 65, 67, 207, 212), "write": (64, 66, 68, 71, 82, 83, 206, 211), "fstat": (57, 80),
        "openat": (56,), "statat": (34, 35, 38, 48, 79, 291),
        "connect": (203,), "accept": (202, 242), "flock": (32,), "fcntl": (25,), "wait4": (260,), "waitid": (95,),
        "ppoll": (73,), "select": (72,), "epoll": (22,), "futex": (98,), "sleep": (101, 115),
    },
}  # fmt: skip
_NAMES = {number: name for name, numbers in _NUMBERS.get(platform.machine(), {}).items() for number in numbers}
_ON_A_DESCRIPTOR: dict[str, Action] = {
    "read": "read",
    "write": "write",
    "fstat": "inspect",
    "connect": "connect",
    "accept": "accept",
}
_WAITING_LOCKS = (7, 38)  # F_SETLKW and F_OFD_SETLKW
_AT_FDCWD = -100
_MAX_DESCRIPTORS = 16
_MAX_SOCKETS = 256
_ON_SEVERAL = ("poll", "ppoll", "select", "epoll")
_MAX_PATH = 4096
# Of several that one call watches, the one that says most.
_TELLING = ("tcp", "fifo", "pipe", "file", "terminal", "device", "socket")


@dataclass(frozen=True)
class Syscall:
    pid: int
    name: str
    arguments: tuple[int, ...]

    def signed(self, position: int) -> int:
        return (self.arguments[position] + 2**31) % 2**32 - 2**31

    @property
    def locked_descriptor(self) -> int | None:
        is_lock = self.name == "flock" or (self.name == "fcntl" and self.signed(1) in _WAITING_LOCKS)
        return self.signed(0) if is_lock else None

    def memory(self, position: int, size: int) -> bytes:
        try:
            with procfs.memory(self.pid) as memory:
                address = self.arguments[position]
                return os.pread(memory, size, address) if address and memory is not None else b""
        except (OSError, OverflowError):
            return b""


def current(pid: int, thread: int) -> Syscall | None:
    fields = (procfs.read(pid, f"task/{thread}/syscall") or "").split()
    if len(fields) < 7 or not (name := _NAMES.get(int(fields[0]))):
        return None
    return Syscall(pid, name, tuple(int(field, 16) for field in fields[1:7]))


def explain(call: Syscall, may_ask: bool) -> Call | None:
    name = call.name
    if name in _ON_A_DESCRIPTOR:
        return Call(_ON_A_DESCRIPTOR[name], channels.of_descriptor(call.pid, call.signed(0), name == "write", may_ask))
    if name in ("open", "openat", "stat", "statat"):
        return _on_a_path(call, may_ask)
    if name in _ON_SEVERAL:
        return _on_several(call, may_ask)
    if name in ("wait4", "waitid"):
        child = call.signed(0) if name == "wait4" else call.signed(1) * (call.signed(0) == os.P_PID)
        return Call("child", child=child if child > 0 else None)
    if name == "futex":
        return Call("futex", timed=bool(call.arguments[3]))
    if name == "sleep":
        return Call("sleep")
    return None if call.locked_descriptor is None else Call("lock")


def awaited_sockets(call: Syscall) -> list[int]:
    """Their inodes."""
    links = _awaited_links(call)
    links += [link for each in _zeromq_calls(call.pid, links) for link in _awaited_links(each)]
    return list(dict.fromkeys(sockets.named_by(links)))


def _awaited_links(call: Syscall) -> list[str]:
    """Not the standard streams, which lead to a logger or a terminal."""
    if call.name in _ON_SEVERAL:
        descriptors = [number for number, _ in _watched(call)[0][:_MAX_SOCKETS]]
    else:
        descriptors = [call.signed(0)] if call.name in ("read", "write", "connect") else []
    return [procfs.link(call.pid, f"fd/{number}") or "" for number in descriptors if number > 2]


def _zeromq_calls(pid: int, links: list[str]) -> list[Syscall]:
    """A thread waits for a ZeroMQ socket on an eventfd. The connections are with the library's own threads."""
    threads = procfs.thread_stats(pid) if "anon_inode:[eventfd]" in links else {}
    return [call for id, stat in threads.items() if stat.name.startswith("ZMQbg/") and (call := current(pid, id))]


def is_a_sleep(call: Syscall) -> bool:
    """select() with nothing to watch is how Python slept before 3.11."""
    watches_nothing = call.name in ("poll", "ppoll", "select") and not call.signed(0 if call.name == "select" else 1)
    return call.name == "sleep" or watches_nothing


def _on_a_path(call: Syscall, may_ask: bool) -> Call:
    position = int(call.name.endswith("at") and call.name != "stat")
    path, ended, _ = call.memory(position, _MAX_PATH).partition(b"\0")
    action: Action = "open" if call.name.startswith("open") else "inspect"
    if not ended:
        return Call(action)
    folder = f"fd/{call.signed(0)}" if position and call.signed(0) != _AT_FDCWD else "cwd"
    writes = action == "open" and call.arguments[position + 1] & os.O_ACCMODE == os.O_WRONLY
    whole = procfs.absolute(call.pid, path.decode(errors="replace"), folder)
    channel = channels.of_path(call.pid, whole, writes, may_ask)
    # To open a FIFO is to wait for its other side.
    return Call(("write" if writes else "read") if channel.kind == "fifo" else action, channel)


def _on_several(call: Syscall, may_ask: bool) -> Call | None:
    watched, timed = _watched(call)
    if not watched:
        return Call("sleep") if is_a_sleep(call) else None
    found = [
        Call("write" if writes else "read", channel, timed=timed)
        for descriptor, writes in watched[:_MAX_DESCRIPTORS]
        if (channel := channels.of_descriptor(call.pid, descriptor, writes, may_ask))
    ]
    if not found and _zeromq_calls(call.pid, _awaited_links(call)):
        return Call("read", Channel("socket", zeromq=True), timed=timed)
    return min(found, key=lambda each: _TELLING.index(each.channel.kind) if each.channel else 0, default=None)


def _watched(call: Syscall) -> tuple[list[tuple[int, bool]], bool]:
    """Each descriptor with whether it is to be written, and whether the call has a timeout."""
    if call.name == "epoll":
        details = procfs.read(call.pid, f"fdinfo/{call.signed(0)}") or ""
        entries = re.findall(r"^tfd:\s+(\d+) events:\s+([0-9a-f]+)", details, re.MULTILINE)
        return [(int(number), not int(events, 16) & select.POLLIN) for number, events in entries], call.signed(3) >= 0
    if call.name == "select":
        count = min(max(call.signed(0), 0), 1024)
        sets = [int.from_bytes(call.memory(position, (count + 7) // 8), "little") for position in (1, 2)]
        watched = [(number, bool(side)) for side in (0, 1) for number in range(count) if sets[side] >> number & 1]
        return watched, bool(call.arguments[4])
    data = call.memory(0, 8 * min(call.arguments[1], _MAX_DESCRIPTORS))
    polled = struct.iter_unpack("=ihh", data[: len(data) // 8 * 8])
    timed = call.signed(2) >= 0 if call.name == "poll" else bool(call.arguments[2])
    return [(number, not events & select.POLLIN) for number, events, _ in polled], timed
