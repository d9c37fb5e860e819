"""A rank's GPU, or its link, has failed."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from hangdoc.diagnose.core.divergence import by_key
from hangdoc.diagnose.core.roots import At, Root
from hangdoc.diagnose.facts import commands
from hangdoc.diagnose.facts.case import Case, once_per_case
from hangdoc.diagnose.facts.describe import in_order, sentence, verb
from hangdoc.diagnose.facts.logs import steps_after
from hangdoc.diagnose.facts.roots import absent, is_far_behind
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.chain import chain_start, while_they_wait
from hangdoc.diagnose.findings.hints import Hints, the_wait
from hangdoc.diagnose.model.result import Finding, Fix, Hint, Link, Support
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.evidence.device import CUDA_ERRORS, Device, Fault
from hangdoc.evidence.hosts import to_exclude
from hangdoc.evidence.lifecycle import Error
from hangdoc.evidence.ranges import name_ranks

ID = "device-fault"
TRAITS = Traits(Tier.DEVICE)
WHY = "A GPU that has failed never finishes its part of a collective, and the other ranks get no error."

# By Xid or kind. No job outlives those of the first table. Xids that code can cause, such as 13, are in neither.
_FATAL: dict[int | str, str] = {
    79: "has fallen off the bus",
    95: "had a memory error that it could not contain",
    140: "had a memory error that the driver could not recover from",
    62: "has a halted microcontroller",
    158: "had a fatal timeout",
    "lost": "can no longer be reached",
    "cuda-ecc": "had an uncorrectable memory error (ECC)",
}
_GRAVE: dict[int | str, str] = {
    **dict.fromkeys((48, 94, "ecc"), "had an uncorrectable memory error"),
    **dict.fromkeys((64, "remap"), "could not replace a bad row of its memory"),
    **dict.fromkeys((74, *range(144, 151), "cuda-link"), "had an NVLink error"),
    119: "has firmware that did not answer",
    120: "had an error in its firmware",
    46: "stopped processing",
    "link": "has lost an NVLink",
    "reset": "needs a reset",
    "mute": "gives the driver no answer",
}
_MEANINGS = _FATAL | _GRAVE
_CONTAINED = 94  # it ends only the process whose memory it was
# A host runs ahead of its device, and other ranks go on until they need this one.
_RUNS_ON_SECONDS = 60.0
_STEPS_AFTER_A_FAULT = 3
_SHOWN = 3
_REPORT = "sudo nvidia-bug-report.sh"


@dataclass
class _Hit:
    id: str
    host: str | None
    device: Device
    fault: Fault
    age: float | None = None

    @property
    def is_decisive(self) -> bool:
        ends_the_rank = is_fatal(self.fault) or (self.fault.xid == _CONTAINED and self.fault.is_own is True)
        return self.device.is_certain and ends_the_rank


def _key(fault: Fault) -> int | str:
    return fault.xid or fault.kind


def is_the_cards(fault: Fault) -> bool:
    return _key(fault) in _MEANINGS


def is_fatal(fault: Fault) -> bool:
    return _key(fault) in _FATAL


def gravest_first(fault: Fault) -> int:
    return list(_MEANINGS).index(_key(fault))


def told(fault: Fault) -> str:
    """Follows a card's name."""
    return _MEANINGS[_key(fault)] + (f" (Xid {fault.xid})" if fault.xid else "")


