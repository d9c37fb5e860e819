"""The ranks agree on what to do, and no data moves between them."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoc.diagnose.core.roots import At, Root
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import activities, are, doing, named, sentence, verb
from hangdoc.diagnose.facts.leaving import life_of
from hangdoc.diagnose.facts.links import CutLink, cut_links
from hangdoc.diagnose.facts.logged_waits import share_one_stack
from hangdoc.diagnose.facts.pasted import calls
from hangdoc.diagnose.facts.roots import just_stops
from hangdoc.diagnose.facts.waits import wait_graph
from hangdoc.diagnose.facts.workload import stops_in_start_up
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.chain import chain_start
from hangdoc.diagnose.findings.hints import Hints, the_wait
from hangdoc.diagnose.frameworks import pasted
from hangdoc.diagnose.model.ops import Basis
from hangdoc.diagnose.model.rank import RankState
from hangdoc.diagnose.model.result import Finding, Fix, Hint, Support
from hangdoc.diagnose.model.traits import Tier, Traits
from hangdoc.evidence.files import FIRST_CALLS, SET_UP_CALLS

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
    finding.fault = "machine"
    if beyond:
        does = f"{verb(ids, 'is', 'are')} {'beyond' if one_side else 'at the ends of'} a link that drops everything"
        finding.chain = [*chain_start(case, ids), draft.link(beyond, does)]
    finding.evidence = list(dict.fromkeys(map(_told, links)))[:_MAX_LINKS]
    variable = "NCCL_SOCKET_IFNAME" if case.on_gpus else "GLOO_SOCKET_IFNAME"
    mend = Fix(
        f"Repair the link between {first.address} and {first.peer_address}.",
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


_AT_THE_START = (
    "NCCL copies directly between GPUs where it can. Where PCIe ACS or the IOMMU drops those copies, it waits for ever "
    "with no error; NCCL_P2P_DISABLE=1 helps by sending them through host memory. "
    "Between hosts, a wrong interface does the same."
)
_LATER = "These ranks had exchanged data before, so a link or a GPU has stopped working."
_THE_LINK = Fix(
    "Have the links of the hosts in those lines checked, and start again without a host whose link has errors.",
    "On each of them, for InfiniBand or RoCE:",
    "The work since the last checkpoint.",
    example=["ibstat", "dmesg -T | grep -i -E 'mlx5|link (up|down)'"],
)


def _hints(case: Case) -> Hints:
    """The advice follows the evidence: direct copies between GPUs are not the cause of an error of the network."""
    logs = case.logs
    if logs.settings.gloo:
        return Hints(ID, "The ranks do not reach each other.", [other_interface(set(), "GLOO_SOCKET_IFNAME")])
    in_force = {"NCCL_P2P_DISABLE": logs.settings.p2p_disabled, "NCCL_DEBUG": bool(logs.events("nccl-ready"))}
    has_worked = not logs.is_at_the_start or any(
        op.is_recorded and (op.sequence or 0) > SET_UP_CALLS for rank in case.ranks for op in rank.record.ops
    )
    fixes = gpu_fixes(set(filter(in_force.get, in_force)), has_worked or bool(logs.events("network", "interface")))
    if logs.events("network", "interface"):
        why = "A collective cannot end while its data does not arrive. A peer that died gives such errors too."
        return Hints(ID, why, [_THE_LINK, *fixes[1:]] if has_worked and logs.events("network") else fixes)
    if has_worked:
        return Hints(ID, _LATER, [*[_TIMING] * (not logs.has_a_desync_report), *fixes[1:], fixes[0]])
    return Hints(
        ID,
        _AT_THE_START,
        sorted(fixes, key=lambda fix: not ((logs.settings.hosts or 1) > 1 and "interface" in fix.title)),
    )


def suggest(case: Case, root: Root) -> Iterator[Hint]:
    logs, hint = case.logs, _hints(case)
    if logs.has_a_network_error and not logs.events("clients-missing"):
        is_stated = logs.timed_out and not logs.is_at_the_start
        support = (
            Support.POSSIBLE if root.at is At.APART and root.op else Support.STATED if is_stated else Support.HINTED
        )
        said = logs.says("network", "interface") or "the network between the ranks had an error"
        waited = the_wait(case, root) * logs.timed_out
        yield hint(case, support, f"{sentence(said)}.", [], waited, tier=Tier.LINK)
    is_first = logs.is_at_the_start and 0 < (logs.timeout.sequence or 0) <= FIRST_CALLS
    first = "That is one of the job's first collectives, in which NCCL connects the ranks." * is_first
    if root.at is At.TRANSPORT:
        is_shown = is_first or logs.has_a_desync_report
        yield hint.of_a_wait(
            case,
            root,
            Support.SHOWN if is_shown else Support.HINTED,
            f"That is every rank in the files, in one call. {first}".strip(),
        )
    elif is_first and root.at in (At.UNSEEN, At.ABSENT) and root.basis is Basis.GUESSED:
        yield hint.of_a_wait(case, root, Support.HINTED if root.at is At.UNSEEN else Support.POSSIBLE, first, [])
    if ranks := [rank for rank in case.ranks if any(map(pasted.NATIVE_CONNECTING.fullmatch, rank.native))]:
        seen = f"Innermost calls: {', '.join(ranks[0].native[:6])}."
        yield hint(case, Support.HINTED, f"{are(draft.ids(ranks))} waiting for NCCL to connect the ranks.", [], seen)
    elif root.at is At.UNSEEN and case.waiting and all(calls(rank, pasted.SETS_UP) for rank in case.waiting):
        summary = f"{are(draft.ids(case.waiting))} in the job's first collective, where NCCL connects them."
        yield hint(case, Support.HINTED, summary)
    elif root.at is At.UNSEEN and share_one_stack(case):
        yield hint(case, Support.POSSIBLE, "If every rank is there, the transport between them may be stuck.")
    elif just_stops(case) and stops_in_start_up(case) and not logs.was_cut_off_at_work:
        built = "The extension builds finished, so they are not the cause." * logs.ends_in("built", "building")
        summary = "The log of a job on several GPUs stops before its first step."
        yield hint(case, Support.HINTED, summary, [], "That is when the GPUs first exchange data.", built)
