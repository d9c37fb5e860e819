"""The first collective of a group at which the ranks' records differ."""

from __future__ import annotations

from dataclasses import dataclass

from hangdoc.diagnose.state import RankState
from hangdoc.evidence.history import OF_ONE_SIZE, Issued

# On the CPU a call that does not match blocks or fails. If every rank went on for longer, C++ made up the difference,
# as it does under DDP's Join.
_LAST_CALLS = 3


@dataclass
class Mismatch:
    sides: list[tuple[Issued, list[RankState]]]  # the largest first

    @property
    def first(self) -> Issued:
        return self.sides[0][0]


def first_mismatch(ranks: list[RankState]) -> Mismatch | None:
    on_gpus = any(rank.rank.uses_cuda for rank in ranks)
    made: dict[tuple[str, int], dict[tuple[str, int | None], tuple[Issued, list[RankState]]]] = {}
    last: dict[tuple[str, str], int] = {}
    for rank in ranks:
        for call in rank.rank.history.calls if rank.rank.history else ():
            # NCCL gathers tensors of different sizes.
            compared = call.operation in OF_ONE_SIZE and not (on_gpus and call.operation == "all_gather")
            kind = call.operation, call.elements if compared else None
            made.setdefault((call.group, call.number), {}).setdefault(kind, (call, []))[1].append(rank)
            last[rank.id, call.group] = call.number
    for (group, number), kinds in sorted(made.items(), key=lambda item: item[0][1]):
        sizes = {size for _, size in kinds} - {None}
        if len({operation for operation, _ in kinds}) > 1 or len(sizes) > 1:
            stopped = min(last[rank.id, group] for _, side in kinds.values() for rank in side) - number < _LAST_CALLS
            if stopped or on_gpus:
                return Mismatch(sorted(kinds.values(), key=lambda side: -len(side[1])))
    return None
