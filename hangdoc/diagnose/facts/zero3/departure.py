"""Where a rank left the recorded order. It has dropped its copy, so its counters are laid against another rank's."""

from __future__ import annotations

from collections import defaultdict

from hangdoc.diagnose.facts.zero3.difference import Difference
from hangdoc.diagnose.facts.zero3.path import Path, forward_length, has_finished, passes_ahead
from hangdoc.diagnose.model.tree import ROOT, Tree


def from_recorded_order(tree: Tree, reference: Path, odd: Path) -> Difference:
    return _Departure(tree, reference, odd).difference()


def runs_that_fit(tree: Tree, reference: Path, odd: Path, looped: list[int]) -> dict[int, tuple[int, int]] | None:
    """How often the modules of one loop ran, if that loop alone changed the number of entries.

    Empty if no number of rounds fits. None if the odd rank's place in the order is not known.
    """
    return _Departure(tree, reference, odd).runs_that_fit(looped)


class _Departure:
    def __init__(self, tree: Tree, reference: Path, odd: Path) -> None:
        self.tree, self.reference, self.odd = tree, reference, odd
        self.order = reference.state.order
        self.forward_end = forward_length(self.order)
        # Where in the order each module stands. With activation checkpointing, `backward` has its reruns too.
        self.forward: dict[int, list[int]] = defaultdict(list)
        self.backward: dict[int, list[int]] = defaultdict(list)
        for position, module in enumerate(self.order):
            (self.forward if position < self.forward_end else self.backward)[module].append(position)
        self.gradients = set(odd.state.gradients)
        self.pass_behind = passes_ahead(reference, odd) == 1
        self.position = self._position()
        self.reached = self._reached()

    def difference(self) -> Difference:
        tips = [
            index for index in range(len(self.tree.modules)) if self.tree.is_tip(index) and not self._in_leaf(index)
        ]
        runs = {tip: count for tip in tips if (count := self._runs(tip)) is not None}
        passed = {tip for tip in runs if self.forward[tip] and self.forward[tip][-1] < self.reached}
        ran = {tip for tip, count in runs.items() if count > 0}
        skipped, extra = passed - ran, {tip for tip in ran if not self.forward[tip]}
        entering = self.odd.state.entering
        if entering is not None:
            (ran if self.forward[entering] else extra).add(entering)
        extra.update(module for module in self._on_the_stack()[:1] if not self.forward[module])
        found = Difference()
        found.extra = self._widened(extra, {tip for tip in tips if self.forward[tip]}, None)
        found.skipped = self._widened(skipped, ran | extra, None if extra else self._shortfall())
        if not found.modules and (self._shortfall() or 0) >= 0:  # else a counter is left for a further round
            found.no_gradient = self._widened({tip for tip in ran if self._left_pending(tip)}, self.gradients, None)
        if not found.modules:
            found.runs = self._begun_again() or self._other_counts(runs, passed)
        if not found.modules and entering is not None and self.odd.stage == "forward" and self.position is not None:
            early = [tip for tip in sorted(ran) if self.forward[tip] and self.forward[tip][0] > self.position]
            found.reordered = [entering, early[0]] if early and self.tree.weights(early[0]) else []
        if not found.modules:
            found.skipped, found.tentative = self._fitting_the_shortfall(ran), True
        return found

    def runs_that_fit(self, looped: list[int]) -> dict[int, tuple[int, int]] | None:
        shortfall, entries = self._against_the_loop(looped)
        if shortfall is None:
            return None
        if not (entries and shortfall):
            return {}
        found = {}
        for module in looped:
            there = len(self.forward[module])
            fewer, rest = divmod(shortfall * there, entries)
            if rest or not 0 < there > fewer:
                return {}
            found[module] = (there - fewer, there)
        return found

    def _against_the_loop(self, looped: list[int]) -> tuple[int | None, int]:
        """The shortfall, and the loop's entries of the order that it is to be shared among."""
        inner, entering = [each for module in looped for each in self.tree.subtree(module)], self.odd.state.entering
        if entering is None or entering not in inner:
            return self._shortfall(), sum(map(self._entries, looped))
        if self.odd.stage != "backward" or not self.backward[entering] or self._left_over(entering) != 0:
            return None, 0
        # Amid the loop's backward, it stands where the order has as many rounds to go as its counter shows.
        places, back = self.backward[entering], sum(len(self.backward[each]) for each in inner)
        done = (len(places) - self.odd.state.pending[entering]) * back // len(places)
        return places[0] + done - self.odd.state.entered, back + sum(len(self.forward[each]) for each in inner)

    def _on_the_stack(self) -> list[int]:
        """Innermost first. A GPU rank can rest inside a module, before any of its counters has moved."""
        paths = [
            own["self"].path for own in self.odd.ranks[0].variables if "self" in own and self.odd.stage == "forward"
        ]
        index_of = {module.path: index for index, module in enumerate(self.tree.modules)}
        return [index_of[path] for path in paths if path in index_of and not self._in_leaf(index_of[path])]

    def _in_leaf(self, module: int) -> bool:
        return any(self.tree.modules[above].leaf for above in self.tree.ancestors(module))

    def _position(self) -> int | None:
        """Where in the order the odd rank stands, if that is known."""
        entering = self.odd.state.entering
        if entering is None:
            return len(self.order) if self._has_finished() else None
        places = (self.forward if self.odd.stage == "forward" else self.backward)[entering]
        return places[0] if len(places) == 1 else None

    def _has_finished(self) -> bool:
        past_backward = self.odd.stage == "outside" and self.forward_end < self.odd.state.entered <= len(self.order)
        return past_backward or self.pass_behind or has_finished(self.odd, self.reference)

    def _shortfall(self) -> int | None:
        """How many entries of the order the odd rank has left out. Negative where it made more."""
        return None if self.position is None else self.position - self.odd.state.entered

    def _reached(self) -> int:
        """The odd rank is past all of the order before this, whether it ran those modules or not."""
        if self.odd.stage != "forward":
            return self.forward_end
        if self.position is not None:
            return self.position
        ran = (tip for tip, places in list(self.forward.items()) if places and self.tree.is_tip(tip))
        return max((self.forward[tip][0] for tip in ran if (self._counted_runs(tip) or 0) > 0), default=0)

    def _left_over(self, tip: int) -> int | None:
        """What a whole pass adds to the counter: nothing if backward takes it back, all calls if it has none."""
        calls, entries = len(self.forward[tip]), len(self.backward[tip])
        return 0 if entries == calls else calls if entries == 0 else None

    def _counted_runs(self, tip: int) -> int | None:
        """The odd rank's counter, less what earlier passes left in it, which the reference shows."""
        pending, done = self.odd.state.pending[tip], self.reference.state.entered
        left_over = self._left_over(tip)
        added = sum(position < done for position in self.forward[tip])
        taken = sum(position < done for position in self.backward[tip])
        if pending == 0:
            return 0
        if left_over is None and (taken or self.pass_behind):
            rerun_is_over = taken in (0, len(self.backward[tip]))
            return 0 if rerun_is_over and pending < self.reference.state.pending[tip] else None
        earlier = self.reference.state.pending[tip] - added + taken - (left_over or 0) * self.pass_behind
        return max(0, pending - earlier)

    def _runs(self, tip: int) -> int | None:
        """How often the odd rank ran this module in forward, where the evidence shows it."""
        if tip in self.gradients:
            return len(self.forward[tip]) or 1
        counted = self._counted_runs(tip)
        if self.odd.stage == "forward":
            return None if counted is None else counted + (tip == self.odd.state.entering)
        if counted or not self.backward[tip] or self._backward_is_before(tip):
            return counted
        # Backward has taken the count back. The gradient would be in the bucket, unless that was sent since.
        sent = not any(
            self.backward[held] and self.backward[held][0] < self.backward[tip][0] for held in self.gradients
        )
        trained = tip in self.reference.state.gradients or self._reference_is_before(tip)
        return 0 if self._backward_is_past(tip) and trained and self.tree.weights(tip) and not sent else None

    def _reference_is_before(self, tip: int) -> bool:
        """It has no gradient for the module yet. The module is taken to train if the count of entries agrees."""
        return self.backward[tip][-1] >= self.reference.state.entered - 1 and (self._shortfall() or 0) > 0

    def _places_in_backward(self) -> list[int]:
        """Where the odd rank may stand. A module that is entered more than once leaves several choices."""
        entering = self.odd.state.entering
        if entering is None:
            return [] if self.position is None else [self.position]
        return [] if self.odd.stage == "forward" else self.backward[entering]

    def _backward_is_before(self, tip: int) -> bool:
        if self.odd.stage == "outside":
            return self.position is None and self.odd.state.entered <= self.forward_end
        return bool(places := self._places_in_backward()) and places[-1] < self.backward[tip][0]

    def _backward_is_past(self, tip: int) -> bool:
        if places := self._places_in_backward():
            return self.backward[tip][-1] < places[0]
        return any(self.backward[held] and self.backward[held][0] > self.backward[tip][-1] for held in self.gradients)

    def _left_pending(self, tip: int) -> bool:
        tidy = bool(self.backward[tip]) and self._left_over(tip) == 0
        return tidy and tip not in self.gradients and tip != self.odd.state.entering and self._backward_is_past(tip)

    def _entries(self, module: int) -> int:
        """How much of the order, up to the odd rank's place, belongs to this module."""
        places = (place for inner in self.tree.subtree(module) for place in self.forward[inner] + self.backward[inner])
        return sum(self.position is None or place < self.position for place in places)

    def _widened(self, tips: set[int], outside: set[int], most_entries: int | None) -> list[int]:
        """The largest modules that hold these tips and none of `outside`, in the order of running."""
        barred = {module for tip in outside for module in self.tree.lineage(tip)} | {ROOT}
        widest = []
        for tip in sorted(tips, key=lambda tip: self.forward[tip][:1] or [tip]):
            chosen = tip
            for above in self.tree.ancestors(tip):
                if above in barred or (most_entries is not None and self._entries(above) > most_entries):
                    break
                chosen = chosen if self.tree.is_container(above) else above
            widest.append(chosen)
        return self.tree.outermost(widest)

    def _begun_again(self) -> dict[int, tuple[int, int]]:
        """The odd rank rests early in a further run of a module, where few counters or none have moved yet."""
        entering, position = self.odd.state.entering, self.position
        if self.odd.stage != "forward" or entering is None or position is None:
            return {}
        for module in self.tree.lineage(entering)[:-1]:
            if len(self.forward[module]) != 1:
                continue
            inner = self.tree.subtree(module)
            done, rest = divmod(self.odd.state.entered - position, sum(len(self.forward[each]) for each in inner))
            tips = (each for each in inner if self.tree.is_tip(each) and self.tree.weights(each))
            ahead = [tip for tip in tips if self.forward[tip] and self.forward[tip][0] >= position]
            agree = all(self._counted_runs(tip) == done * len(self.forward[tip]) for tip in ahead)
            if done > 0 and not rest and ahead and agree:
                return {module: (done + 1, 1)}
        return {}

    def _other_counts(self, runs: dict[int, int], passed: set[int]) -> dict[int, tuple[int, int]]:
        """Modules that ran more or less often. A module with two outputs counts double, so the totals must agree."""
        shortfall = self._shortfall()
        differing = {}
        for tip, count in runs.items():
            expected = len(self.forward[tip])
            fewer = 0 < count < expected and tip in passed and (shortfall is None or shortfall > 0)
            more = count > expected > 0 and (shortfall is None or shortfall < 0)
            untouched = self.odd.stage == "forward" or not self.backward[tip] or self._backward_is_before(tip)
            if (fewer or more) and untouched and self.tree.modules[tip].weights:
                differing[tip] = (count, expected)
        alike = {tip for tip, count in runs.items() if tip not in differing and self.tree.weights(tip) and count}
        found = {}
        for tip, counts in differing.items():
            module = self._widened({tip}, alike, None)[0]
            # A loop inside a module repeats its children, and not the module.
            repeated = (above for above in reversed(self.tree.lineage(tip)) if module in self.tree.lineage(above))
            found[next(above for above in repeated if self._is_repeated_with(above, tip))] = counts
        return found

    def _is_repeated_with(self, module: int, tip: int) -> bool:
        """Its counter has moved against the reference's as the tip's has."""
        expected = len(self.forward[tip])
        if module == tip or len(self.forward[module]) != expected:
            return module == tip
        entering = self.odd.state.entering
        open_call = self.odd.stage == "forward" and entering is not None and module in self.tree.lineage(entering)
        return (self._counted_runs(module) or 0) + open_call != expected

    def _fitting_the_shortfall(self, ran: set[int]) -> list[int]:
        shortfall = self._shortfall()
        barred = {module for tip in ran for module in self.tree.lineage(tip)} | {ROOT}
        called = [module for module in dict.fromkeys(self.order) if module not in barred]
        return [module for module in called if shortfall and self._entries(module) == shortfall]
