"""Puts the conditions, the dummy runs and their way into the loss together, for every fork of a forward pass."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.fixes.dummy import text
from hangdoc.diagnose.fixes.dummy.anchors import anchor_after, anchor_before
from hangdoc.diagnose.fixes.dummy.flat import flattened, note, noted, runs_in
from hangdoc.diagnose.fixes.dummy.forks import Arm, Fork, all_of, at_the_caller, forks_beneath, with_arms_merged
from hangdoc.diagnose.fixes.dummy.runs import Run, dummy_run
from hangdoc.diagnose.fixes.dummy.site import CannotWrite, Site, under, written
from hangdoc.diagnose.fixes.dummy.slices import JOIN, TEXT, Slice
from hangdoc.diagnose.fixes.dummy.tensors import DESCRIBES
from hangdoc.diagnose.model.result import Edit, Location
from hangdoc.diagnose.source.branch import Branch
from hangdoc.diagnose.source.guards import negated
from hangdoc.diagnose.source.index import Scope
from hangdoc.diagnose.source.routes import Route
from hangdoc.diagnose.source.syntax import called_name, find, last_line, loaded, names_in, stored
from hangdoc.evidence.values import MASK

# A condition is asked twice, so it must give the same answer twice.
_REPEATABLE = DESCRIBES | {"len", "isinstance", "type", "hasattr", "getattr", "bool", "count_nonzero", "get", "item"}
_REPEATABLE |= {"any", "all", "sum", "eq", "keys", "max", "min", "mean", "abs", "norm", "int", "float"}
_WHY = "# Every rank must run the same modules in the same order."
_RANKS_OF_A_SIDE = 3


@dataclass
class Dummies:
    edits: list[Edit] = field(default_factory=list)
    modules: list[int] = field(default_factory=list)  # that every rank runs then
    made_up: list[str] = field(default_factory=list)
    guessed: list[str] = field(default_factory=list)
    left: list[Location] = field(default_factory=list)  # branches on an input for which no dummy could be written
    not_empty: str | None = None  # a list of which the lines take an element


def site_of(branch: Branch, level: int) -> Site:
    ranks = [*branch.sides.ran[:_RANKS_OF_A_SIDE], *branch.sides.did_not[:_RANKS_OF_A_SIDE]]
    return Site(branch.model, branch.route[: level + 1], ranks, branch.target)


def dummies(branch: Branch) -> Dummies | None:
    """None unless the branch that was seen, and each other on which the ranks differ now, can be mended."""
    if branch.hop.owner is None or branch.guard.runs_when is None:
        return None
    levels = (level for level in range(branch.level + 1) if branch.route[level].owner is not None)
    forks = forks_beneath([site_of(branch, level) for level in levels])
    for fork in forks:
        fork.decided_it = branch.guard.node in fork.nodes
    if not any(fork.decided_it for fork in forks):
        return None
    deciding = [fork for fork in forks if fork.decided_it or (fork.inputs and _has_weights(fork))]
    try:
        return _Writer(deciding, branch.route[: branch.level + 1]).write()
    except CannotWrite:
        return None


def _has_weights(fork: Fork) -> bool:
    runs = [fork.site.modules_in(*arm.statements) for arm in fork.arms]
    differing = {module for own in runs for module in own if any(module not in other for other in runs)}
    return any(map(fork.site.model.tree.weights, differing))


class _Writer:
    def __init__(self, forks: list[Fork], route: Route) -> None:
        # The variables that hold an output on one side only.
        self._decided = {hop.scope: stored(hop.scope.statement_of(hop.call)) for hop in route[:-1]}
        self._decided |= {fork.site.scope: stored(fork.statement) for fork in forks if fork.decided_it}
        # Inner forks first: a dummy of the arm around one has to do what that then does.
        self._forks = sorted(forks, key=lambda fork: (-len(fork.site.route), -fork.line))
        self._mended: dict[ast.stmt, tuple[Fork, list[Arm]]] = {}
        self._imported: dict[Scope, set[str]] = {}
        self._found = Dummies()

    def write(self) -> Dummies:
        for fork in self._forks:
            try:
                self._mend(fork)
            except CannotWrite:
                is_needed = self._imported.get(fork.site.scope, set()) & stored(fork.statement)
                if fork.decided_it or is_needed or self._parts_them(fork):
                    raise
                self._found.left.append(fork.site.scope.location(fork.line))
        if not self._found.edits:
            raise CannotWrite
        # Of two insertions at one line, the one behind the fork above comes first.
        self._found.edits = edits.merged(self._found.edits[::-1])
        self._found.modules = list(dict.fromkeys(self._found.modules))
        return self._found

    def _parts_them(self, fork: Fork) -> bool:
        """Not where a rank never gets there, since it leaves the function or takes another arm first."""
        site = fork.site
        if fork.inputs & self._decided.get(site.scope, set()):
            return True
        around = (other for other in self._forks if other is not fork and other.site.scope is site.scope)
        if any(fork.statement in ast.walk(each) for other in around for arm in other.arms for each in arm.statements):
            return False
        return any({True, False} <= set(site.outcomes(all_of(arm.terms), fork.line)) for arm in fork.arms)

    def _mend(self, fork: Fork) -> None:
        tests = [term for arm in fork.arms for term in arm.terms]
        if not _REPEATABLE.issuperset(map(called_name, find(ast.Call, *tests))) or MASK in "".join(written(*tests)):
            raise CannotWrite
        flat = {arm: flattened(fork, arm, self._mended) for arm in fork.arms}
        runs = {arm: runs_in(*statements) for arm, statements in flat.items()}
        shared = _shared_at_the_end(list(runs.values()))
        own = {arm: calls[: len(calls) - shared] for arm, calls in runs.items() if len(calls) > shared}
        if 1 < len(own) < len(runs) and len({tuple(map(_modules, calls)) for calls in own.values()}) == 1:
            self._mend(with_arms_merged(fork, list(own)))
            return
        full = max(fork.arms, key=lambda arm: len(runs[arm]))
        rest = [call for arm, calls in own.items() if arm is not full for call in calls]
        embeds = [call for call in own.get(full, []) if note(call).embeds_text]
        before = len(self._found.edits)
        if embeds and len(fork.arms) == 2 and all(note(call).embeds_text for call in rest):
            slice_ = Slice(runs[full][len(own[full]) :], self._onward(fork), text.embedding(fork, embeds))
            self._with_the_text(fork, full, self._run(fork, slice_, flat[full], None))
            arms = [full]
        elif len(own) == 1:
            self._one_arm(fork, full, Slice(runs[full][len(own[full]) :], self._onward(fork)), flat[full])
            arms = [full]
        else:
            arms = self._several_arms(fork, {arm: flat[arm] for arm in fork.arms if runs[arm]})
        if len(self._found.edits) > before:
            self._mended[fork.statement] = fork, arms
            mine = (call for arm in arms[::-1] for call in own.get(arm, [])[::-1] if not note(call).embeds_text)
            for call in mine:
                self._found.modules[:0] = note(call).modules

    def _onward(self, fork: Fork) -> list[ast.stmt]:
        return [noted(fork.site, each) for each in fork.site.scope.following(fork.statement) if not fork.leaves_early]

    def _run(self, fork: Fork, slice_: Slice, statements: list[ast.stmt], anchor: str | None) -> Run:
        scope = fork.site.scope
        exported = self._imported.get(scope, set()) & stored(*statements)
        above = [other for other in self._forks if other.site.scope is scope and other.line < fork.line]
        earlier = {name for other in above if not other.leaves_early for name in stored(other.statement)}
        earlier -= {
            *scope.parameters,
            *stored(*(other.statement for other in above if fork.statement in ast.walk(other.statement))),
        }
        return dummy_run(fork, slice_.of(statements, exported), anchor, earlier)

    def _keep(self, fork: Fork, runs: list[Run], *made: Edit) -> None:
        for run in runs:
            self._found.made_up += run.made_up
            self._found.guessed += [name for name in run.guessed if name not in self._found.guessed]
            self._imported.setdefault(fork.site.scope, set()).update(run.imported)
        self._found.edits += made[::-1]

    def _one_arm(self, fork: Fork, arm: Arm, slice_: Slice, statements: list[ast.stmt]) -> None:
        site, head = fork.site, _if(fork.skipping(arm))
        anchor = anchor_before(fork, arm)
        if anchor is None and fork.leaves_early:
            above, in_its_names = at_the_caller(fork, arm, statements)
            self._one_arm(above, above.arms[0], Slice([], []), in_its_names)
            return
        run, name = self._run(fork, slice_, statements, anchor), sum_name(site, fork.line)
        if anchor:
            lines = under(head, [_WHY, *joined(run.lines, name, anchor)])
            self._keep(fork, [run], site.before(fork.statement, lines))
            return
        lines = [f"{name} = 0", *under(head, [_WHY, *summed(run.lines, name)])]
        self._keep(fork, [run], site.before(fork.statement, lines), join_after(site, fork.statement, name))

    def _several_arms(self, fork: Fork, flat: dict[Arm, list[ast.stmt]]) -> list[Arm]:
        """An arm's dummy goes before the statement on a rank that takes a later arm, and else behind it."""
        site, name = fork.site, sum_name(fork.site, fork.line)
        tested = loaded(*(term for arm in fork.arms for term in arm.terms))
        changes = find(ast.Assign, fork.statement)
        if fork.leaves_early or any((stored(*each.targets) & tested) - loaded(each.value) for each in changes):
            raise CannotWrite
        runs = {}
        for arm, statements in flat.items():
            try:
                runs[arm] = self._run(fork, Slice([], self._onward(fork)), statements, None)
            except CannotWrite:
                if not fork.decided_it or True in site.outcomes(all_of(arm.terms), fork.line):
                    raise
                self._found.left.append(site.scope.location(arm.statements[0].lineno - 1))
        if not runs:
            raise CannotWrite
        before, after = [_WHY, f"{name} = 0"], []
        for number, (arm, run) in enumerate(runs.items()):
            skipping, lines = fork.skipping(arm), summed(run.lines, name)
            taken = [all_of(other.terms) for other in list(runs)[:number]]
            earlier = ast.BoolOp(ast.Or(), taken) if taken[1:] else taken[0] if taken else None
            if earlier is None or number < len(runs) - 1:
                before += under(_if(all_of([negated(earlier), skipping]) if earlier else skipping), lines)
            if earlier:
                after += under(_if(earlier if number < len(runs) - 1 else skipping), lines)
        made = [site.before(fork.statement, before)]
        made += [site.after(fork.statement, after)] * bool(after)
        self._keep(fork, [*runs.values()], *made, join_after(site, fork.statement, name))
        return list(runs)

    def _with_the_text(self, fork: Fork, full: Arm, run: Run) -> None:
        site = fork.site
        (bare,) = (arm for arm in fork.arms if arm is not full)
        onward = written(*text.handed_on(fork, full, bare))
        lines = [_WHY, *with_torch(site, joined(run.lines, sum_name(site, fork.line), TEXT)), *onward]
        if MASK in "".join(onward) or not isinstance(fork.statement, ast.If):
            raise CannotWrite
        head = _if(fork.skipping(full))
        if fork.leaves_early:
            made = site.before(fork.statement, under(head, lines))
        elif not bare.statements:
            is_all = all(map(fork.is_of_the_batch, full.terms))
            made = site.after(fork.statement, under("else:" if is_all else f"el{head}", lines))
        else:
            first = site.before(bare.statements[0], lines)
            made = Edit(first.file, first.line, last_line(bare.statements[-1]) - first.line + 1, first.lines)
        self._keep(fork, [run], made)


