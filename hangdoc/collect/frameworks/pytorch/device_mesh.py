"""DeviceMesh, and the stages of torch's pipelines."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress

from hangdoc.collect.memory.heap import BadRead, Heap

_MESH, _STAGE, _SCHEDULE = "DeviceMesh", "_PipelineStageBase", "_PipelineSchedule"
CLASSES = frozenset({_MESH, _STAGE, _SCHEDULE})
_PLAIN_NAME = re.compile(r"[A-Za-z][A-Za-z_-]{0,22}\d?")


def stages(heap: Heap, found: list[int]) -> list[int]:
    """Those among these objects, and then those of the schedules among them."""
    own = [address for address in found if heap.is_a(address, _STAGE)]
    for schedule in (address for address in found if heap.is_a(address, _SCHEDULE)):
        with suppress(BadRead, KeyError):
            fields = heap.attributes(schedule)
            own += [fields["_stage"]] if "_stage" in fields else heap.sequence(fields["_stages"])
    return own


def dimensions(heap: Heap, found: list[int]) -> Iterator[dict[str, str]]:
    """For each mesh among these objects, and for its root: the name of each dimension's process group."""
    for mesh in (address for address in found if heap.is_a(address, _MESH)):
        with suppress(BadRead, KeyError):
            if (root := heap.attributes(mesh).get("_root_mesh")) and heap.is_a(root, _MESH):
                yield _dimensions(heap, heap.attributes(root))
        with suppress(BadRead, KeyError):
            yield _dimensions(heap, heap.attributes(mesh))


def _dimensions(heap: Heap, fields: dict[str, int]) -> dict[str, str]:
    groups = list(map(heap.text, heap.sequence(fields["_dim_group_names"])))
    given = fields.get("_mesh_dim_names") or fields["mesh_dim_names"]
    names = list(map(heap.text, heap.sequence(given))) if heap.is_a(given, "tuple") else [""] * len(groups)
    kept = (name if _PLAIN_NAME.fullmatch(name) else f"dim{number}" for number, name in enumerate(names))
    return dict(zip(kept, groups, strict=False))
