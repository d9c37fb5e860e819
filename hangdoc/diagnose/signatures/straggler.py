"""The job moves, and the same ranks are last in step after step."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum
from statistics import median

from hangdoc.diagnose import frameworks
from hangdoc.diagnose.core.roots import Root
from hangdoc.diagnose.facts import commands, slowness
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.chores import is_a_chore
from hangdoc.diagnose.facts.describe import in_order, sentence, verb
from hangdoc.diagnose.facts.lag import Lag, lag_of, peers_of
from hangdoc.diagnose.facts.profiles import Profile
from hangdoc.diagnose.facts.slowness import Lack
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.frameworks.names import SLEEP_IN_SOURCE
from hangdoc.diagnose.model.result import Finding, Fix, Hint, Link, Location
from hangdoc.diagnose.model.roles import Role
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.evidence.hosts import to_exclude
from hangdoc.evidence.ranges import name_ranks
from hangdoc.evidence.snapshot import Frame

ID = "straggler"
TRAITS = Traits(Tier.WORK, of_a_job_that_moves=True)
_WHY = "Ranks meet in every step, so the slowest sets the pace of all."
# What to do, and a command for the rank's host that shows more.
_REMEDIES = {
    "clock": ("Have the card's cooling, power and clock settings checked.", "nvidia-smi -q -d PERFORMANCE,CLOCK"),
    "quota": ("Raise the CPU limit of its container or cgroup, or give it fewer threads.", "cat /proc/{}/cgroup"),
    "memory": ("Free memory on its host, or give it fewer DataLoader workers.", "free -h"),
    "storage": ("Copy its data to a local disk, or have the mount checked.", "cat /proc/{}/wchan"),
    "cores": ("Give it cores of its own, or move what else runs on them.", "taskset -cp {}"),
}


class _Doing(Enum):
    GPU = "waiting for its GPU"
    LOADER = "waiting for its DataLoader's workers"
    COMPUTING = "computing"
    SLEEPING = "sleeping"
    BLOCKED = "blocked"


def check(case: Case) -> Finding | None:
    lag = lag_of(case)
    if lag and lag.is_shown and not is_a_chore(case, lag):
        return _of_a_lag(case, lag)
    return next(filter(None, (_of_a_slow_clock(case, peers) for peers in peers_of(case))), None)


def _ids(ranks: list[Profile]) -> list[str]:
    return in_order(each.rank.id for each in ranks)


def _of_a_lag(case: Case, lag: Lag) -> Finding:
    slowest, ids = lag.slow[0], _ids(lag.slow)
    who, others = name_ranks(ids), _ids(lag.peers)
    summary = (
        f"{sentence(who)} {verb(ids, 'is', 'are')} last in step after step, "
        f"which costs the job about {lag.lost:.0%} of its time."
    )
    finding = Finding(ID, "high" if lag.is_frequent else "medium", summary, _WHY, ids, step=case.step)
    draft.locate(finding, case, lag.lines)
    places = [frameworks.own_frame(each.frames) for each in lag.typical.moments if each.waits]
    place = max(dict.fromkeys(places), key=places.count)
    waits = f"{verb(others, 'waits', 'wait')} in {lag.typical.waiting:.0%} of the samples"
    finding.chain = [Link(name_ranks(others), f"{waits}, and {who} in {slowest.waiting:.0%}", Location.of_any(place))]
    if lag.lines:
        ours, theirs = lag.shares_at(lag.lines[0])
        does = f"{ours:.0%} of the time {_doing(case, lag).value}, where the others spend {theirs:.0%}"
        finding.chain.append(Link(name_ranks([slowest.rank.id]), f"spends {does}", finding.location))
    finding.evidence = [f"Each rank was sampled {len(slowest.moments)} times in {slowest.seconds:.0f} s."]
    if awaited := slowest.share(each.is_awaited for each in slowest.moments):
        whom = name_ranks([slowest.rank.id])
        finding.evidence.append(f"In {awaited:.0%} of them, others had issued a collective that {whom} had not.")
    if not lag.is_frequent:
        finding.explanation += " Only a few steps were seen, and chance can make one rank last in those."
    lack = slowness.slow_clock(slowest, lag.typical)
    if lack := lack or (None if lag.is_on_the_device else slowness.lack_of(slowest, lag.typical, lag.lost)):
        _blame_the_machine(case, finding, lag.slow, lack)
    else:
        _blame_the_line(case, finding, lag)
    return finding


def _of_a_slow_clock(case: Case, ranks: list[Profile]) -> Finding | None:
    """In short steps, nothing else shows a slow card: every host waits for its own GPU alike."""
    clocks = {each.rank.id: median([card.megahertz or 0 for card in each.cards] or [0]) for each in ranks}
    typical = sorted(ranks, key=lambda each: clocks[each.rank.id])[len(ranks) // 2]
    # A card that has time to spare holds nothing up.
    busy = (each for each in ranks if each.has_made_calls and each.gpu_share > 0.9)
    slow = [(each, lack) for each in busy if (lack := slowness.slow_clock(each, typical))]
    if not slow:
        return None
    ids = _ids([each for each, _ in slow])
    summary = f"{sentence(name_ranks(ids))} probably {verb(ids, 'sets', 'set')} the job's pace, with a slow GPU."
    finding = Finding(ID, "medium", summary, _WHY, ids, step=case.step)
    finding.evidence = ["The others' waits could not be told from their GPUs' own work, so the loss is not known."]
    _blame_the_machine(case, finding, [each for each, _ in slow], slow[0][1])
    return finding


def _blame_the_machine(case: Case, finding: Finding, slow: list[Profile], lack: Lack) -> None:
    first = slow[0].rank.rank
    finding.summary += f" Its {lack.told}" if len(slow) == 1 else f" On {name_ranks([first.id])}: its {lack.told}"
    hosts = {each.rank.rank.host or "" for each in slow}
    # One rank may have a larger shard. All of a host's, and no other's, have a bad host.
    are_all = len(hosts) < len(slow) == sum(len(case.by_host.get(host, ())) for host in hosts)
    title, command = _REMEDIES[lack.of]
    shown = [commands.on_host(case.snapshot, first.host, command.format(first.pid))]
    finding.fixes = [Fix(title, "This shows more:", "Perhaps a restart.", example=shown)]
    if lack.is_the_hosts_own or are_all:
        finding.fault = "machine"
        leave = [f"sbatch --exclude={to_exclude(hosts) or 'HOST'!r} ..."]
        title = "At the next checkpoint, start again without that host."
        finding.fixes.append(Fix(title, "", "A restart, and one host.", example=leave))


def _doing(case: Case, lag: Lag) -> _Doing:
    extra = lag.at(lag.lines[0])
    line = case.code.line_of(lag.lines[0])
    if lag.is_on_the_device:
        return _Doing.GPU
    if 2 * sum(each.tick.state == "S" and _is_in_a_loader(each.frames) for each in extra) > len(extra):
        return _Doing.LOADER
    if 2 * sum(each.tick.state == "R" for each in extra) > len(extra):
        return _Doing.COMPUTING
    return _Doing.SLEEPING if SLEEP_IN_SOURCE.search(line) else _Doing.BLOCKED


def _is_in_a_loader(frames: list[Frame]) -> bool:
    """And not in the dataset's own code."""
    return Role.DATA_LOADING in map(frameworks.role, frameworks.library_frames(frames))


