"""A process as /proc shows it.

What the kernel refuses to show is asked of the process's agent, if it has one.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from hangdoc.agent import wire
from hangdoc.collect.system import agents

_FORKED_WITHOUT_EXEC = 0x40
_MAX_LINKS = 40
_TICKS = os.sysconf("SC_CLK_TCK") if hasattr(os, "sysconf") else 100
# With these files, a job is walked without reading every process of the machine.
_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


@dataclass(frozen=True)
class Stat:
    name: str
    state: str
    parent: int
    session: int
    forked: bool  # it never called exec, so its command line and environment are its parent's
    cpu_seconds: float
    reaped_cpu_seconds: float  # of children that have ended
    start_ticks: int
    exit_status: int = 0  # a zombie's, as wait() gives it, or the signal that stopped it
    in_background: bool = False  # of its terminal
    major_faults: int = 0

    @property
    def ended(self) -> bool:
        return self.state in "ZX"

    @property
    def started(self) -> float:
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + self.start_ticks / _TICKS


def pids() -> list[int]:
    return sorted(int(name) for name in os.listdir("/proc") if name.isdecimal())


def read(pid: int, entry: str) -> str | None:
    try:
        with open(f"/proc/{pid}/{entry}", "rb", buffering=0) as file:
            data: bytes | None = file.readall()
        if data == b"0" and entry.endswith("wchan") and is_closed(pid):  # that is how this one refuses
            data = agents.ask(pid, wire.READ, entry)
    except PermissionError:
        data = agents.ask(pid, wire.READ, entry)
    except OSError:
        return None
    return None if data is None else data.decode(errors="replace")


def link(pid: int, entry: str) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/{entry}")
    except PermissionError:
        if entry.startswith("fd/"):
            return (agents.open_files(pid) or {}).get(entry.removeprefix("fd/"))
        return None if (answer := agents.ask(pid, wire.LINK, entry)) is None else os.fsdecode(answer)
    except OSError:
        return None


def descriptors(pid: int) -> list[str]:
    """Raises PermissionError for a process that hides them."""
    if not is_closed(pid):
        return os.listdir(f"/proc/{pid}/fd")
    if (files := agents.open_files(pid)) is None:
        raise PermissionError
    return list(files)


def open_files(pid: int) -> Iterator[tuple[str, str]]:
    """Each descriptor with what it names. None of a process that hides them."""
    with suppress(OSError):
        yield from ((each, name) for each in descriptors(pid) if (name := link(pid, f"fd/{each}")))


def absolute(pid: int, path: str, folder: str = "cwd") -> str:
    return os.path.normpath(os.path.join(link(pid, folder) or "", path))


def code_file(pid: int, file: str) -> str:
    """The whole path of a frame's file, if it has one."""
    return file if file.startswith(("/", "<")) else absolute(pid, file)


def is_closed(pid: int) -> bool:
    try:
        os.readlink(f"/proc/{pid}/root")
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def through(pid: int, entry: str) -> str:
    """A path to what "root", "cwd" or "fd/N" is for the process. If /proc refuses, we take its files to be ours.

    But not a container's: our file of the same name would be another.
    """
    if not is_closed(pid) or has_another_root(pid):
        return f"/proc/{pid}/{entry}"
    target = "" if entry == "root" else link(pid, entry)
    return target if target is not None and target[:1] in ("", "/") else f"/proc/{pid}/{entry}"


def root_mount(pid: int) -> str | None:
    """The device and the folder that it has as "/". Anyone may read that."""
    rows = (line.split() for line in reversed((read(pid, "mountinfo") or "").splitlines()))
    return next((" ".join(row[2:4]) for row in rows if row[4:5] == ["/"]), None)


def has_another_root(pid: int) -> bool:
    """A mount namespace alone does not make one: systemd and Slurm use it for a private /tmp."""
    return root_mount(pid) not in (None, root_mount(self_pid()))


def reach(pid: int, path: str) -> str:
    """Our path to the file that the process means by this one. For a container's, this can block as a read can."""
    root = through(pid, "root")
    jail = link(pid, "root") or "/"  # after chroot, as opposed to pivot_root
    if root and (jail != "/" or link(pid, "ns/mnt") != link(self_pid(), "ns/mnt")) and (folder := link(pid, "cwd")):
        return root + _without_links(root, os.path.join(folder.removeprefix(jail), path))
    return root + path if os.path.isabs(path) else f"{through(pid, 'cwd')}/{path}"


def _without_links(root: str, path: str) -> str:
    """The kernel would follow a link to "/data" from our root, and so to another file than the process gets."""
    done, waiting, links = "/", path.split("/"), 0
    while waiting:
        step = os.path.normpath(os.path.join(done, waiting.pop(0)))
        try:
            target = os.readlink(root + step) if step != "/" else None
        except (OSError, ValueError):
            target = None
        if target is None:
            done = step
        elif (links := links + 1) > _MAX_LINKS:
            return "/dev/null/loop"  # which cannot exist
        else:
            done, waiting = "/" if target.startswith("/") else done, target.split("/") + waiting
    return done


@contextmanager
def memory(pid: int) -> Iterator[int | None]:
    """A descriptor to read it by: our own, or one that its agent has lent."""
    try:
        own = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    except OSError as error:
        session = agents.find(pid) if isinstance(error, PermissionError) else None
        yield session.descriptors.get("memory") if session else None
        return
    try:
        yield own
    finally:
        os.close(own)


