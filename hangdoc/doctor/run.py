"""Makes the checks, and the probe if it is asked for, and prints what they found."""

from __future__ import annotations

import os
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from hangdoc.doctor import gpus, python, report, settings
from hangdoc.doctor.checks import attach, build_locks, bus, limits, network, peer_to_peer, variables
from hangdoc.doctor.machine import Machine
from hangdoc.doctor.probe.run import SECONDS, Probe, probe
from hangdoc.doctor.result import Check, Remedy
from hangdoc.errors import CannotLook
from hangdoc.supervise.output.streams import STDOUT, tell

_EXIT_FAILED, _EXIT_UNDECIDED = 1, 2

CHECKS: dict[str, Callable[[Machine], Check]] = {
    "peer-to-peer": peer_to_peer.check,
    "iommu": bus.iommu,
    "acs": bus.acs,
    "shared-memory": limits.shared_memory,
    "locked-memory": limits.locked_memory,
    "open-files": limits.open_files,
    "interface": network.interface,
    "host-name": network.host_name,
    "build-locks": build_locks.check,
    "variables": variables.check,
}


def run_doctor(given: str | None, as_json: bool, probes: bool, seconds: float | None, even_if_busy: bool) -> int:
    job_python = None if given is None else python.named(given)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if that came ignored, no child could be waited for
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    reading = attach.check()
    environment, root = dict(os.environ), Path("/")
    machine = Machine(root, settings.read(environment, root), gpus.read(environment, root), job_python)
    found = report.Report(socket.gethostname(), machine.gpus.cards, reading, examine(machine))
    if probes:
        try:
            found.probe = probe(machine, seconds or SECONDS, even_if_busy, tell)
        except OSError as error:
            found.probe = Probe(Check("unknown", f"It could not be started: {error.strerror}."))
        _heed(found.probe, found.hanging, machine)
    found.notes = _notes(machine, found)

    STDOUT.write(report.as_json(found) if as_json else report.render_for(STDOUT.file, found))
    STDOUT.drain()
    if STDOUT.error and not isinstance(STDOUT.error, BrokenPipeError):
        raise CannotLook(f"Cannot write to standard output: {STDOUT.error.strerror}.", "Send it somewhere else.")
    if found.status == "fail":
        return _EXIT_FAILED
    return _EXIT_UNDECIDED if found.probe and found.probe.check.status == "unknown" else 0


def examine(machine: Machine) -> dict[str, Check]:
    found = {}
    for id, check in CHECKS.items():
        try:
            found[id] = check(machine)
        except OSError as error:  # a sandbox may refuse any call
            found[id] = Check("unknown", f"The system refused the look: {error.strerror or error}.")
    return found


def _heed(made: Probe, checks: dict[str, Check], machine: Machine) -> None:
    """Once the probe has run, advice to run it is stale. So is advice to avoid direct copies, if they worked."""
    stale: list[Remedy] = [peer_to_peer.PROBE]
    if made.attempts and made.attempts[0].outcome == "works" and len(made.gpus) == len(machine.gpus.cards):
        stale.append(peer_to_peer.avoid(machine))
    for check in checks.values():
        check.remedies = [remedy for remedy in check.remedies if remedy not in stale]


def _notes(machine: Machine, found: report.Report) -> list[str]:
    notes = []
    if os.geteuid() == 0 and "SUDO_USER" in machine.settings.environment:
        notes.append("Under sudo, the access, limits, variables and locks are root's. Run it as the job's user too.")
    if machine.gpus.is_a_guess:
        notes.append("All GPUs were checked: with unlike cards, it is not clear which CUDA_VISIBLE_DEVICES means.")
    advised = any(peer_to_peer.PROBE in check.remedies for check in found.checks.values())
    if machine.has_several_gpus and not found.probe and not advised:
        notes.append("No data was moved. `hangdoc doctor --probe` tries the GPUs for real.")
    return notes
