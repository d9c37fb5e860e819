"""A chain in words."""

from __future__ import annotations

import re

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.facts.describe import listed, thread_name
from hangdoc.diagnose.facts.engines import is_a_worker
from hangdoc.diagnose.facts.local import holding
from hangdoc.diagnose.facts.local.actors import Actor
from hangdoc.diagnose.facts.local.wait_chain import End, Step, Wait, WaitChain, lock_of, wants_to_enter
from hangdoc.diagnose.frameworks import build_in
from hangdoc.diagnose.model.roles import Role
from hangdoc.evidence.host import Channel, Party, Process

_UNNAMED = {"rlock": "a lock", "event": "an event", "future": "a task's result"}
_ON_A_FILE = {"read": "reads", "write": "writes", "open": "opens", "inspect": "waits for the file system at"}
_IN_A_SERVER = {
    End.AWAITS_WEIGHTS: "waits for the trainer's weights",
    End.IDLE_WORKER: "is idle: it has left the call, or never got it",
    End.SPINS: "only polls, or waits while it spins",
    End.AWAITS: "awaits something that has not come",
    End.IDLE_SERVER: "is idle: no thread or task of it is seen to have the request",
}
_SHOWN_FRAMES = 6
_PLURALS = {"is": "are", "has": "have"}


def for_several(does: str) -> str:
    """ "waits for its child" as said of several ranks."""
    if does.startswith("waits, "):
        return does.replace("waits", "wait", 1)
    verb, _, rest = does.partition(" ")
    rest = re.sub(r"^(for |on )?its ", r"\1their ", rest)
    return f"{_PLURALS.get(verb) or verb.removesuffix('s')} {rest}".rstrip()


def program(name: str) -> str:
    """x86_64-linux-gnu-g++-12 is g++ to its user."""
    return re.sub(r"^\w+(-\w+)?-linux-gnu-", "", name)


def _with_its_program(process: Process) -> str:
    return f"{process.pid} ({process.script or program(process.name)})"


def server_name(process: Process) -> str:
    return f"server {_with_its_program(process)}"


def engines_name(process: Process) -> str:
    return f"{process.title} (pid {process.pid})" if process.title else f"process {_with_its_program(process)}"


def name_of(chain: WaitChain, actor: Actor) -> str:
    if any(each.actor is actor for each in chain.engine):
        return engines_name(actor.process)
    enters = any(step.awaited is actor and step.actor.process is not actor.process for step in chain.steps)
    if actor.process.server == actor.process.pid and (enters or actor.thread.main):
        return server_name(actor.process) if enters else "the server's main thread"
    if actor.process.server and enters:
        return f"child process {actor.process.pid} ({program(actor.process.name)})"
    if not actor.thread.main and actor is not chain.host.start:
        return thread_name(actor.frames)
    if actor.process is chain.host.own:
        return "the training thread" if actor is chain.host.start and not is_a_worker(chain.rank) else "the main thread"
    if actor is chain.worker:
        return f"DataLoader worker {actor.process.pid}"
    return f"child process {actor.process.pid} ({program(actor.process.name)})"


def parties(found: list[Party]) -> str:
    return listed([f"process {party.pid} ({program(party.name)})" for party in found], most=2)


def awaited_object(chain: WaitChain, actor: Actor) -> str:
    lock = lock_of(actor)
    kind = lock.kind if lock else "future"
    if use := holding.awaited(chain.host.code, actor):
        return f"`{use.name}`" if wants_to_enter(actor) else f"the {kind} `{use.name}`"
    return _UNNAMED.get(kind, f"a {kind}")


def step_does(chain: WaitChain, step: Step) -> str:
    awaited = name_of(chain, step.awaited)
    if step.wait in (Wait.WORKER, Wait.CHILD):
        return f"waits for its {awaited}"
    if step.wait is Wait.SERVER:
        addresses = (peer.address for peer in step.actor.thread.peers if peer.pid == step.awaited.process.pid)
        return f"waits for {awaited}" + next((f" at {address}" for address in addresses), "")
    if step.wait is Wait.ENGINE:
        return f"waits for {awaited}, {'to reply' if chain.asks else 'to take the weights'}"
    if step.wait is Wait.NAMED:
        return f"waits, perhaps for {awaited}, which --also names"
    if step.wait is Wait.JOIN:
        return f"waits for {awaited} to end"
    wanted = awaited_object(chain, step.actor)
    if step.wait is Wait.SIGNAL:
        return f"waits on {wanted}" + (", in its own pool" if step.awaited is step.actor else f" for {awaited}")
    taken = holding.held(chain.host.code, step.awaited, step.actor.waits_on)
    where = f" at line {taken.line}" if taken else ""
    if step.awaited is step.actor:
        return f"waits for {wanted}, which it took itself{where}"
    known = taken or ((lock := lock_of(step.actor)) and lock.owner)
    return f"waits for {wanted}, which {awaited} {'took' if known else 'may hold'}{where}"


