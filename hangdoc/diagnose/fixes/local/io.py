"""For a chain that ends at a file, pipe, socket or child."""

from __future__ import annotations

import ast

from hangdoc.diagnose.facts.commands import among_its_files
from hangdoc.diagnose.facts.local import wording
from hangdoc.diagnose.facts.local.actors import Actor
from hangdoc.diagnose.facts.local.wait_chain import End, Wait, WaitChain
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.fixes.local import source
from hangdoc.diagnose.frameworks.names import CONNECTS_WITH_A_TIMEOUT, RUNS_WITH_A_TIMEOUT, SOCKET_METHODS
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.source.syntax import last_line

_SOCKET_SECONDS = "60"
_CHILD_SECONDS = "600"
_RAISES = "A slower answer raises an error. Catch it, or the job ends."


def fixes(chain: WaitChain) -> list[Fix]:
    channel = chain.last.channel
    if chain.end is End.STOPPED:
        go_on = chain.host.command(f"kill -CONT {chain.last.process.pid}")
        return [Fix("Let the process go on.", "", "None.", example=[go_on])]
    if chain.end is not End.IO:
        return []
    if channel.kind in ("tcp", "socket") if channel else chain.last.is_in(Role.SOCKET_WAIT, 1):
        return for_a_socket(chain)
    if channel and channel.kind in ("pipe", "fifo"):
        return [_for_a_pipe(chain)]
    if channel and channel.kind in ("terminal", "device"):
        return [
            Fix(f"Use a file in place of {channel.path}.", "A terminal may be paused: Ctrl-Q resumes it.", "A restart.")
        ]
    mount = channel.mount if channel else None
    title = f"Bring back the file system{f' at {mount}' if mount else ''}."
    detail = "The job then goes on, unless the other ranks have timed out. If it is at fault, this hangs too:"
    probe = source.command("timeout -s KILL 10 stat -f", mount)
    probe = among_its_files(chain.host.snapshot, chain.rank.rank, probe)
    return [
        Fix(title, detail if probe else "The job then goes on.", "It may take an administrator.", example=probe),
        Fix("Keep these files on a local disk while the job runs.", "", "Local space, and a copy before or after."),
    ]


def for_a_socket(chain: WaitChain) -> list[Fix]:
    call, channel = chain.last.call, chain.last.channel
    peer = channel.peer if channel and channel.peer else "the other side"
    if call and call.action == "accept":
        other = Fix(f"Start whatever should connect to {peer}.", "The job then goes on.", "None.")
    else:
        detail = "If it answers or closes the connection, the call ends."
        other = Fix(f"Find out why {peer} is silent.", detail, "None, but it can happen again.")
    if call and call.timed:
        detail = "The call has a timeout, so it ends by itself, unless it is tried again and again."
        return [other, Fix("Shorten the timeout, or limit the retries.", detail, _RAISES)]
    if not chain.last.frames:
        return [other]
    if chain.last.is_in(Role.EVENT_LOOP, 3):
        example = [f"await asyncio.wait_for(..., {_SOCKET_SECONDS})"]
        return [Fix("Give the awaited call a timeout.", "", _RAISES, example=example), other]
    if channel and channel.zeromq:
        example = [f"socket.setsockopt(zmq.RCVTIMEO, {_SOCKET_SECONDS}_000)"]
        return [Fix("Give the socket a timeout, where it is made.", "", _RAISES, example=example), other]
    example = [f"socket.setdefaulttimeout({_SOCKET_SECONDS})  # at the start of the script"]
    by_hand = "Pass `timeout=` where the connection is made. For Python's sockets that are given none:"
    return [edits.fix("Give the call a timeout.", "", _RAISES, _socket_timeout(chain), example, by_hand), other]


def _socket_timeout(chain: WaitChain) -> Edit | None:
    code, frame = chain.host.code, chain.last.own_frame
    if not (frame and (scope := source.editable_scope(code, frame))):
        return None
    on_the_line = scope.calls_at(frame.line)
    for call in on_the_line:
        if source.is_named(call, CONNECTS_WITH_A_TIMEOUT):
            return edits.with_keyword(code, frame.file, call, "timeout", _SOCKET_SECONDS)
    for call in on_the_line:
        owner = call.func.value if isinstance(call.func, ast.Attribute) and call.func.attr in SOCKET_METHODS else None
        # A library's own frames would lie beneath a method that is not a socket's.
        is_direct = chain.last.frames[0] == frame or chain.last.frames[0].file.endswith("/socket.py")
        if isinstance(owner, ast.Name | ast.Attribute) and is_direct and chain.last.caller == frame:
            line = f"{ast.unparse(owner)}.settimeout({_SOCKET_SECONDS})"
            statement = scope.statement_of(call)
            fits = source.starts_its_line(code, frame.file, statement)
            return edits.insert_before(code, scope, statement, [line]) if fits else None
    earlier = [
        each for each in scope.calls if each.lineno < frame.line and source.is_named(each, CONNECTS_WITH_A_TIMEOUT)
    ]
    return edits.with_keyword(code, frame.file, earlier[0], "timeout", _SOCKET_SECONDS) if len(earlier) == 1 else None