def _if(test: ast.expr) -> str:
    return f"if {written(test)[0]}:"


def _modules(call: ast.Call) -> tuple[int, ...]:
    return note(call).modules


def _shared_at_the_end(runs: list[list[ast.Call]]) -> int:
    columns = zip(*(map(_modules, calls[::-1]) for calls in runs), strict=False)
    return next((count for count, column in enumerate(columns) if len(set(column)) > 1), min(map(len, runs)))


def sum_name(site: Site, line: int) -> str:
    """Each fork has its own, since one may join the loss only behind the next."""
    forks = (node for node in site.scope.parents if isinstance(node, ast.If | ast.IfExp) and node.lineno < line)
    above = sum(bool(site.runs(node)) for node in forks)
    name = f"dummy{above + 1}" if above else "dummy"
    while name in names_in(site.scope.node):
        name += "_"
    return name


def summed(lines: list[str], name: str) -> list[str]:
    return [line.replace(f"{JOIN} +=", f"{name} = {name} +") for line in lines]


def joined(lines: list[str], name: str, anchor: str) -> list[str]:
    adding = [line for line in lines if JOIN in line]
    if not adding:
        raise CannotWrite
    if adding == lines[-1:] and lines[-1].startswith(JOIN):
        return [*lines[:-1], lines[-1].replace(f"{JOIN} +=", f"{anchor} = {anchor} + 0 *")]
    if adding[0].startswith(JOIN):
        lines[lines.index(adding[0])] = adding[0].replace(f"{JOIN} +=", f"{name} =")
    else:
        lines = [f"{name} = 0", *lines]
    return [*summed(lines, name), f"{anchor} = {anchor} + 0 * {name}"]


def join_after(site: Site, statement: ast.stmt, name: str) -> Edit:
    later, anchor = anchor_after(site, statement)
    return site.after(later, [f"{anchor} = {anchor} + 0 * {name}"])


def with_torch(site: Site, lines: list[str]) -> list[str]:
    """A snapshot need not hold the imports of a file, so this goes by whether its code uses torch."""
    is_imported = site.model.code.uses(site.scope.file, "torch")
    return lines if is_imported or not any("torch." in line for line in lines) else ["import torch", *lines]
