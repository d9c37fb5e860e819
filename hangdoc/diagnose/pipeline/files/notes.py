"""What was read, what was not, and what to gather next."""

from __future__ import annotations

from hangdoc.diagnose.core.divergence import split
from hangdoc.diagnose.facts.case import Case
from hangdoc.diagnose.facts.describe import listed
from hangdoc.diagnose.facts.logged_waits import attendance
from hangdoc.diagnose.facts.workload import NAMES, parallelism
from hangdoc.diagnose.model.result import Finding, Verdict
from hangdoc.diagnose.signatures import collective_mismatch, transport_stall, unknown, zero3_divergent_module
from hangdoc.evidence.files import LogFile
from hangdoc.evidence.ranges import name_ranks

_MAX_FILES = 5
_HOURS = 3600
_LONGEST_USEFUL_TIMEOUT = 12 * _HOURS
_DUMPS = (
    "If PyTorch wrote Flight Recorder dumps at the timeout, add each host's: "
    "~/.cache/torch/comm_lib_trace_rank_* or /tmp/nccl_trace_rank_*"
)
_TELLS = {
    transport_stall.ID: "See whether it then gets past that point: NCCL_P2P_DISABLE=1 NCCL_DEBUG=INFO COMMAND",
    collective_mismatch.ID: collective_mismatch.TO_COMPARE,
}


def notes(case: Case) -> list[str]:
    alike = split(case.logs.files, lambda each: (each.refusal, *each.formats))
    told = [_read(each) for each in alike[:_MAX_FILES]]
    if rest := sum(map(len, alike[_MAX_FILES:])):
        told.append(f"{rest} more files were given.")
    if skimmed := [each.name for each in case.logs.files if each.skimmed]:
        told.append(f"Of {listed(skimmed)}, only the start, the end and the parts with timeouts or stacks were read.")
    for each in [each for each in case.logs.files if each.begins_at][:1]:
        told.append(
            f"{each.name} is judged from line {each.begins_at} on: the job went on there, or was started again."
        )
    if cut := [each.name for each in case.logs.files if each.cut_short]:
        told.append(f"The compressed data ends early, in or after {cut[0]}. What came before was read.")
    if any(each.lost_trouble for each in case.logs.files):
        told.append("There were too many of those to read all. Cut the log to the hang, or split it into files.")
    if case.logs.events("folded"):
        told.append("Ray has folded lines that look alike. With RAY_DEDUP_LOGS=0 every rank's own is kept.")
    if clients := [rank.id for rank in case.snapshot.ranks if rank.id not in case.by_id]:
        told.append(f"Left out {name_ranks(clients)}, beside the engine: its own workers have work in hand.")
    if case.logs.read.moved:
        told.append(
            f"There are differing stacks of {name_ranks(dict.fromkeys(case.logs.read.moved))}. The last was used."
        )
    if parallelism(case) not in (None, "zero3") and 3 in case.logs.settings.zero_stages:
        told.append(f"ZeRO-3 is named in the settings, but the frames are of {NAMES[parallelism(case) or '']}.")
    if (seconds := case.logs.settings.timeout_seconds or 0) > _LONGEST_USEFUL_TIMEOUT:
        told.append(
            f"ddp_timeout is {seconds} s ({seconds / _HOURS:,.0f} hours), so a hang would not end in an error. "
            "With 1800 it would, and each rank would log its collective."
        )
    return told


def _read(alike: list[LogFile]) -> str:
    first = alike[0]
    names = first.name if len(alike) == 1 else f"{first.name} and {len(alike) - 1} more"
    if first.refusal:
        return f"Left out {names}: {first.refusal}"
    unknown, lines = sum(each.unknown_lines for each in alike), sum(each.lines for each in alike)
    text = f"Read {names}: {', '.join(first.formats) or 'nothing in a known format'}."
    text += f" Not understood: {unknown} of {lines} lines" if unknown else ""
    if first.unknown_errors and not first.skimmed:
        text += f", with what may be an error on line {listed(list(map(str, first.unknown_errors)))}"
    return text + "." * bool(unknown)


def next_steps(case: Case, verdict: Verdict, findings: list[Finding]) -> list[str]:
    if verdict == "finished" or (verdict == "failed" and not findings):
        return []
    steps = [_TELLS[each.id] for each in findings[:1] if each.id in _TELLS and case.on_gpus]
    if (
        steps
        and findings[0].id == transport_stall.ID
        and not any("P2P" in "".join(fix.example) for fix in findings[0].fixes)
    ):
        steps = []
    if not (case.logs.ops or verdict == "failed"):
        steps.append("While it hangs, run this on each host: hangdoc dump --all-ranks")
    if case.logs.timeouts and findings and findings[0].id == unknown.ID:
        steps += [_DUMPS] * (case.on_gpus and not attendance(case).dumped)
    steps.append("To see every rank's line and the cause, start it as: hangdoc run -- COMMAND")
    if not findings and parallelism(case) == "zero3":
        steps.append(
            "Under ZeRO-3, batches that take different branches are a common cause: "
            f"hangdoc explain {zero3_divergent_module.ID}"
        )
    if case.logs.timed_out and sum(bool(rank.record.counts) for rank in case.ranks) < (case.snapshot.world_size or 2):
        steps.append("Give the whole log of every host: hangdoc analyze LOG...")
    return steps
