"""A model's modules, by their index."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from hangdoc.evidence.zero3 import Model

ROOT = 0


class Tree:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.modules = model.modules
        self.children: list[list[int]] = [[] for _ in self.modules]
        for index, module in enumerate(self.modules):
            if module.parent is not None:
                self.children[module.parent].append(index)

    def ancestors(self, index: int) -> Iterator[int]:
        """Nearest first."""
        while (parent := self.modules[index].parent) is not None:
            yield parent
            index = parent

    def lineage(self, index: int) -> list[int]:
        return [index, *self.ancestors(index)]

    def subtree(self, index: int) -> list[int]:
        found = [index]
        for module in found:
            found += self.children[module]
        return found

    def is_tip(self, index: int) -> bool:
        """Nothing beneath it is tracked, so its counters speak for it alone."""
        return not self.children[index] or self.modules[index].leaf

    def is_container(self, index: int) -> bool:
        return self.modules[index].type in ("ModuleList", "ModuleDict")

    def weights(self, index: int) -> int:
        return sum(self.modules[module].weights for module in self.subtree(index))

    def weighted(self) -> list[int]:
        """The modules that have weights of their own."""
        return [index for index, module in enumerate(self.modules) if module.weights]

    def trains(self, index: int) -> bool:
        """Or may: only DeepSpeed shows that a module is frozen."""
        return any(self.modules[each].weights and not self.modules[each].frozen for each in self.subtree(index))

    def outermost(self, modules: Iterable[int]) -> list[int]:
        """Those that lie in none of the others, in the order given."""
        chosen = dict.fromkeys(modules)
        return [module for module in chosen if not any(above in chosen for above in self.ancestors(module))]

    def name(self, index: int) -> str:
        return self.modules[index].path or "the model"
