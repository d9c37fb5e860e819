"""What the attempts say."""

from __future__ import annotations

from hangdoc.doctor.probe.attempt import Attempt
from hangdoc.doctor.probe.detours import LOGGED_AS, Detour
from hangdoc.doctor.result import Check, Remedy, some

_GRADIENT_BYTES = 2e9  # of a billion weights in bf16
_WAYS = {"P2P": "peer-to-peer", "SHM": "shared memory", "NET": "the network"}
_OUTCOMES = {
    "works": "works",
    "hangs": "hangs",
    "error": "fails",
    "wrong-sum": "gives a wrong sum",
    "not-started": "does not start",
}


def _told(attempt: Attempt, earlier: Attempt | None) -> str:
    over = f" over {' and '.join(_WAYS[each] for each in attempt.transports)}" if attempt.transports else ""
    rate = f", at {attempt.bytes_per_second / 1e9:.2g} GB/s" if attempt.bytes_per_second else ""
    waited = f" for {attempt.longest_wait_seconds:.0f} s" if attempt.outcome == "hangs" else ""
    error = f": {attempt.error.rstrip('.')}" if attempt.error else ""
    if attempt.error and earlier and earlier.error == attempt.error:
        error = " in the same way"
    return f"{attempt.name.capitalize()}, it {_OUTCOMES[attempt.outcome]}{waited}{over}{rate}{error}."


def judge(attempts: list[Attempt], detour: Detour | None, seconds: float, stopped: str) -> tuple[Check, list[str]]:
    """And the transports shown to be broken. `detour` is the last one tried, and `stopped` why no more were."""
    first, last = attempts[0], attempts[-1]
    details = [*map(_told, attempts, [None, *attempts]), *filter(None, [stopped])]
    if held := [pid for attempt in attempts for pid in attempt.unkillable]:
        details.append(f"The driver has not let go of its processes {some(held)}. See dmesg; it may take a reboot.")
    if first.outcome == "works":
        return Check("warn" if held else "ok", "The all-reduce works.", details), []
    if first.outcome == "not-started":
        remedy = Remedy("If that is not the job's Python, name it.", ("hangdoc doctor --probe --python PATH",))
        return Check("unknown", "The all-reduce did not start.", details, [remedy]), []
    longer = Remedy("Give it longer.", (f"hangdoc doctor --probe --probe-timeout {max(60, 4 * seconds):.0f}",))
    if last.outcome != "works" or detour is None:
        summary = "The all-reduce does not work, and no way around that was found."
        look = Remedy("Look at what else failed here. For GPUs, see `nvidia-smi` and the Xid errors in `dmesg`.")
        if all(attempt.outcome == "hangs" for attempt in attempts) and seconds < 10:
            return Check("unknown", f"No all-reduce finished, but {seconds:g} s is short.", details, [longer]), []
        return Check("fail", summary, details, [look] + [longer] * (first.outcome == "hangs")), []
    if first.outcome == "hangs" and last.longest_wait_seconds > seconds / 2:
        summary = "The attempt that worked came near the deadline too, so the others may only have been slow."
        return Check("unknown", summary, details, [longer]), []
    if _was_never_used(detour, attempts[:-1]):
        summary = "The all-reduce failed and then worked, but what was turned off had not been in use."
        again = Remedy("The fault may come and go. Probe again.", ("hangdoc doctor --probe",))
        return Check("fail", summary, details, [again]), []
    return Check("fail", detour.finding, details, [_avoid(detour, last), *detour.lasting]), list(detour.broken)


def _was_never_used(detour: Detour, failed: list[Attempt]) -> bool:
    """Only a hang's log is whole. An error can come before NCCL names the transport that it was setting up."""
    logged = {transport for attempt in failed for transport in attempt.transports}
    blamed = {LOGGED_AS[each] for each in detour.broken if each in LOGGED_AS}
    return all(each.outcome == "hangs" and each.transports for each in failed) and not blamed <= logged


def _avoid(detour: Detour, working: Attempt) -> Remedy:
    cost = detour.cost
    if working.bytes_per_second and "network" not in detour.broken:
        seconds = _GRADIENT_BYTES / working.bytes_per_second
        cost += f" At the rate measured, summing the bf16 gradients of a billion weights takes {seconds:,.2f} s a step."
    commands = tuple(f"export {name}={value}" for name, value in detour.variables.items())
    return Remedy("Go around it: set this where the job starts.", commands, cost)