def check(case: Case) -> Finding | None:
    hits = sorted(_hits(case), key=lambda hit: (not hit.is_decisive, gravest_first(hit.fault)))
    if not hits or case.suspended:
        return None
    # When a card fails or a rank dies, the links of the other cards report errors too.
    causes = [hit for hit in hits if hit.is_decisive] or [hit for hit in hits if is_fatal(hit.fault)] or hits
    first, blamed = causes[0], {hit.id for hit in causes}
    if not first.is_decisive and _has_another_cause(case, blamed):
        return None
    ids = in_order(blamed)
    by_card = by_key((_card(hit), hit) for hit in causes)
    more = f", and {len(by_card) - 1} more report{'s' * (len(by_card) == 2)} a fault" * (len(by_card) > 1)
    summary = f"{sentence(_card(first))} {told(first.fault)}{more}{while_they_wait(case, ids)}"
    suspects = [rank for rank in case.ranks if rank.id in blamed]
    finding = Finding(ID, "high" if first.is_decisive else "medium", summary, WHY, ids, step=case.step)
    draft.locate_at_rest(finding, case, suspects)
    finding.chain = chain_start(case, ids)
    for card, own in list(by_card.items())[:_SHOWN]:
        users = list(dict.fromkeys(hit.id for hit in own))
        gone = set(users) <= set(map(str, case.dead))
        use = "died on" if gone else verb(users, "uses", "use")
        does = f"{'probably ' * (not own[0].device.is_certain)}{use} {card}, which {told(own[0].fault)}"
        finding.chain.append(Link(name_ranks(users), does))
    finding.evidence = list(dict.fromkeys(_evidence(hit) for hit in hits if _card(hit) in by_card))[: 2 * _SHOWN]
    if not first.device.is_certain:
        finding.evidence.append("NVML did not show which rank uses that card, so the suspects are inferred.")
    finding.fault = "machine"
    hosts = to_exclude(hit.host for hit in causes if hit.host)
    finding.fixes = fixes(hosts or "HOST", commands.on_host(case.snapshot, first.host, _REPORT))
    return finding


def fixes(hosts: str = "HOST", report: str = _REPORT) -> list[Fix]:
    return [
        Fix(
            "Start again from the last checkpoint, and leave that host out.",
            "Under Kubernetes, cordon the node. Under Slurm:",
            "The work since that checkpoint, and one host.",
            example=[f"sbatch --exclude={shlex.quote(hosts)} ..."],
        ),
        Fix(
            "Have the card reset or the host restarted, and the card replaced if it fails again.",
            "Its administrator will want this report, made before the restart:",
            "Every job on that host ends.",
            example=[report],
        ),
    ]


def _hits(case: Case) -> Iterator[_Hit]:
    for rank in filter(case.is_settled, case.ranks):
        own = rank.rank
        for hit in _of_a_rank(case, rank.id, own.host, own.devices, own.life.error if own.life else None):
            if is_fatal(hit.fault) or not rank.busy:
                yield hit
    for gone in case.snapshot.departures:
        host = gone.host or next((rank.rank.host for rank in case.ranks), None)
        has_its_reason = gone.error is not None and not {"cuda", "nccl"} & set(gone.error.message.lower().split())
        for hit in _of_a_rank(case, str(gone.rank), host, gone.devices, gone.error) if gone.exit_code != 0 else ():
            if hit.is_decisive or not (has_its_reason or gone.oom_kills):
                yield hit


def _of_a_rank(case: Case, id: str, host: str | None, devices: list[Device], error: Error | None) -> Iterator[_Hit]:
    for kind, words in CUDA_ERRORS.items():
        if error and words in error.message.lower():
            known = devices[0] if len(devices) == 1 and devices[0].is_certain else Device(is_certain=True)
            yield _Hit(id, host, known, Fault(kind))
    for device in devices:
        contained = {fault.is_own for fault in device.faults if fault.xid == _CONTAINED}
        is_a_neighbours = False in contained and True not in contained
        for fault in filter(is_the_cards, device.faults):
            if is_a_neighbours and _key(fault) in (48, _CONTAINED, "ecc"):
                continue
            now = _clocks(case).get(host)
            hit = _Hit(id, host, device, fault, None if now is None or fault.time is None else max(0, now - fault.time))
            if (device.is_certain and is_fatal(fault)) or not _is_old(case, hit):
                yield hit


