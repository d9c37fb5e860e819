"""The fix where a whole stage, or another slice of the mesh, reduces among itself and names no group."""

from __future__ import annotations

import ast

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import listed
from hangdoc.diagnose.facts.layout import UNKNOWN, mesh_of
from hangdoc.diagnose.fixes import edits
from hangdoc.diagnose.frameworks.names import COMBINES_VALUES
from hangdoc.diagnose.model.result import Fix
from hangdoc.diagnose.signatures.rank_conditional_collective.gates import Gate
from hangdoc.diagnose.source.syncs import is_torchs, names_a_group
from hangdoc.diagnose.source.syntax import called_name
from hangdoc.evidence.mesh import UNNAMED_AXIS

_COST = "The result is only on those ranks."


def fix(case: Case, gate: Gate) -> Fix | None:
    """The other stages have no such value, so they cannot just make the call too."""
    call, inside = gate.call, {rank.id for rank in gate.inside}
    if not _combines_on_the_world(gate):
        return None
    within = [
        {axis.name for axis in mesh_of(rank).axes if case.layout.members(axis.team) <= inside} for rank in gate.inside
    ]
    axes = sorted(set.intersection(*within))
    if not axes or not case.layout.splits_along_an_axis(gate.inside):
        return None
    meshes = [name for name, value in gate.level.variables.items() if value.type == "DeviceMesh"]
    is_plain = len(axes) == len(meshes) == 1 and not UNNAMED_AXIS.fullmatch(axes[0])
    edit = None
    if is_plain and not isinstance(gate.level.assigned(meshes[0]), ast.Subscript):  # a slice may lack the axis
        group = f'{meshes[0]}.get_group("{axes[0]}")'
        edit = edits.with_keyword(case.code, gate.level.scope.file, call, "group", group)
    by_hand = f"Without `group=` it needs the whole job. Their groups along {listed(axes)} hold no other rank."
    return edits.fix(_title(gate), "", _COST, edit, [], by_hand)


def if_they_are_a_stage(case: Case, gate: Gate) -> Fix | None:
    """Where the layout is unknown, but the ranks inside have groups to themselves."""
    inside = {rank.id for rank in gate.inside}
    have_groups = all(any(case.layout.members(team) <= inside for team in mesh_of(rank).teams) for rank in gate.inside)
    if not (case.layout.is_unknown and case.sees_everything and have_groups and _combines_on_the_world(gate)):
        return None
    return Fix(_title(gate), f"{UNKNOWN} This is the fix if the others have no such value.", _COST)


def _combines_on_the_world(gate: Gate) -> bool:
    combines = is_torchs(gate.call) and COMBINES_VALUES.fullmatch(called_name(gate.call))
    return bool(combines) and not names_a_group(gate.call, gate.level)


def _title(gate: Gate) -> str:
    return f"Give {ast.unparse(gate.call.func)}() the group of the ranks that call it."
