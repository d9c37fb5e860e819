"""The ranks agree on what to do, and no data moves between them."""

from __future__ import annotations

from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, conjugate, doing, named
from hangdoc.diagnose.facts.leaving import life_of
from hangdoc.diagnose.facts.links import CutLink, cut_links
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.chain import chain_start
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Finding, Fix
from hangdoc.diagnose.model.traits import Tier, Traits

ID = "transport-stall"
TRAITS = Traits(Tier.TRANSPORT, is_default=True)
_MAX_LINKS = 4
_TIMING = Fix(
    "Have PyTorch record which GPUs have started the collective.",
    "hangdoc then tells a stuck kernel from a stuck transport.",
    "A restart, and one more CUDA event for each collective.",
    example=["export TORCH_NCCL_ENABLE_TIMING=1"],
)


def check(case: Case) -> Finding | None:
    links = cut_links(case) if case.waiting else []
    if any(link.receiver for link in links) or (links and case.in_one_collective):
        return _cut(case, links)
    return None if links else _without_a_cut(case)


def _without_a_cut(case: Case) -> Finding | None:
    """A slow step looks the same."""
    ranks = case.readable
    if not case.in_one_collective or not case.sees_everything or case.dead or len(ranks) < 2:
        return None
    if wait_graph(case).knots or any(rank.busy or rank.state == "rendezvous" for rank in ranks):
        return None
    if len({doing(case.snapshot, rank) for rank in ranks}) > 1:  # on one line, for different modules
        return None
    issued = {(queue, count.issued) for rank in ranks for queue, count in rank.record.counts.items()}
    if len(issued) > len(dict(issued)):  # some member of a group has not made a call that another has
        return None
    on_gpus = case.on_gpus
    if not on_gpus and all(life_of(rank).unanswered is not None for rank in ranks):
        return None  # gloo has only TCP, and every byte between the ranks has arrived
    finding = draft.new_finding(
        ID,
        "low",
        f"Every rank is {activities(case, ranks)} on the same line, and no data was seen to move.",
        "The transport between them may be stuck. A slow step looks the same, so first see whether it lasts.",
        case,
        ranks,
    )
    finding.suspect_ids = []
    finding.evidence = ["Nothing tells the ranks' calls apart."]
    if not on_gpus:
        finding.fixes = [other_interface(_in_force(case), "GLOO_SOCKET_IFNAME")]
        return finding
    finding.evidence.append("hangdoc cannot see traffic over NVLink, PCIe or InfiniBand.")
    has_worked = bool(case.step) and all(rank.record.is_whole for rank in ranks)
    finding.fixes = gpu_fixes(_in_force(case), has_worked)
    if all(rank.record.on_device for rank in ranks):
        finding.explanation += " So does a kernel on one GPU that has not ended before it."
        finding.fixes.insert(0 if has_worked else len(finding.fixes), _TIMING)
    return finding


def _beyond(case: Case, links: list[CutLink]) -> list[RankState]:
    """Those at the address that every cut link touches. With one link, that is both of its ends."""
    ends = [{link.connection.address, link.connection.peer_address} for link in links]
    common = set.intersection(*ends) or set.union(*ends)
    return [rank for rank in case.ranks if common.intersection(life_of(rank).addresses)]


def _cut(case: Case, links: list[CutLink]) -> Finding:
    seen = links[0].receiver is not None
    beyond = _beyond(case, links) if seen else []
    ids, first = draft.ids(beyond), links[0].connection
    one_side = 0 < len(beyond) < len(case.ranks) and len({tuple(life_of(rank).addresses) for rank in beyond}) == 1
    where = f"{named(beyond)} and the others" if one_side else f"{first.address} and {first.peer_address}"
    finding = draft.new_finding(
        ID,
        "high" if seen else "medium",
        f"No data gets through between {where}.",
        "The ranks have sent their data and TCP keeps sending it again, with no answer. The cause is in the network.",
        case,
        beyond or case.waiting,
    )
    finding.suspect_ids, finding.tier = ids, Tier.LINK  # a cut can leave ranks in different calls
    if beyond:
        does = (
            f"{conjugate(ids, 'is', 'are')} {'beyond' if one_side else 'at the ends of'} a link that drops everything"
        )
        finding.chain = [*chain_start(case, ids), draft.link(beyond, does)]
    finding.evidence = list(dict.fromkeys(map(_told, links)))[:_MAX_LINKS]
    variable = "NCCL_SOCKET_IFNAME" if case.on_gpus else "GLOO_SOCKET_IFNAME"
    mend = Fix(
        f"Mend the link between {first.address} and {first.peer_address}.",
        f"Look for an interface that is down, a firewall rule or unequal MTUs. From {first.address}:",
        "None, if it returns before the collective times out. The job then goes on by itself.",
        example=[f"ip route get {first.peer_address}; ip -br link; ping -c 3 {first.peer_address}"],
    )
    finding.fixes = [mend, other_interface(_in_force(case), variable)]
    return finding


def _told(link: CutLink) -> str:
    found = link.connection
    peer = f"{named([link.receiver])} ({found.peer_address})" if link.receiver else found.peer_address
    sent = f"{found.unacknowledged_bytes} bytes from {named([link.sender])} ({found.address}) to {peer}"
    return f"{sent} are unacknowledged after {found.retries} tries."


def _in_force(case: Case) -> set[str]:
    return set.intersection(*(set(life_of(rank).nccl_settings) for rank in case.readable))


def other_interface(in_force: set[str], variable: str) -> Fix:
    if variable in in_force:
        return Fix(f"Check that every host can reach the others on the interface in {variable}.", "", "None.")
    title = "Send the traffic over an interface that reaches every host."
    return Fix(title, "`ip -br addr` lists them.", "A restart.", example=[f"export {variable}=eth0"])


def gpu_fixes(in_force: set[str], has_worked: bool = False) -> list[Fix]:
    """Where steps have passed, direct copies between the GPUs do work."""
    fixes = []
    probe = "Once the job has ended, `hangdoc doctor --probe` on each host tries its transports in turn."
    if "NCCL_P2P_DISABLE" not in in_force and not has_worked:
        test = "As a test, turn off direct copies between GPUs."
        cost = "Slower collectives: it turns NVLink off too."
        lasting = "If that helps, turn ACS off or boot with iommu=pt, and drop the variable."
        sign = ["sudo lspci -vvv | grep 'ACSCtl.*SrcValid+'"]
        fixes.append(Fix(test, probe, cost, example=["export NCCL_P2P_DISABLE=1"]))
        fixes.append(Fix(lasting, "This shows ACS that is on:", "A reboot. Virtual machines need ACS.", example=sign))
    fixes.append(other_interface(in_force, "NCCL_SOCKET_IFNAME"))
    if "NCCL_P2P_DISABLE" in in_force or has_worked:
        fixes.append(Fix("Find the transport that is broken.", probe, "About a minute."))
    if "NCCL_DEBUG" not in in_force:
        title = "Have NCCL log the transport that it picks."
        fixes.append(Fix(title, "", "A restart, and a longer log.", example=["export NCCL_DEBUG=INFO"]))
    return fixes
