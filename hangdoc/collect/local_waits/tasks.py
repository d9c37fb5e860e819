"""A server's threads and suspended coroutines, and which connections each of them has in hand."""

from __future__ import annotations

from contextlib import suppress

from hangdoc.collect.memory import layout as at
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.memory.interpreter import Modules
from hangdoc.collect.stacks import frames, reader
from hangdoc.collect.stacks.pyspy import Dump, SpyFrame, SpyThread
from hangdoc.collect.system import procfs, sockets, tcp

# Where asyncio's streams and the web frameworks keep the way to their socket.
_TOWARDS_THE_SOCKET = ("_sock", "_transport", "transport", "_protocol", "connection")
_MAX_HOPS = 3
_MAX_TASKS = 64
_MAX_DEPTH = 64
# Earlier versions keep a coroutine's frame apart from it, and later ones list their tasks in C.
_FRAME_IN_A_COROUTINE = {"3.11": 80, "3.12": 72, "3.13": 72}
_STACK_TOP = 64
_SET_MASK = 32


def connections(pid: int, heap: Heap, thread: SpyThread) -> list[int]:
    """The inodes of the sockets that its variables lead to."""
    variables = {address for frame in thread.frames for address in frame.addresses.values()}
    descriptors = {_descriptor(heap, address, _MAX_HOPS) for address in variables}
    links = (procfs.link(pid, f"fd/{number}") or "" for number in descriptors if number is not None)
    found = set(sockets.named_by(links))
    if not found and (client := _asgi_client(heap, thread)):
        found = {each.inode for each in tcp.Tables().of(pid) if each.remote[1] == client}
    return sorted(found)


def _asgi_client(heap: Heap, thread: SpyThread) -> int | None:
    """Its port. uvloop keeps the socket in C, but every ASGI application is called with a `scope`."""
    for frame in thread.frames:
        with suppress(BadRead, KeyError, IndexError):
            return heap.integer(heap.sequence(heap.mapping(heap.without_cell(frame.addresses["scope"]))["client"])[1])
    return None


def _descriptor(heap: Heap, address: int, hops: int) -> int | None:
    with suppress(BadRead):
        address = heap.without_cell(address)
        if heap.is_a(address, "socket"):
            return heap.int32(address + at.OBJECT_BODY)
        if hops and heap.type_of(address).flags & at.FLAG_HEAP_TYPE:
            attributes = _attributes(heap, address)
            found = (
                _descriptor(heap, attributes[name], hops - 1) for name in _TOWARDS_THE_SOCKET if name in attributes
            )
            return next((number for number in found if number is not None), None)
    return None


def _attributes(heap: Heap, address: int) -> dict[str, int]:
    found = heap.slots(address)
    with suppress(BadRead):  # it may have nothing but those
        found |= heap.attributes(address)
    return found


def suspended(heap: Heap, dump: Dump) -> list[SpyThread]:
    """The tasks of asyncio that wait, each as a thread without an id. Not the one that the loop was started with."""
    if (offset := _FRAME_IN_A_COROUTINE.get((dump.python or "").rpartition(".")[0])) is None:
        return []
    found = []
    with suppress(BadRead, KeyError):
        module = Modules(heap, dump.interpreter).globals_of("asyncio.tasks")
        registry = heap.attributes(module.get("_scheduled_tasks") or module["_all_tasks"])["data"]
        starters = (frame for thread in dump.threads for frame in thread.frames if "/asyncio/" in frame.filename)
        first = {frame.addresses.get(name) for frame in starters for name in ("future", "task")}
        for reference in _members(heap, registry)[:_MAX_TASKS]:
            with suppress(BadRead):
                task = heap.word(reference + at.OBJECT_BODY)
                if task not in first and (stack := _awaiting(heap, _coroutine_of(heap, task), offset)):
                    found.append(SpyThread(stack, thread_id=task))
    return found


def _members(heap: Heap, a_set: int) -> list[int]:
    mask, table = heap.words(a_set + _SET_MASK, 2)
    entries = heap.words(table, 2 * (mask + 1))
    return [key for key, hashed in zip(entries[::2], entries[1::2], strict=True) if key and hashed != -1]


def _is_a_coroutine(heap: Heap, address: int) -> bool:
    with suppress(BadRead):
        return address > 0xFFFF and heap.type_of(address).name == "coroutine"
    return False


def _coroutine_of(heap: Heap, task: int) -> int:
    """Its field moves between versions, and is the only one of that type."""
    fields = heap.words(task, min(heap.type_of(task).basic_size, 256) // 8)[2:]
    return next((field for field in fields if _is_a_coroutine(heap, field)), 0)


def _awaiting(heap: Heap, coroutine: int, offset: int) -> list[SpyFrame]:
    """Innermost first. What a suspended frame awaits is on the top of its stack of values."""
    stack: list[SpyFrame] = []
    while len(stack) < _MAX_DEPTH and _is_a_coroutine(heap, coroutine):
        frame = coroutine + offset
        height = heap.int32(frame + _STACK_TOP)
        if height <= 0 or (found := frames.frame_at(heap, frame, frames.Codes())) is None:  # it runs, or has ended
            break
        found.short_filename = reader.shortened(found.filename)
        stack.insert(0, found)
        coroutine = heap.word(frame + heap.layout.frames.locals + 8 * (height - 1))
    return stack
