"""Calls back once the job has imported a module that the agent hooks. The agent itself imports none of them."""

from __future__ import annotations

import sys

from .faults import is_the_jobs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

C10D = "torch.distributed.distributed_c10d"
DYNAMO = "torch._dynamo.eval_frame"
FSDP = "torch.distributed.fsdp.fully_sharded_data_parallel"
FSDP2 = ("torch.distributed.fsdp._fully_shard._fsdp_state", "torch.distributed._composable.fsdp._fsdp_state")
MULTIPROCESSING = "multiprocessing.util"
ZERO3 = "deepspeed.runtime.zero.partitioned_param_coordinator"
_WATCHED = (MULTIPROCESSING, C10D, DYNAMO, FSDP, *FSDP2, ZERO3)


def watch(imported: Callable[[str], None]) -> None:
    finder = _Finder(imported)
    sys.meta_path.insert(0, finder)
    for name in _WATCHED:
        if name in sys.modules:
            finder.tell(name)


class _Finder:
    def __init__(self, imported: Callable[[str], None]) -> None:
        self._imported = imported
        self._searching: set[str] = set()  # another hook like this one may ask every finder in its turn

    def tell(self, name: str) -> None:
        try:
            self._imported(name)
        except Exception as error:  # a version whose internals we do not know is simply not recorded
            if is_the_jobs(error):
                raise

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _WATCHED or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searching.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._finder.tell(module.__name__)