def last_does(chain: WaitChain) -> str:
    actor = chain.last
    if chain.end is End.IO:
        return _io(chain)
    if chain.end is End.LOCK_FILE:
        return (
            f"waits for the lock file {actor.thread.lock_file.path}"
            if actor.thread.lock_file
            else "waits for a lock file"
        )
    if chain.end is End.FORKED_LOCK:
        return f"waits for {awaited_object(chain, actor)}, which was held when it was forked"
    if chain.end is End.ABANDONED:
        wanted = awaited_object(chain, actor)
        if wants_to_enter(actor):
            return f"waits for {wanted}, which was taken and not released"
        return f"waits on {wanted}, which no other thread {'is seen to use' if chain.guessed else 'is left to serve'}"
    if chain.end is End.IDLE_CHILDREN:
        return f"waits for its {'DataLoader' if chain.awaits_a_batch else 'pool'}'s workers, none of which has a task"
    if chain.end is End.RUNS and actor.process.server:
        return "is at work"
    if chain.end is End.SPINS and chain.to_an_engine:
        return "waits for the other workers, or for its GPU"
    if chain.end in _IN_A_SERVER:
        return _IN_A_SERVER[chain.end]
    if chain.end is End.UNSEEN and actor.process.server:
        return "is blocked" if actor.frames else "does no work, and has no Python stack that could be read"
    if chain.end is End.RUNS and build_in(actor.frames):
        return "is compiling"
    if chain.rank.state == "engine" and not (chain.steps or chain.asks):
        return "waits for the engine to take the weights"
    if chain.end is End.UNSEEN and not chain.left_the_rank:
        return "waits for a DataLoader worker" if chain.awaits_a_batch else _unseen(actor)
    return {
        End.RUNS: "is running",
        End.STOPPED: "is stopped",
        End.SLEEPS: "sleeps",
        End.NATIVE_LOCK: "waits on a lock in native code",
    }.get(chain.end, "is blocked in a call that could not be read")


def of_the_server(chain: WaitChain) -> list[str]:
    if not chain.to_a_server:
        return []
    told = []
    if is_unaccepted(chain):
        told.append("The server has not accepted this connection: it is still held up by something earlier.")
    if chain.end is End.UNSEEN and not chain.last.frames:
        told.append("A proxy or a tunnel looks the same while the server behind it works.")
    shown = chain.to_an_engine.awaited if chain.to_an_engine else chain.last
    frames = [frame for frame in shown.frames if frameworks.origin(frame) != "stdlib"][:_SHOWN_FRAMES]
    if frames and chain.end is not End.IDLE_SERVER:
        places = ", ".join(f"{frame.function} ({frame.file.rpartition('/')[2]}:{frame.line})" for frame in frames)
        told.append(f"The stack in process {shown.process.pid}, innermost first: {places}.")
    return told


def is_unaccepted(chain: WaitChain) -> bool:
    step = chain.to_a_server
    own = [peer for peer in step.actor.thread.peers if peer.pid == step.awaited.process.pid] if step else []
    return bool(own) and all(peer.connection is None for peer in own)


def waits_for_its_client(chain: WaitChain) -> bool:
    """The server reads the very connection on which the rank waits for the answer."""
    step, call = chain.to_a_server, chain.last.call
    if not (step and call and call.channel and step.actor.call and chain.end is End.IO):
        return False
    both_read = call.action == step.actor.call.action == "read"
    return both_read and call.channel.inode in {peer.connection or 0 for peer in step.actor.thread.peers}


def _unseen(actor: Actor) -> str:
    return "waits for a child process" if actor.is_in(Role.CHILD_WAIT, 2) else "is blocked"


def _io(chain: WaitChain) -> str:
    actor = chain.last
    call, channel = actor.call, actor.channel
    if call is None or channel is None:
        if actor.thread.state == "D":
            return "is blocked on a disk or mount"
        return (
            "waits on a socket"
            if actor.frames and frameworks.role(actor.frames[0]) is Role.SOCKET_WAIT
            else "is blocked on a file"
        )
    if waits_for_its_client(chain):
        return "waits for more of the request, on the same connection"
    if channel.kind in ("tcp", "socket"):
        peer = channel.peer or "a socket's peer"
        if call.action == "accept":
            return f"waits for a connection on {channel.peer or 'a socket'}"
        return {"connect": f"connects to {peer}", "write": f"waits to send to {peer}"}.get(
            call.action, f"waits for data from {peer}"
        )
    if channel.kind in ("pipe", "fifo"):
        return _on_a_pipe(chain, channel, call.action == "write")
    return f"{_ON_A_FILE.get(call.action, 'waits on')} {channel.path}"


def other_end(actor: Actor) -> list[Party]:
    """A process may have both ends open."""
    found = actor.channel.other_end if actor.channel else None
    return [party for party in found or [] if party.pid != actor.process.pid]


def waiter_at_the_other_end(chain: WaitChain) -> Actor | None:
    """One that waits for the last thread, and so is not going to serve its pipe."""
    pids = {party.pid for party in other_end(chain.last)}
    return next((actor for actor in reversed(chain.actors) if actor.process.pid in pids), None)


def _on_a_pipe(chain: WaitChain, channel: Channel, writes: bool) -> str:
    pipe = f"the named pipe {channel.path}" if channel.path else f"a {'full ' * writes}pipe"
    pipe = f"its standard {channel.standard}, {pipe}" if channel.standard else pipe
    does = f"writes to {pipe}" if writes else f"reads {pipe}"
    does += "," if channel.path else ""
    if waiter := waiter_at_the_other_end(chain):
        who = "the rank" if waiter.process is chain.host.own else name_of(chain, waiter)
        return f"{does} which {who} does not {'read' if writes else 'write to or close'} while it waits"
    if others := other_end(chain.last):
        return f"{does} whose other end is with {parties(others)}"
    return f"{does} which no other process in sight {'reads' if writes else 'writes to'}"