def may_read_memory(pid: int) -> bool:
    """Without an agent's help. That takes the same permission as ptrace, by a call which filters leave alone."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except OSError:
        return False
    return True


def read_stat(pid: int, entry: str = "stat") -> Stat | None:
    if not (text := read(pid, entry)):
        return None
    name, _, rest = text.partition("(")[2].rpartition(")")
    fields = rest.split()
    return Stat(
        name=name,
        state=fields[0],
        parent=int(fields[1]),
        session=int(fields[3]),
        forked=bool(int(fields[6]) & _FORKED_WITHOUT_EXEC),
        cpu_seconds=(int(fields[11]) + int(fields[12])) / _TICKS,
        reaped_cpu_seconds=(int(fields[13]) + int(fields[14])) / _TICKS,
        start_ticks=int(fields[19]),
        exit_status=int(fields[49]) if len(fields) > 49 else 0,
        in_background=fields[4] != "0" and fields[5] != fields[2],
        major_faults=int(fields[9]),
    )


def status(pid: int, entry: str = "status") -> dict[str, str]:
    lines = (line.partition(":") for line in (read(pid, entry) or "").splitlines())
    return {key: value.strip() for key, _, value in lines}


def owner(pid: int) -> int | None:
    fields = status(pid).get("Uid", "").split()
    return int(fields[0]) if fields else None


def own_pid(pid: int) -> int:
    """As the process knows it, which differs in a container."""
    return int((status(pid).get("NSpid") or str(pid)).split()[-1])


def self_pid() -> int:
    """Ours, as this /proc numbers it."""
    try:
        return int(os.readlink("/proc/self"))
    except OSError:
        return os.getpid()


def has_other_pids(pid: int) -> bool:
    """It is in a PID namespace beneath ours, so a number in its memory or its files is not ours."""
    return len(status(pid).get("NSpid", "").split()) > 1


def has_the_hosts_pids() -> bool:
    """Whether we are in the first PID namespace, whose number is a constant of the kernel."""
    return link(self_pid(), "ns/pid") == "pid:[4026531836]"


def our_pid(beside: int, number: int | None) -> int | None:
    """Of the process that `beside` knows by this number."""
    if number is None or not has_other_pids(beside):
        return number
    namespace = link(beside, "ns/pid")
    neighbours = (pid for pid in pids() if namespace and link(pid, "ns/pid") == namespace)
    return next((pid for pid in neighbours if own_pid(pid) == number), None)


def our_thread_ids(pid: int) -> dict[int, int]:
    """By the numbers that the process knows them by."""
    numbers = (status(pid, f"task/{id}/status").get("NSpid", "").split() for id in _thread_ids(pid))
    return {int(each[-1]): int(each[0]) for each in numbers if each}


def environment(pid: int) -> dict[str, str] | None:
    """As the process was started with it. None where it may not be read."""
    if (text := read(pid, "environ")) is None:
        return None
    return {name: value for name, _, value in (entry.partition("=") for entry in text.split("\0")) if name}


def arguments(pid: int) -> list[str]:
    """Its command line, which can block as any read of its memory can."""
    return (read(pid, "cmdline") or "").rstrip("\0").split("\0")


def is_spawned(pid: int) -> bool:
    """By multiprocessing, in a fresh interpreter."""
    return "--multiprocessing-fork" in arguments(pid)


def program(pid: int) -> str:
    """The executable's name, and not the process title, which a job can fill with its arguments."""
    return os.path.basename(link(pid, "exe") or "?").removesuffix(" (deleted)")


def signal_name(number: int) -> str | None:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}" if number else None)


def has_library(pid: int, name: str) -> bool:
    return f"/{name}" in (read(pid, "maps") or "")


def runnable_threads() -> int:
    """On the whole machine, at this moment."""
    try:
        with open("/proc/loadavg") as file:
            return int(file.read().split()[3].partition("/")[0])
    except (OSError, IndexError, ValueError):
        return 0


def is_alive(pid: int, start_ticks: int) -> bool:
    """The start time tells our process from a later one with the same PID."""
    now = read_stat(pid)
    return now is not None and now.start_ticks == start_ticks and not now.ended


def thread_stats(pid: int) -> dict[int, Stat]:
    return {int(id): found for id in _thread_ids(pid) if (found := read_stat(pid, f"task/{id}/stat"))}


def _thread_ids(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []


def lineage(pid: int) -> Iterator[tuple[int, Stat]]:
    """A process and its ancestors, innermost first."""
    while pid and (stat := read_stat(pid)):
        yield pid, stat
        pid = stat.parent


def descendants(tops: Iterable[int], stop_at: Container[int] = ()) -> dict[int, Stat]:
    """Parents before their children. Those in `stop_at` are listed, and not what is beneath them."""
    children_of = _listed_children if _LISTS_CHILDREN else _children_by_scan()
    found: dict[int, Stat] = {}
    parents = list(tops)
    for parent in parents:
        for pid in () if parent in stop_at else children_of(parent):
            if pid not in found and (stat := read_stat(pid)):
                found[pid] = stat
                parents.append(pid)
    return found


def _listed_children(pid: int) -> list[int]:
    return [int(child) for id in _thread_ids(pid) for child in (read(pid, f"task/{id}/children") or "").split()]


def _children_by_scan() -> Callable[[int], list[int]]:
    by_parent: dict[int, list[int]] = {}
    for pid in pids():
        if found := read_stat(pid):
            by_parent.setdefault(found.parent, []).append(pid)
    return lambda pid: by_parent.get(pid, [])
