"""For each id, what can be said without the job's code or variables: why it hangs, and the fixes."""

from __future__ import annotations

from collections.abc import Iterable

from hangdoc.diagnose.facts.describe import in_order
from hangdoc.diagnose.files.case import FileCase
from hangdoc.diagnose.findings import draft
from hangdoc.diagnose.findings.stackless.account import MISMATCH, SAME_ORDER, UNKNOWN
from hangdoc.diagnose.fixes import branches
from hangdoc.diagnose.fixes.timeouts import longer_timeout_by
from hangdoc.diagnose.frameworks import pasted
from hangdoc.diagnose.model.result import Confidence, Finding, Fix
from hangdoc.diagnose.signatures import (
    collective_mismatch,
    dataloader_stall,
    device_fault,
    p2p_deadlock,
    transport_stall,
    zero3_unsynced_generate,
)
from hangdoc.diagnose.signatures.uneven_steps import fixes as uneven_fixes
from hangdoc.diagnose.signatures.zero3_divergent_module import fixes as zero3_fixes

ZERO3, GENERATE, FSDP = "zero3-divergent-module", "zero3-unsynced-generate", "fsdp-divergent-module"
CONDITIONAL, UNEVEN, UNUSED = "rank-conditional-collective", "uneven-steps", "unused-parameters"
P2P, TRANSPORT, RENDEZVOUS = "p2p-deadlock", "transport-stall", "rendezvous-incomplete"
DIED, STOPPED, PROMPT, TEARDOWN = "rank-died", "rank-stopped", "debugger-prompt", "teardown-hang"
LOADER, LOCK, THREADS = "dataloader-stall", "stale-lock", "thread-deadlock"
IO, BUSY, COMPILER = "blocking-io", "busy-rank", "compile-stall"

_SHARDED = "Every rank must run the same modules in the same order, because each holds a slice of every weight."
_HOLDS_UP = "The other ranks wait for it in their next collective."
_DUMMY = branches.dummy_template("the module", "self.module")
_AGREE = Fix(
    "Let the ranks agree on every skipped batch and early stop.",
    "Reduce the flag with all_reduce before acting on it.",
    "One tiny collective in each step.",
)
_ADVICE: dict[str, tuple[str, list[Fix]]] = {
    ZERO3: (_SHARDED, []),
    FSDP: (_SHARDED, [_DUMMY, Fix("Wrap the module that holds the branch, not those inside it.", "", "More memory.")]),
    GENERATE: (
        "Under ZeRO-3 each token needs every rank, so one whose text ends first must keep running the model.",
        [zero3_unsynced_generate.synced_gpus()],
    ),
    MISMATCH: (SAME_ORDER, []),
    CONDITIONAL: (
        "Saving, evaluating and logging often make collective calls, which never return if only one rank makes them.",
        [Fix("Make the call on every rank.", "Keep only the writing or printing under the test of the rank.", "None.")],
    ),
    UNEVEN: ("A rank that has run out of batches, or skipped one, is missing from the others' last step.", []),
    UNUSED: ("A rank that has no gradient for a parameter leaves it out of the exchange, and the others do not.", []),
    P2P: (
        "A receive ends only when its peer sends, and a send may not end until its peer receives.",
        [p2p_deadlock.ORDER],
    ),
    TRANSPORT: (
        "NCCL copies directly between GPUs where it can. Where PCIe ACS or the IOMMU drops those copies, it waits "
        "for ever with no error; NCCL_P2P_DISABLE=1 helps by sending them through host memory. "
        "Between hosts, a wrong interface does the same.",
        [],
    ),
    RENDEZVOUS: (
        "The job starts only when as many ranks as the world size have met at one address and port.",
        [
            Fix("Give every host the same address, port and number of hosts, and a node rank of its own.", "", "None."),
            Fix(
                "See that each host reaches that port.",
                "While the first host waits:",
                "None.",
                example=['nc -zv "$MASTER_ADDR" "$MASTER_PORT"'],
            ),
        ],
    ),
    DIED: (
        "The other ranks' errors and timeouts only follow from it.",
        [
            Fix(
                "Mend that rank's own error.",
                "If it left none, look for the OOM killer:",
                "None.",
                example=["dmesg -T | grep -i -E 'oom|xid'"],
            )
        ],
    ),
    device_fault.ID: (device_fault.WHY, device_fault.fixes()),
    STOPPED: (_HOLDS_UP, [Fix("If nobody stopped it on purpose, let it go on: kill -CONT PID", "", "None.")]),
    PROMPT: (
        "Under a launcher, often nobody can type at it.",
        [Fix("Remove the prompt, or answer it beforehand.", "", "None.")],
    ),
    TEARDOWN: (
        "A process that ends with its process groups open can block in NCCL's clean-up.",
        [
            Fix(
                "End every rank with a barrier and destroy_process_group().",
                "",
                "None.",
                example=["torch.distributed.barrier()", "torch.distributed.destroy_process_group()"],
            )
        ],
    ),
    LOADER: ("A worker that is stuck, or very slow, never hands over its batch.", [dataloader_stall.NO_WORKERS]),
    LOCK: (
        "A lock file that a killed run left behind is never released.",
        [
            Fix(
                "If no build or download is running, delete the lock file.",
                "For extensions it is one of:",
                "None.",
                example=['find "${TORCH_EXTENSIONS_DIR:-$HOME/.cache/torch_extensions}" -name lock'],
            )
        ],
    ),
    THREADS: (
        "Its threads may wait for each other, or for a lock that fork copied while it was held.",
        [
            Fix(
                "Start workers with multiprocessing_context='spawn', and take locks in one order.",
                "",
                "Slower start of workers.",
            )
        ],
    ),
    IO: (
        _HOLDS_UP,
        [
            Fix(
                "See that the file system, server or child that it waits for still answers.",
                "Give such calls a timeout.",
                "None.",
            )
        ],
    ),
    BUSY: (
        _HOLDS_UP,
        [
            Fix("Do that work before the job starts, or share it among the ranks.", "", "A separate step."),
            longer_timeout_by(),
        ],
    ),
    COMPILER: (
        "A build can take many minutes, and prints little.",
        [Fix("Build ahead, in a single process, and keep the cache.", "", "A separate step.")],
    ),
    UNKNOWN: ("", []),
}


