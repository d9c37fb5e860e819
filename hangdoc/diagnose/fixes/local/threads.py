"""For a chain that ends at a lock, queue or event between threads."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, replace

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.local import holding, wording
from hangdoc.diagnose.facts.local.holding import Use
from hangdoc.diagnose.facts.local.wait_chain import End, Step, Wait, WaitChain, awaits_a_task, lock_of, wants_to_enter
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.fixes.local import source
from hangdoc.diagnose.frameworks import worker_poll
from hangdoc.diagnose.model.result import Edit, Fix
from hangdoc.diagnose.source.syntax import argument, find, last_line

_MAKES_A_LOCK = re.compile(r"(\w+\.)?R?Lock")
_WAITS = re.compile(r".*\.(wait|join|result)")
_LOADER = re.compile(r"(.*\.)?\w*DataLoader")
_MAX_MOVED_LINES = 30


@dataclass
class _Making:
    """The statement that makes a lock."""

    file: str
    statement: ast.Assign | ast.AnnAssign
    target: ast.expr
    call: ast.Call

    @property
    def reentrant(self) -> str:
        module, dot, _ = ast.unparse(self.call.func).rpartition(".")
        return f"{module}{dot}RLock()" if module else '__import__("threading").RLock()'


def fixes(case: Case, chain: WaitChain) -> list[Fix]:
    if chain.end is End.CYCLE:
        return _for_a_cycle(case, chain)
    if chain.end is End.FORKED_LOCK:
        return [_renew_after_fork(case, chain), spawn(case, chain)]
    return [_for_an_abandoned_wait(chain)] if chain.end is End.ABANDONED else []


def cycle_of(chain: WaitChain) -> list[Step]:
    first = [step.actor for step in chain.steps].index(chain.steps[-1].awaited)
    return list(chain.steps[first:])


def _for_a_cycle(case: Case, chain: WaitChain) -> list[Fix]:
    cycle = cycle_of(chain)
    if all(step.wait is Wait.LOCK for step in cycle):
        return [_reentrant(case, cycle[0])] if len(cycle) == 1 else _one_order(case, cycle)
    for step, following in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
        if step.wait is Wait.LOCK and following.wait is not Wait.LOCK:
            return [_wait_outside(case, chain, step)]
    if all(awaits_a_task(step.actor) for step in cycle):
        detail = "A task that waits for another task of its own pool takes up the thread that the other needs."
        title = "Call the inner task directly, or give it a pool of its own."
        return [Fix(title, detail, "Less overlap, or more threads.")]
    title = "Let one of the threads do its part before it waits for the other."
    detail = "For a queue: empty it before join(), and end the reader with a last item."
    return [Fix(title, detail, "The threads overlap less.")]


def _making(case: Case, use: Use | None) -> _Making | None:
    """By its last name: `self.lock` and `cache.lock` may be one. Only if a single statement fits."""
    found = []
    for file, node in source.kept_nodes(case) if use else ():
        if not (use and isinstance(node, ast.Assign | ast.AnnAssign)):
            continue
        whole = node.targets[0] if isinstance(node, ast.Assign) else node.target
        for target, value in zip(
            getattr(whole, "elts", [whole]), getattr(node.value, "elts", [node.value]), strict=False
        ):
            is_it = _last_name(target) == _last_name(use.expression)
            if is_it and isinstance(value, ast.Call) and source.is_named(value, _MAKES_A_LOCK):
                found.append(_Making(file, node, target, value))
    return found[0] if len(found) == 1 else None


def _last_name(node: ast.expr) -> str:
    return ast.unparse(node).rpartition(".")[2]


def _reentrant(case: Case, step: Step) -> Fix:
    use = holding.awaited(case.code, step.actor)
    name = f"`{use.name}`" if use else "the lock"
    taken = holding.held(case.code, step.actor, step.actor.waits_on)
    if taken and not taken.is_entered:
        title = f"Release {name} on every path: take it by `with` in place of the acquire() at line {taken.line}."
        return Fix(title, "If the thread is meant to take it twice, make it a threading.RLock.", "None.")
    made = _making(case, use)
    edit = edits.replace(case.code, made.file, made.call, made.reentrant) if made else None
    example = [f"{use.name if use else 'lock'} = threading.RLock()"]
    title = f"Make {name} an RLock, which its holder may take again."
    return edits.fix(title, "", "The inner call sees what the outer one has half done.", edit, example)


def _one_order(case: Case, cycle: list[Step]) -> list[Fix]:
    wanted = [holding.awaited(case.code, step.actor) for step in cycle]
    names = " and ".join(f"`{use.name}`" for use in wanted if use) if all(wanted) and len(cycle) == 2 else "the locks"
    taken = (holding.held(case.code, step.awaited, step.actor.waits_on) for step in cycle)
    order = Fix(f"Take {names} in the same order in every thread.", "", "A lock is held a little longer.")
    if wait := next(filter(None, map(_wait_under, taken)), None):  # a new order alone would only move the deadlock
        detail = f"Also move `{ast.unparse(wait)}` at line {wait.lineno} out from under its lock."
        return [replace(order, detail=detail)]
    swaps = (_take_first(case, step, before) for step, before in zip(cycle, [cycle[-1], *cycle[:-1]], strict=True))
    swap = next(filter(None, swaps), [])
    order = replace(order, edits=swap)
    merged = _one_lock(case, [made for use in wanted if (made := _making(case, use))]) if len(cycle) == 2 else []
    one = Fix(f"Use one RLock for {names}.", "", "The threads overlap less.", merged)
    return [one, order] if merged and not swap else [order, one] if merged or not swap else [order]


def _wait_under(taken: Use | None) -> ast.Call | None:
    """A wait for another thread, without a timeout, in the block that holds this lock."""
    calls = find(ast.Call, taken.statement) if taken else []
    bare = (call for call in calls if not call.args and not call.keywords)
    return next((call for call in bare if source.is_named(call, _WAITS)), None)


def _take_first(case: Case, step: Step, before: Step) -> list[Edit]:
    """Has this thread take the lock that it waits for before the one that it holds, if one function takes both."""
    inner = holding.awaited(case.code, step.actor)
    outer = holding.held(case.code, step.actor, before.actor.waits_on)
    if not (inner and outer and inner.scope is outer.scope and inner.is_entered and outer.is_entered):
        return []
    file = inner.scope.file
    if not source.editable_scope(case.code, step.actor.own_frame):
        return []
    first, second = outer.expression, inner.expression
    if inner.line == outer.line:
        between = (case.code.line(file, inner.line) or "").encode()[first.end_col_offset : second.col_offset].decode()
        span = (inner.line, first.col_offset), (inner.line, second.end_col_offset or 0)
        made = [edits.splice(case.code, file, *span, f"{inner.name}{between}{outer.name}")]
    elif isinstance(outer.statement, ast.With) and outer.statement.body == [inner.statement]:
        made = [edits.replace(case.code, file, first, inner.name), edits.replace(case.code, file, second, outer.name)]
    else:  # what lies between the two must stay under the outer lock
        made = [edits.replace(case.code, file, first, f"{inner.name}, {outer.name}"), _without_its_with(case, inner)]
    return source.together(made)


def _without_its_with(case: Case, use: Use) -> Edit | None:
    block = use.statement
    if not isinstance(block, ast.With) or len(block.items) > 1 or block.items[0].optional_vars:
        return None
    is_short = last_line(block) - block.body[0].lineno < _MAX_MOVED_LINES
    return edits.unwrapped(case.code, use.scope, block) if is_short else None


def _one_lock(case: Case, made: list[_Making]) -> list[Edit]:
    if len(made) != 2 or made[0].file != made[1].file:
        return []
    first, second = sorted(made, key=lambda each: each.statement.lineno)
    scopes = [case.code.scope(each.file, each.statement.lineno) for each in made]
    if scopes[0] is not scopes[1] or first.statement.lineno == second.statement.lineno:
        return []
    found = [
        edits.replace(case.code, first.file, first.call, first.reentrant),
        edits.replace(case.code, second.file, second.call, ast.unparse(first.target)),
    ]
    return source.together(found)


def _wait_outside(case: Case, chain: WaitChain, step: Step) -> Fix:
    """The holder of the lock waits for the thread that wants it."""
    taken = holding.held(case.code, step.awaited, step.actor.waits_on)
    edit = None
    for _, frame in step.awaited.user_frames:
        if taken and isinstance(taken.statement, ast.With) and source.editable_scope(case.code, frame) is taken.scope:
            edit = edit or source.out_of_the_block(case.code, taken.scope, taken.statement, frame.line)
    name = f"`{taken.name}`" if taken else "the lock"
    title = f"Release {name} before waiting for {wording.name_of(chain, step.actor)}."
    return Fix(title, "", "What the lock guards may change during the wait.", [edit] if edit else [])


def _renew_after_fork(case: Case, chain: WaitChain) -> Fix:
    use, lock = holding.awaited(case.code, chain.last), lock_of(chain.last)
    title = f"Give each forked process a new {f'`{use.name}`' if use else 'lock'}."
    cost = "The child may see what the holder had half done."
    made = _making(case, use)
    scope = case.code.scope(made.file, made.statement.lineno) if made else None
    new = ast.unparse(made.call) if made else f"threading.{'RLock' if lock and lock.kind == 'rlock' else 'Lock'}()"
    target = made.target if made else use.expression if use else None
    if isinstance(target, ast.Attribute):
        renewal = f'setattr({ast.unparse(target.value)}, "{target.attr}", {new})'
    elif isinstance(target, ast.Name) and (scope is None or scope.name == "<module>"):
        renewal = f"globals().update({target.id}={new})"
    else:
        return Fix(title, "Make it in the child, or fork before any thread takes it.", cost)
    line = f"os.register_at_fork(after_in_child=lambda: {renewal})"
    if not (made and scope and source.starts_its_line(case.code, made.file, made.statement)):
        return Fix(title, "Where the lock is made:", cost, example=[line])
    imports = (node for file, node in source.kept_nodes(case) if file == made.file and isinstance(node, ast.Import))
    has_os = any(node.col_offset == 0 and alias.name == "os" for node in imports for alias in node.names)
    return Fix(
        title, "", cost, [edits.insert_after(case.code, scope, made.statement, ["import os"] * (not has_os) + [line])]
    )


def loader_call(case: Case) -> tuple[str, ast.Call] | None:
    """If the kept source makes only one DataLoader with workers."""
    calls = [(file, node) for file, node in source.kept_nodes(case) if isinstance(node, ast.Call)]
    found = [pair for pair in calls if source.is_named(pair[1], _LOADER) and argument(pair[1], "num_workers")]
    return found[0] if len(found) == 1 else None


def spawn(case: Case, chain: WaitChain) -> Fix:
    cost = "Slower starts. What the child is given must be picklable, and the script needs a `__main__` guard."
    if not chain.worker:
        example = ['multiprocessing.get_context("spawn").Process(...)  # or .Pool(...)']
        if worker_poll(chain.rank.frames) is not None:
            example = ['import multiprocess; multiprocess.set_start_method("spawn")  # datasets has its own copy']
        return Fix("Start the child by spawn, which copies no locks.", "", cost, example=example)
    made = loader_call(case)
    edit = edits.with_keyword(case.code, *made, "multiprocessing_context", '"spawn"') if made else None
    example = ['DataLoader(..., multiprocessing_context="spawn")']
    return edits.fix("Start the workers by spawn, which copies no locks.", "", cost, edit, example)


def _for_an_abandoned_wait(chain: WaitChain) -> Fix:
    use, lock = holding.awaited(chain.host.code, chain.last), lock_of(chain.last)
    name = use.name if use else lock.kind if lock else "it"
    if wants_to_enter(chain.last):
        detail = "An error or a return between acquire() and release() leaves it held."
        return Fix(f"Take the lock by `with {name}:` everywhere.", detail, "None.")
    kind = lock.kind if lock else "event"
    act = "get from" if chain.last.frames[1:2] and chain.last.frames[1].function in ("put", "join") else "put to"
    verb = {"queue": act, "event": "set", "semaphore": "release", "condition": "notify"}.get(kind, "serve")
    title = f"Make sure that the thread which should {verb} `{name}` does so even when it fails."
    detail = (
        'If it died, its error is in the log, under "Exception in thread". With `timeout=`, this wait would end too.'
    )
    return Fix(title, detail, "The waiting side has to handle the failure.")
