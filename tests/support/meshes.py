"""Gives the ranks of a constructed snapshot their places in a mesh."""

import itertools

from hangdoc.evidence.mesh import Axis, Membership, Mesh
from hangdoc.evidence.values import Value


class Grid:
    """The last axis changes fastest."""

    def __init__(self, **sizes):
        self.names = list(sizes)
        self.places = list(itertools.product(*map(range, sizes.values())))

    def along(self, name, rank):
        others = [at for at, each in enumerate(self.names) if each != name]
        return [n for n, place in enumerate(self.places) if all(place[at] == self.places[rank][at] for at in others)]

    def group(self, name, rank):
        """The argument of a collective."""
        members = self.along(name, rank)
        return {"group": Value("object", "ProcessGroup", members=members, group=str(members))}

    def placed(self, snapshot, named=True):
        """Without `named`, the job has made its groups by hand."""
        for rank in snapshot.ranks:
            members = {name: self.along(name, rank.rank) for name in self.names}
            axes = [
                Axis(name, own.index(rank.rank), Membership(str(own), len(own)), name == "pp")
                for name, own in members.items()
            ]
            rank.mesh = Mesh(axes if named else [], [axis.team for axis in axes])
        return snapshot
