"""The place of a rank that has left the function which holds its mesh. Its groups remain, and the others name them."""

from __future__ import annotations

from msgspec.structs import replace

from hangdoc.evidence.mesh import Axis, Membership, Mesh
from hangdoc.evidence.snapshot import Rank


def with_places(ranks: list[Rank], world_size: int | None) -> list[Rank]:
    meshes = [rank.mesh for rank in ranks if rank.mesh]
    if not meshes or (len(meshes) == len(ranks) and len({(not each.axes, not each.sharers) for each in meshes}) == 1):
        return ranks
    axes = {axis.team: axis for mesh in meshes for axis in mesh.axes}
    names = list(dict.fromkeys(axis.name for axis in axes.values()))
    sharers = {mesh.sharers for mesh in meshes}
    whole = [Membership.of_the_job(world_size)] if world_size else []
    members: dict[Membership, list[int]] = {}
    for rank in sorted(ranks, key=lambda rank: rank.rank or 0):
        for team in (*(rank.mesh or Mesh()).teams, *whole) if rank.rank is not None else ():
            members.setdefault(team, []).append(rank.rank or 0)

    def placed(rank: Rank) -> Rank:
        mesh = rank.mesh or Mesh()
        teams = [*mesh.teams, *whole] if rank.rank is not None else []
        # torch numbers the ranks of a group in their order, so all must be in sight.
        known = (team for team in teams if team in axes and len(members[team]) == team.size)
        own: list[Axis] = mesh.axes or [replace(axes[at], index=members[at].index(rank.rank or 0)) for at in known]
        shared = mesh.sharers or next((team for team in teams if team in sharers), None)
        own = sorted(own, key=lambda axis: names.index(axis.name))
        return replace(rank, mesh=Mesh(own, mesh.teams, shared)) if own or shared else rank

    return list(map(placed, ranks))
