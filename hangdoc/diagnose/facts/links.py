"""Connections between ranks on which data is sent again and again without an answer."""

from __future__ import annotations

from dataclasses import dataclass

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.leaving import life_of
from hangdoc.diagnose.model.rank import RankState
from hangdoc.evidence.lifecycle import Connection


@dataclass
class CutLink:
    sender: RankState
    receiver: RankState | None  # None where it is out of sight
    connection: Connection


def cut_links(case: Case) -> list[CutLink]:
    """A connection to anything but a rank in sight may be a logger's, so it counts only if ranks are out of sight."""
    at_address = {address: rank for rank in reversed(case.ranks) for address in life_of(rank).addresses}

    def receiver(sender: RankState, connection: Connection) -> RankState | None:
        if connection.peer_pid and (beside := case.by_process.get((sender.rank.host, connection.peer_pid))):
            return beside
        other = at_address.get(connection.peer_address)
        return other if other and other.rank.host != sender.rank.host else None

    found = [
        CutLink(rank, receiver(rank, connection), connection)
        for rank in case.ranks
        for connection in life_of(rank).unanswered or []
    ]
    return [link for link in found if link.receiver] or ([] if case.sees_everything else found)
