"""Variables of NCCL, torch and DeepSpeed that cause a hang, let one last, or lose its evidence."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hangdoc.doctor.machine import Machine
from hangdoc.doctor.result import Check, Remedy, Status, together
from hangdoc.doctor.settings import Settings
from hangdoc.evidence.durations import duration

_LONGEST_SECONDS = 4 * 3600
_SWITCHES = ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE")
_LEVELS = re.compile(r"LOC|NVL|NVB|C2C|PIX|PXB|P2C|PXN|PHB|SYS|\d.*|")
_ON, _OFF = ("1", "y", "yes", "t", "true"), ("0", "n", "no", "f", "false")  # as torch reads a switch
_BUFFER = "TORCH_NCCL_TRACE_BUFFER_SIZE"  # the name that every release knows
_NO_RECORD = "A timeout then leaves no Flight Recorder dump, which would name the rank that is behind."


def check(machine: Machine) -> Check:
    settings = machine.settings
    found = [*_causes(machine), *_without_effect(settings), *_endless(settings), *_losing_evidence(machine)]
    found += [Check("unknown", f"Cannot read {file}, where NCCL looks for settings.") for file in settings.unread_files]
    return together(found) if found else Check("ok", "None that is known to cause or hide a hang is set.")


def _found(settings: Settings, name: str, effect: str, better: str = "", status: Status = "warn") -> Check:
    if file := settings.file_of(name):
        remedy = Remedy(f"In {file}, {f'set {name}={better}' if better else f'remove {name}'}.")
    elif better:
        remedy = Remedy(f"Change {name} where it is set.", (f"export {name}={better}",))
    else:
        remedy = Remedy(f"Remove {name} where it is set.", (f"unset {name}",))
    return Check(status, f"{settings.told(name)} {effect}", remedies=[remedy])


def _of_torch(settings: Settings, *names: str) -> tuple[str, str]:
    """The first that is set, and its value. torch reads the environment before NCCL adds its files to it."""
    given = settings.environment
    return next(((name, given[name].strip().lower()) for name in names if name in given), ("", ""))


def _causes(machine: Machine) -> Iterator[Check]:
    settings = machine.settings
    if settings.environment.get("CUDA_LAUNCH_BLOCKING") == "1":
        effect = "is for debugging. It can deadlock NCCL, above all in a process that drives several GPUs."
        yield _found(settings, "CUDA_LAUNCH_BLOCKING", effect)
    level = "NCCL_P2P_LEVEL"
    is_far = settings.get(level) in ("PHB", "SYS") or (settings.number(level) or 0) >= 3
    if is_far and machine.gpus.pairs("pcie") and not settings.peer_to_peer_limit:
        yield _found(settings, level, "forces direct copies through the CPU, where some boards drop them.")
    if (settings.get("NCCL_NET") or "").upper() == "IB" and machine.gpus.cards and not machine.rdma_cards:
        yield _found(settings, "NCCL_NET", "allows only InfiniBand, and a job gets none here.", status="fail")


def _without_effect(settings: Settings) -> Iterator[Check]:
    """Remedies that their user believes to be in force."""
    for name in _SWITCHES:
        if (settings.get(name) or "").strip("\"' ").lower() in (*_ON, "on") and settings.number(name) != 1:
            yield _found(settings, name, "has no effect: NCCL reads a bare number.", "1")
    if not _LEVELS.fullmatch(level := settings.get("NCCL_P2P_LEVEL") or ""):
        better = level.upper() if level.isalpha() and _LEVELS.fullmatch(level.upper()) else ""
        yield _found(settings, "NCCL_P2P_LEVEL", "has no effect: NCCL knows no such level.", better)
    if settings.get("NCCL_TIMEOUT"):
        effect = "is read by neither NCCL nor torch. Unless your own code reads it, the timeout is unchanged."
        yield Check("ok", f"{settings.told('NCCL_TIMEOUT')} {effect}")


def _endless(settings: Settings) -> Iterator[Check]:
    name, handling = _of_torch(settings, "TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING")
    if handling in ("0", "2") and _of_torch(settings, "TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")[1] not in _ON:
        yield _found(settings, name, "keeps a rank alive after a collective has timed out.")
    name, monitoring = _of_torch(settings, "TORCH_NCCL_ENABLE_MONITORING")
    if monitoring in _OFF:
        yield _found(settings, name, "keeps a rank alive when torch's watchdog is itself stuck.")
    name, _ = _of_torch(settings, "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC")
    if (seconds := settings.number(name) or 0) > _LONGEST_SECONDS:
        yield _found(settings, name, f"lets a rank whose watchdog is stuck live for {duration(seconds)}.")
    name, minutes = _of_torch(settings, "DEEPSPEED_TIMEOUT")
    if name and not re.fullmatch(r"[+-]?\d[\d_]*", minutes, re.ASCII):
        yield _found(settings, name, "is no whole number, so importing deepspeed fails.", "30", "fail")
    elif (seconds := 60 * (settings.number(name) or 0)) > _LONGEST_SECONDS:
        yield _found(settings, name, f"is in minutes, so a hang lasts {duration(seconds)} before any error.", "30")
    if (exponent := settings.number("NCCL_IB_TIMEOUT")) is not None and not 0 < exponent < 32:
        yield _found(settings, "NCCL_IB_TIMEOUT", "means no limit: a dead InfiniBand link raises no error.", "22")


def _losing_evidence(machine: Machine) -> Iterator[Check]:
    settings = machine.settings
    release = _release(machine) if machine.gpus.cards else None
    names = [_BUFFER] if release and release < (2, 8) else ["TORCH_FR_BUFFER_SIZE", _BUFFER]
    name, entries = _of_torch(settings, *names)
    if not name and release and release < (2, 11):
        summary = f"torch {release[0]}.{release[1]} records no collectives unless {_BUFFER} is set. {_NO_RECORD}"
        lines = (f"export {_BUFFER}=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1",)
        yield Check("warn", summary, remedies=[Remedy("Turn the Flight Recorder on before the job starts.", lines)])
    if entries == "0":
        yield _found(settings, name, f"turns recording off. {_NO_RECORD}", "2000")
    name, dumps = _of_torch(settings, "TORCH_NCCL_DUMP_ON_TIMEOUT")
    if dumps in _OFF:
        yield _found(settings, name, f"turns dumps off. {_NO_RECORD}", "1")


def _release(machine: Machine) -> tuple[int, int] | None:
    found = re.search(rb"__version__ = ['\"](\d+)\.(\d+)", machine.torch_file("version.py") or b"")
    return (int(found[1]), int(found[2])) if found else None
