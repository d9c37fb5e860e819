"""Chooses where to probe, and tries one detour after another until the all-reduce works."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from hangdoc.doctor import gpus, python
from hangdoc.doctor.gpus import Card
from hangdoc.doctor.machine import Machine
from hangdoc.doctor.probe import attempt, detours, verdict
from hangdoc.doctor.probe.attempt import Attempt, Backend, Setup
from hangdoc.doctor.result import Check, Remedy, some
from hangdoc.evidence.ranges import fold

SECONDS = 30.0
_CPU_RANKS = 2
_SETTLING_POLLS, _POLL_SECONDS = 20, 0.25
_FREE_THEM = Remedy(
    "End the job on them first. If what runs there is no job and may crash, such as a desktop:",
    ("hangdoc doctor --probe --even-if-busy",),
)


@dataclass
class Probe:
    check: Check
    python: str | None = None
    backend: Backend | None = None
    gpus: list[int] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)


def probe(machine: Machine, seconds: float, even_if_busy: bool, tell: Callable[[str], None]) -> Probe:
    environment = machine.settings.environment
    if (found := machine.job_python) is None:
        remedy = Remedy(
            "Activate the job's environment, or name its Python.", ("hangdoc doctor --probe --python PATH",)
        )
        tried = some(python.candidates(machine.python, environment))
        return Probe(Check("unknown", f"Found no torch in {tried}.", remedies=[remedy]))
    if refusal := _refusal(machine):
        return Probe(refusal, found.program)
    cards = machine.gpus.cards if machine.has_several_gpus else []
    busy = {} if even_if_busy or not cards else gpus.in_use(cards)
    cards = [card for card in cards if card not in busy]
    if busy and len(cards) < 2:
        return Probe(Check("unknown", "Fewer than two GPUs are idle.", [_busy(busy)], [_FREE_THEM]), found.program)

    backend: Backend = "nccl" if cards else "gloo"
    # By UUID, so that CUDA's own numbering cannot lead to a card that is in use.
    given = {**environment, "CUDA_VISIBLE_DEVICES": ",".join(card.uuid for card in cards)}
    setup = Setup(found.program, backend, len(cards) or _CPU_RANKS, given, seconds)
    where = f"NCCL on GPUs {fold(card.index for card in cards)}" if cards else "gloo on the CPU"
    tell(f"Probing {where}, with {found.program}")
    attempts, detour, stopped = _try_in_turn(machine, setup, [] if even_if_busy else cards, tell)
    check, broken = verdict.judge(attempts, detour, seconds, stopped)
    version = f"torch {attempts[0].torch} of " if attempts[0].torch else ""
    check.details.append(f"That was {where}, with {version}{found.program}.")
    if busy:
        check.details.append(f"{_busy(busy)} Those were left alone, and are not checked.")
    if not cards:
        check.details.append("NCCL was not tried: that takes two NVIDIA GPUs.")
    return Probe(check, found.program, backend, [card.index for card in cards], broken, attempts)


def _refusal(machine: Machine) -> Check | None:
    if machine.gpus.unknown:
        return Check("unknown", "It cannot be told which GPUs are idle.", [machine.gpus.unknown])
    if machine.gpus.is_a_guess:
        remedy = Remedy("Have CUDA count them as nvidia-smi does.", ("export CUDA_DEVICE_ORDER=PCI_BUS_ID",))
        return Check(
            "unknown", "The GPUs are unlike, so it is not clear which CUDA_VISIBLE_DEVICES means.", [], [remedy]
        )
    if machine.has_several_gpus and "NCCL_COMM_ID" in machine.settings.from_files:
        file = machine.settings.from_files["NCCL_COMM_ID"][1]
        return Check("unknown", f"NCCL_COMM_ID in {file} would lead the probe to a job's own address.")
    return None


def _busy(busy: dict[Card, str]) -> str:
    return f"In use: {some(f'GPU {card.index} ({sign})' for card, sign in busy.items())}."


def _try_in_turn(
    machine: Machine, setup: Setup, must_be_idle: list[Card], tell: Callable[[str], None]
) -> tuple[list[Attempt], detours.Detour | None, str]:
    # Said first: a broken bus can take the whole machine down, and these lines are then all that is left.
    tell("Trying it as configured.")
    if setup.backend == "nccl" and not machine.settings.peer_to_peer_limit:
        tell("If the machine freezes now, suspect peer-to-peer. After the reboot, try:")
        tell("  NCCL_P2P_DISABLE=1 hangdoc doctor --probe")
    attempts, last = [attempt.run(setup, "as configured", {})], None
    for detour in detours.worth_trying(setup.backend, machine.settings):
        if attempts[-1].outcome in ("works", "not-started") or attempts[-1].unkillable:
            break
        if busy := _still_in_use(must_be_idle):
            return attempts, last, f"{_busy(busy)} So no more was tried."
        tell(f"Trying it with {detour.name}.")
        attempts.append(attempt.run(setup, f"with {detour.name}", detour.variables))
        last = detour
    return attempts, last, ""


def _still_in_use(cards: list[Card]) -> dict[Card, str]:
    """A job may have started meanwhile. The load of our own ranks takes a moment to fade."""
    for _ in range(_SETTLING_POLLS):
        if not cards or not (busy := gpus.in_use(cards)):
            return {}
        if gpus.NO_ANSWER in busy.values():
            break
        time.sleep(_POLL_SECONDS)
    return busy