def _blame_the_line(case: Case, finding: Finding, lag: Lag) -> None:
    doing = _doing(case, lag) if lag.lines else None
    ours, theirs = lag.shares_at(lag.lines[0]) if lag.lines else (0.0, 0.0)
    # A slower processor stretches all lines alike, and what a rank waits for may be slow for any reason.
    elsewhere = (1 - lag.slow[0].waiting - ours, 1 - lag.typical.waiting - theirs)
    stands_out = theirs < ours / 2 or (elsewhere[1] > 0.1 and elsewhere[0] < 1.1 * elsewhere[1])
    if doing is _Doing.SLEEPING or (doing is _Doing.COMPUTING and stands_out):
        finding.fault = "code"
    else:
        finding.evidence.append("Nothing shows whether it has more to do, or a slower machine.")
    if doing is _Doing.LOADER:
        title = "Give its DataLoader more workers, or spread the slow samples over the ranks."
        finding.fixes = [Fix(title, "Raise `num_workers` and `prefetch_factor`.", "More CPU time and memory.")]
    elif doing is _Doing.SLEEPING:
        finding.fixes = [Fix("Remove or shorten the sleep on that line.", "", "Whatever the sleep was for.")]
    elif lag.lines:
        title = "Give every rank as much to do on that line, or do it before the job."
        detail = "If the work grows with a sample's size, shuffle the shards, or group each step's samples by length."
        finding.fixes = [Fix(title, detail, "Another order of the data, or one more stage.")]
    if finding.fault != "code":
        title = "To tell its data from its machine, start again with the ranks on other cards or hosts."
        detail = "If the same rank is still last, it is the data or the code."
        finding.fixes.append(Fix(title, detail, "A restart."))


def suggest(case: Case, root: Root) -> Iterable[Hint]:
    """One dump shows no pace."""
    return ()