def _is_old(case: Case, hit: _Hit) -> bool:
    """It may be from before the job, or every rank went on after it."""
    if hit.fault.time is None:
        return hit.fault.kind in ("ecc", "remap")
    return (hit.age or 0) > _longest_quiet(case) + _RUNS_ON_SECONDS


@once_per_case
def _clocks(case: Case) -> dict[str | None, float]:
    return {rank.rank.host: rank.last.time for rank in case.ranks if rank.last}


@once_per_case
def _longest_quiet(case: Case) -> float:
    """Since a rank last moved or wrote, of those for which that is known."""
    signs = ((rank.still_seconds if rank.moved else None, rank.rank.output_age_seconds) for rank in case.ranks)
    known = ([seconds for seconds in each if seconds is not None] for each in signs)
    return max(map(min, filter(None, known)), default=math.inf)


def _has_another_cause(case: Case, ids: set[str]) -> bool:
    """A fault that a job can outlive, or of a card that may be another's, counts only if nothing else holds it."""
    in_the_driver = {rank.id for rank in case.ranks if rank.id in ids and rank.last and rank.last.state == "D"}
    raised = {rank.id for rank in case.ranks if rank.id in ids and rank.rank.life and rank.rank.life.error}
    others = {rank.id for rank in case.awaited} - in_the_driver - raised
    return bool(others or set(map(str, case.dead)) - ids or case.zero3_divergence or wait_graph(case).deadlocks)


def _card(hit: _Hit) -> str:
    device, where = hit.device, f" on {hit.host}" if hit.host else ""
    if device.index is None:
        return f"the GPU at {device.address}{where}" if device.address else f"the GPU of {name_ranks([hit.id])}{where}"
    return f"GPU {device.index}{f' ({device.address})' * bool(device.address)}{where}"


def _evidence(hit: _Hit) -> str:
    fault = hit.fault
    if fault.kind in CUDA_ERRORS:
        return f"CUDA told {name_ranks([hit.id])} that its GPU {told(fault)}."
    when = "" if hit.age is None else f", {hit.age:.0f} s ago" if fault.xid else f", first seen {hit.age:.0f} s ago"
    source = "The kernel's log" if fault.xid else "NVML"
    return f"{source} says that {_card(hit)} {told(fault)}{when}."


_hint = Hints(ID, WHY, fixes())


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    if root.at is At.BEHIND and is_far_behind(case, root):
        why = "The others could not have got so far alone, so that GPU ran its calls and then stopped reporting."
        hint = _hint.of_a_wait(case, root, Support.HINTED, why, list(root.ids))
        hint.finding.explanation = (
            "That follows any error of CUDA, the card's or the code's. Those ranks' logs and `dmesg` say which."
        )
        yield hint
    logged = (
        each
        for file in case.logs.files
        for each in file.faults
        if is_the_cards(each.fault) and steps_after(file, each.line) <= _STEPS_AFTER_A_FAULT
    )
    if not (faults := sorted(logged, key=lambda each: gravest_first(each.fault))) or case.logs.ends_in(
        "finished", "gpu-fault"
    ):
        return
    first, ends_a_job = faults[0], is_fatal(faults[0].fault)
    named = {str(each.rank) for each in faults if each.rank is not None and is_fatal(each.fault) == ends_a_job}
    card = f"The GPU at {first.address}" if first.address else f"The GPU of {name_ranks(named) or 'a rank'}"
    doubt = "See that the job used that card, and stopped at the time of that line." * bool(first.fault.xid)
    support = Support.STATED if ends_a_job else Support.POSSIBLE if root.at is At.APART and root.op else Support.HINTED
    waited = the_wait(case, root) * (root.at is At.ABSENT)
    hint = _hint(case, support, f"{card} {told(first.fault)}.", named or absent(root), waited, doubt)
    hint.finding.fault = "machine" if ends_a_job and named else "unknown"  # else it may be another job's card
    yield hint
