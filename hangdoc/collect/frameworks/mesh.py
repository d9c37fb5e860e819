"""A rank's place in the mesh of its job's process groups, by whichever framework has made it."""

from __future__ import annotations

import math
import re
from contextlib import suppress

from msgspec.structs import replace

from hangdoc.collect.frameworks import deepspeed, megatron
from hangdoc.collect.frameworks.instances import find_instances
from hangdoc.collect.frameworks.pytorch import device_mesh
from hangdoc.collect.frameworks.pytorch.group_table import GroupTable
from hangdoc.collect.frameworks.replicas import WRAPPERS, sharing_groups
from hangdoc.collect.memory.heap import BadRead, Heap
from hangdoc.collect.memory.interpreter import Modules
from hangdoc.evidence.mesh import Axis, Membership, Mesh

_NAMES_STAGES = re.compile(r"pp|pipe(line)?([_-]parallel)?|stages?", re.IGNORECASE)
_FRAMEWORKS = (megatron.AXES, deepspeed.AXES)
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
        self._found = find_instances(heap, variables, device_mesh.CLASSES | WRAPPERS)
        self._stages = device_mesh.stages(heap, self._found)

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
        loaded = self._modules.loaded()
        for module, paths in (each for framework in _FRAMEWORKS for each in framework.items()):
            with suppress(*_UNREADABLE):
                if axes := self._kept_in(loaded[module], paths):
                    return axes
        return []

    def _kept_in(self, module: int, paths: dict[str, str]) -> list[Axis]:
        heap, groups = self._heap, dict[str, int | None]()
        for name, path in paths.items():
            with suppress(KeyError, IndexError):
                group = heap.follow(module, path)
                # There may be one for each number of experts.
                groups[name] = heap.pairs(group)[0][1] if heap.is_a(group, "dict") else group
        return self._axes(groups)

    def _of_device_meshes(self) -> list[Axis]:
        """Of the one that spans the most ranks, in the most dimensions."""
        meshes = device_mesh.dimensions(self._heap, self._found)
        readings = (self._axes({name: self._named.get(group) for name, group in each.items()}) for each in meshes)
        return max(readings, key=lambda axes: (math.prod(axis.team.size for axis in axes), len(axes)), default=[])
