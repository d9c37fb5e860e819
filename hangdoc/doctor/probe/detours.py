"""The ways around a broken transport, in the order in which they are tried, and what it means if one works."""

from __future__ import annotations

from dataclasses import dataclass

from hangdoc.doctor.checks.limits import ENLARGE_SHM
from hangdoc.doctor.probe.attempt import Backend
from hangdoc.doctor.result import Remedy
from hangdoc.doctor.settings import Settings


@dataclass(frozen=True)
class Detour:
    name: str
    variables: dict[str, str]
    broken: tuple[str, ...]
    finding: str
    cost: str
    lasting: tuple[Remedy, ...]


# As NCCL's log names them.
LOGGED_AS = {"peer-to-peer": "P2P", "shared-memory": "SHM"}

_MEND_THE_BUS = Remedy(
    "For a lasting fix, see `iommu` and `acs` above, and upgrade the driver. With NVLink, try NCCL_P2P_LEVEL=NVL, "
    "which keeps it: set that and probe again."
)
_MEND_SHM = (Remedy("Or keep it in /dev/shm, and probe again.", ("export NCCL_CUMEM_HOST_ENABLE=0",)), ENLARGE_SHM)
_MEND_THE_LINK = Remedy("For a lasting fix, look for a firewall rule or a route that drops this host's own traffic.")
_ONE_HOST = "a job can then use this host only."

_DETOURS: dict[Backend, tuple[Detour, ...]] = {
    "nccl": (
        Detour(
            "peer-to-peer off",
            {"NCCL_P2P_DISABLE": "1"},
            ("peer-to-peer",),
            "Peer-to-peer copies between the GPUs are broken.",
            "data goes through host memory, even between GPUs that have NVLink.",
            (_MEND_THE_BUS,),
        ),
        Detour(
            "shared memory off",
            {"NCCL_SHM_DISABLE": "1"},
            ("shared-memory",),
            "NCCL's way through shared memory is broken.",
            "GPUs without peer-to-peer talk through the network stack.",
            _MEND_SHM,
        ),
        Detour(
            "both off",
            {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"},
            ("peer-to-peer", "shared-memory"),
            "Both peer-to-peer copies and the way through shared memory are broken.",
            "all data goes through the network stack, which is the slowest way.",
            (_MEND_THE_BUS, *_MEND_SHM),
        ),
        Detour(
            "loopback only",
            {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"},
            ("network",),
            "The interface or network card that NCCL picks does not work.",
            _ONE_HOST,
            (Remedy("For several hosts, see `interface` above, and `ibstat`."), _MEND_THE_LINK),
        ),
    ),
    "gloo": (
        Detour(
            "loopback only",
            {"GLOO_SOCKET_IFNAME": "lo"},
            ("network",),
            "The interface that gloo picks does not work.",
            _ONE_HOST,
            (Remedy("For several hosts, see `interface` and `host-name` above."), _MEND_THE_LINK),
        ),
    ),
}


def worth_trying(backend: Backend, settings: Settings) -> list[Detour]:
    """Without those that the settings make the same as an earlier attempt."""
    found: list[Detour] = []
    tried: list[set[str]] = [set()]
    for detour in _DETOURS[backend]:
        if (changed := {name for name, value in detour.variables.items() if settings.get(name) != value}) not in tried:
            tried.append(changed)
            found.append(detour)
    return found
