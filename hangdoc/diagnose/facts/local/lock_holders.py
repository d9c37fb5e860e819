"""Who holds the lock files that ranks wait for."""

from __future__ import annotations

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.local.actors import present_look, rank_behind
from hangdoc.diagnose.facts.local.wait_chain import follow
from hangdoc.diagnose.model.rank import RankState
from hangdoc.evidence.host import LockFile

# A holder's work is measured only by a close look, so a watch has to take another after this long.
_WORK_IS_NEWS_SECONDS = 60.0


def awaited_lock(case: Case, rank: RankState) -> LockFile | None:
    look = present_look(rank)
    if rank.waits or not look or not any(each.lock_file for process in look.processes for each in process.threads):
        return None
    return follow(case, rank).last.thread.lock_file


def holding_rank(case: Case, waiter: RankState, lock: LockFile | None) -> RankState | None:
    return rank_behind(case, waiter.rank.host, lock.holders[0]) if lock and lock.holders else None


def behind_an_awaited_rank(case: Case) -> list[RankState]:
    """The holder is a rank that waits for neither a collective nor a lock, so they wait for it as the others do."""
    locks = {rank.id: awaited_lock(case, rank) for rank in case.awaited}
    holders = ((rank, holding_rank(case, rank, locks[rank.id])) for rank in case.awaited)
    return [rank for rank, holder in holders if holder and not holder.waits and not locks[holder.id]]


def behind_a_working_holder(case: Case) -> list[RankState]:
    def is_news(rank: RankState) -> bool:
        look = rank.rank.host_waits
        return bool(look and rank.last and rank.last.time - look.time < _WORK_IS_NEWS_SECONDS)

    locks = ((rank, awaited_lock(case, rank)) for rank in case.awaited if is_news(rank))
    return [
        rank
        for rank, lock in locks
        # A rank's own samples say better whether it works: in a wait on the GPU it uses the CPU too.
        if lock and any(holder.works for holder in lock.holders)
        if (rank.rank.host, lock.holders[0].pid) not in case.by_process
    ]