def _for_a_pipe(chain: WaitChain) -> Fix:
    actor = chain.last
    assert actor.call and actor.channel
    writes, others = actor.call.action == "write", wording.other_end(actor)
    if waiter := wording.waiter_at_the_other_end(chain):
        return _serve_the_pipe(chain, waiter, writes)
    if others:
        title = f"Make {wording.parties(others)} {'read from' if writes else 'write to'} the pipe, or close it."
        detail = "A process that merely inherited it keeps it open too."
        if actor.channel.standard == "output":
            detail = "It may be a pager, or a `tee` or log shipper that is stuck. Or send the job's output to a file."
        return Fix(title, detail, "None.")
    if actor.channel.path:
        title = f"Start the program that should {'read' if writes else 'write'} {actor.channel.path}."
        detail = "The job then goes on. If it should be an ordinary file, put one in its place and restart."
        return Fix(title, detail, "None, or a restart.")
    detail = (
        "If that was a child, it has ended: its error may be in the log. Close the ends that this process does not use."
    )
    return Fix(f"Make sure that something {'reads' if writes else 'writes to'} the pipe.", detail, "A restart.")


def _serve_the_pipe(chain: WaitChain, waiter: Actor, child_writes: bool) -> Fix:
    if any(frame.file.endswith("/multiprocessing/queues.py") for frame in chain.last.frames) and child_writes:
        detail = "A process does not end before all that it has put on a queue has been read."
        return Fix("Take the results from the queue before joining the process.", detail, "None.")
    child, made = _communicate(chain, waiter)
    title = (
        "Read the child's output while waiting for it." if child_writes else "Close the child's input before waiting."
    )
    detail = "communicate() serves all of its pipes, and returns the output and the errors."
    example = [] if made else [f"output, errors = {child}.communicate()"]
    return Fix(title, detail, "The output is held in memory.", made, example)


def _communicate(chain: WaitChain, waiter: Actor) -> tuple[str, list[Edit]]:
    """The user's name for the child, and the edits. Later reads would find the pipes closed, so they change too."""
    code, frame = chain.host.code, waiter.own_frame
    scope = source.editable_scope(code, frame) if waiter.caller == frame else None
    for call in scope.calls_at(frame.line) if scope and frame else ():
        if scope and isinstance(call.func, ast.Attribute) and call.func.attr == "wait" and not call.args:
            child = ast.unparse(call.func.value)
            names = {f"{child}.stdout": "child_output", f"{child}.stderr": "child_errors"}
            pipes = [node for node in scope.nodes(ast.Attribute) if ast.unparse(node) in names]
            reads = {f"{pipe}.read()": name for pipe, name in names.items()}
            later = [each for each in scope.calls if each.lineno > last_line(call) and ast.unparse(each) in reads]
            if not isinstance(scope.parents[call], ast.Expr) or len({each.lineno for each in later}) != len(pipes):
                return child, []
            receivers = "child_output, child_errors = " * bool(later)
            made = [edits.replace(code, scope.file, call.func, f"{receivers}{child}.communicate")]
            made += [edits.replace(code, scope.file, each, reads[ast.unparse(each)]) for each in later]
            return child, source.together(made)
    return "child", []


def for_a_child(chain: WaitChain) -> list[Fix]:
    """Whatever the child is stuck on, its parent need not wait for ever."""
    step = next((step for step in chain.steps if step.wait is Wait.CHILD), None)
    if step is None:
        return []
    parent, pid = step.actor, step.awaited.process.pid
    cost = "Its work. The call that waits for it may raise an error."
    end = Fix("End the child, to let this run go on.", "", cost, example=[chain.host.command(f"kill {pid}")])
    frame = parent.own_frame
    is_timed = parent.call is not None and (parent.call.timed or parent.call.action == "sleep")
    if is_timed or not frame or parent.caller != frame:
        return [end]
    scope = source.editable_scope(chain.host.code, frame)
    in_subprocess = any(each.file.endswith("/subprocess.py") for each in parent.frames)
    calls = [call for call in scope.calls_at(frame.line) if source.is_named(call, RUNS_WITH_A_TIMEOUT)] if scope else []
    edit = None
    if calls and in_subprocess:
        edit = edits.with_keyword(chain.host.code, frame.file, calls[0], "timeout", _CHILD_SECONDS)
    by_hand = f"subprocess.run(), join(), get() and result() take `timeout={_CHILD_SECONDS}`."
    cost = "A child that is merely that slow counts as failed."
    return [edits.fix("Give the wait for the child a timeout.", "", cost, edit, [], by_hand), end]
