"""A rank's place in the mesh, from DeviceMesh, torch's pipeline stages, DeepSpeed or Megatron-Core."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from hangdoc.collect.frameworks.instances import find_instances
from hangdoc.collect.frameworks.pytorch.replica import WRAPPERS, sharing_groups
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.memory.interpreter import GroupTable, Modules
from hangdoc.evidence.mesh import Axis, Membership, Mesh

_PLAIN_NAME = re.compile(r"[A-Za-z][A-Za-z_-]{0,22}\d?")
_NAMES_STAGES = re.compile(r"pp|pipe(line)?([_-]parallel)?|stages?", re.IGNORECASE)
_MESH, _STAGE, _SCHEDULE = "DeviceMesh", "_PipelineStageBase", "_PipelineSchedule"
_MEGATRON, _PIPE, _GROUPS = "megatron.core.parallel_state", "deepspeed.runtime.pipe.p2p", "deepspeed.utils.groups"
# Where each keeps the process group of an axis.
_IN_MEGATRON = {
    "pp": "_PIPELINE_MODEL_PARALLEL_GROUP",
    "dp": "_DATA_PARALLEL_GROUP",
    "ep": "_EXPERT_MODEL_PARALLEL_GROUP",
    "cp": "_CONTEXT_PARALLEL_GROUP",
    "tp": "_TENSOR_MODEL_PARALLEL_GROUP",
}
_IN_THE_GRID = {"pp": "pp_proc_group", "dp": "dp_proc_group", "tp": "slice_proc_group"}
_IN_DEEPSPEED = {
    "dp": "_DATA_PARALLEL_GROUP",
    "tp": "_TENSOR_MODEL_PARALLEL_GROUP",
    "edp": "_EXPERT_DATA_PARALLEL_GROUP",
    "ep": "_EXPERT_PARALLEL_GROUP",
}
_UNREADABLE = (BadRead, KeyError, IndexError)


def read_mesh(heap: Heap, modules: Modules, groups: GroupTable, variables: list[int], rank: int) -> Mesh | None:
    """None for a job whose every group is the whole job, and that has no pipeline."""
    if not groups:
        return None
    try:
        reader = _Reader(heap, modules, groups, variables, rank)
        mesh = Mesh(reader.axes(), reader.teams(), reader.sharers())
    except _UNREADABLE:
        return None
    return mesh if mesh.axes or mesh.teams else None


class _Reader:
    def __init__(self, heap: Heap, modules: Modules, groups: GroupTable, variables: list[int], rank: int) -> None:
        self._heap, self._modules = heap, modules
        self._world, self._size = next((group, listed.team.size) for group, listed in groups.items())
        self._named = {listed.given_name: group for group, listed in groups.items()}
        self._places: dict[int, tuple[int, Membership]] = {}  # by the group's address: this rank's index in it
        for group, listed in groups.items():
            if len(listed.members) == self._size:
                self._places[group] = rank, listed.team
            elif rank in listed.members:
                self._places[group] = listed.members.index(rank), listed.team
        self._found = find_instances(heap, variables, frozenset({_MESH, _STAGE, _SCHEDULE, *WRAPPERS}))
        self._stages = [*self._each(_STAGE, lambda stage: [stage]), *self._each(_SCHEDULE, self._stages_of)]

    def _each(self, kind: str, read: Callable[[int], list[int]]) -> Iterator[int]:
        for address in self._found:
            with suppress(*_UNREADABLE):
                yield from read(address) if self._heap.is_a(address, kind) else ()

    def _stages_of(self, schedule: int) -> list[int]:
        fields = self._heap.attributes(schedule)
        return [fields["_stage"]] if "_stage" in fields else list(self._heap.sequence(fields["_stages"]))

    def teams(self) -> list[Membership]:
        return list(dict.fromkeys(team for _, team in self._places.values() if 1 < team.size < self._size))

    def sharers(self) -> Membership | None:
        found = self._sharing()
        return self._places[found][1] if found else None

    def _sharing(self) -> int | None:
        """The smallest group, since ranks that share only a part of a model may differ in the rest."""
        models, groups = list(self._found), []
        for stage in self._stages:
            with suppress(*_UNREADABLE):
                models.append(self._heap.attributes(stage)["submod"])
        for model in models:
            with suppress(*_UNREADABLE):
                groups += [group for group in sharing_groups(self._heap, model) if group in self._places]
        return min(groups, key=lambda group: self._places[group][1].size, default=None)

    def axes(self) -> list[Axis]:
        is_divided = any(team.size < self._size for _, team in self._places.values())
        axes = (self._of_a_framework() if is_divided else []) or self._of_device_meshes()
        if self._stages:
            group = self._heap.attributes(self._stages[0])["group"]
            for stages in self._axes({"pp": group if group in self._places else self._world}):
                axes = [replace(axis, of_stages=axis.team == stages.team) for axis in axes]
                axes = axes if any(axis.of_stages for axis in axes) else [stages, *axes]
        if len(axes) == 1 and axes[0].of_stages and (sharing := self._sharing()):
            axes += self._axes({"dp": sharing})
        # One axis through the whole job says no more than the rank does.
        return [axis for axis in axes if axis.of_stages or axis.team.size < self._size]

    def _axes(self, groups: dict[str, int | None]) -> list[Axis]:
        places = ((name, self._places[group]) for name, group in groups.items() if group and group in self._places)
        return [
            Axis(name, at, team, bool(_NAMES_STAGES.fullmatch(name))) for name, (at, team) in places if team.size > 1
        ]

    def _of_a_framework(self) -> list[Axis]:
        heap, loaded = self._heap, self._modules.find_all({_MEGATRON, _PIPE, _GROUPS})
        with suppress(*_UNREADABLE):
            if axes := self._kept_in(loaded[_MEGATRON], _IN_MEGATRON):
                return axes
        with suppress(*_UNREADABLE):
            if axes := self._kept_in(heap.attributes(loaded[_PIPE])["_grid"], _IN_THE_GRID):
                return axes
        with suppress(*_UNREADABLE):
            return self._kept_in(loaded[_GROUPS], _IN_DEEPSPEED)
        return []

    def _kept_in(self, holder: int, attributes: dict[str, str]) -> list[Axis]:
        heap = self._heap
        fields, groups = heap.attributes(holder), {}
        for name, attribute in attributes.items():
            group = fields.get(attribute)
            if group and heap.is_a(group, "dict"):  # DeepSpeed has one for each number of experts
                group = next((each for _, each in heap.pairs(group)), None)
            groups[name] = group
        return self._axes(groups)

    def _of_device_meshes(self) -> list[Axis]:
        """Of the one that spans the most ranks, in the most dimensions."""
        readings = []
        for mesh in dict.fromkeys(self._each(_MESH, self._with_its_root)):
            with suppress(*_UNREADABLE):
                readings.append(self._of_a_device_mesh(self._heap.attributes(mesh)))
        return max(readings, key=lambda axes: (math.prod(axis.team.size for axis in axes), len(axes)), default=[])

    def _with_its_root(self, mesh: int) -> list[int]:
        root = self._heap.attributes(mesh).get("_root_mesh")
        return [root, mesh] if root and self._heap.is_a(root, _MESH) else [mesh]

    def _of_a_device_mesh(self, fields: dict[str, int]) -> list[Axis]:
        heap = self._heap
        groups = [self._named.get(heap.text(name)) for name in heap.sequence(fields["_dim_group_names"])]
        given = fields.get("_mesh_dim_names") or fields["mesh_dim_names"]
        names = list(map(heap.text, heap.sequence(given))) if heap.is_a(given, "tuple") else [""] * len(groups)
        kept = (name if _PLAIN_NAME.fullmatch(name) else f"dim{number}" for number, name in enumerate(names))
        return self._axes(dict(zip(kept, groups, strict=False)))