def candidate(
    case: FileCase, id: str, confidence: Confidence, summary: str, suspects: Iterable[str] = (), *evidence: str
) -> Finding:
    explanation, fixes = _ADVICE[id]
    ids = in_order(suspects)
    finding = Finding(id, confidence, summary, explanation, ids, evidence=list(filter(None, evidence)))
    ranks = (case.by_id[each] for each in ids if each in case.by_id)
    draft.locate_at_rest(finding, case, ranks)
    finding.fixes = list(fixes) or _fitted(case, id)
    return finding


def advice(id: str) -> list[Fix]:
    return list(_ADVICE[id][1])


def _fitted(case: FileCase, id: str) -> list[Fix]:
    """Nothing that the files show to be in place already."""
    if id == ZERO3:
        dummy, leaf, zero2 = zero3_fixes.in_general()
        if case.settings.leaf_modules:
            return [dummy, branches.SAME_BATCHES, zero2]
        first = [leaf, dummy] if case.model_shows(pasted.EXPERTS) else [dummy, branches.SAME_BATCHES, leaf]
        return [*first, zero2]
    if id == MISMATCH:
        tried = {(each.operation, each.elements) for each in case.attempts}
        only_sizes = len(tried) > 1 == len({operation for operation, _ in tried}) or case.signs("sizes-differ")
        return [collective_mismatch.SAME_CALLS, *[collective_mismatch.SAME_SIZES] * bool(only_sizes)]
    if id == UNEVEN:
        return [uneven_fixes.EQUAL_SHARES, _AGREE, *[uneven_fixes.JOIN] * (case.parallelism in (None, "ddp"))]
    if id == UNUSED:
        find = Fix("Under DDP, pass find_unused_parameters=True.", "", "A walk of the graph in each step.")
        return [_DUMMY] if case.settings.finds_unused or case.parallelism == "zero2" else [find, _DUMMY]
    if id == TRANSPORT and case.settings.gloo:
        return [transport_stall.other_interface(set(), "GLOO_SOCKET_IFNAME")]
    if id == TRANSPORT:
        in_force = {"NCCL_P2P_DISABLE": case.settings.p2p_disabled, "NCCL_DEBUG": bool(case.signs("nccl-ready"))}
        fixes = transport_stall.gpu_fixes(set(filter(in_force.get, in_force)))
        between_hosts = case.signs("network") or (case.settings.hosts or 1) > 1
        return sorted(fixes, key=lambda fix: not (between_hosts and "interface" in fix.title))
    return []
