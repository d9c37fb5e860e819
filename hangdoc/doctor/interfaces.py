"""This host's network interfaces, and those that NCCL would pick. Its rules are those of ncclFindInterfaces."""

from __future__ import annotations

import ipaddress
import re
import socket
from dataclasses import dataclass

import psutil

from hangdoc.doctor.settings import Settings

_FAMILIES = {"AF_INET": 4, "AF_INET6": 6}
_BY_DEFAULT = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")
# The bridges of Docker, Podman, libvirt, LXD and Kubernetes, and the host's ends of their containers' links.
_FOR_GUESTS = re.compile(r"(docker|virbr|lxdbr|lxcbr|podman|cni-podman|cni)\d+|br-[0-9a-f]{12}|(veth|cali)[0-9a-f]{7,}")
# Service addresses of Kubernetes, and the USB link to a server's management board.
_NOT_TO_PEERS = re.compile(r"docker_gwbridge|kube-ipvs0|nodelocaldns|idrac|bmc_redfish\d*")

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


@dataclass(frozen=True)
class Interface:
    name: str
    address: Address

    @property
    def leads_out(self) -> bool:
        """To other hosts, as far as its name and address tell."""
        by_name = _FOR_GUESTS.fullmatch(self.name) or _NOT_TO_PEERS.fullmatch(self.name)
        return not (by_name or self.address.is_loopback or self.address.is_link_local)

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"


def address(text: str) -> Address:
    return ipaddress.ip_address(text.partition("%")[0])


def running() -> list[Interface]:
    """One entry for each address. IPv4 comes first, as from getifaddrs."""
    links = psutil.net_if_stats()
    found = [
        Interface(name, address(entry.address))
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
        and ((link := links.get(name) or links.get(name.partition(":")[0])) is None or link.isup)
    ]
    return sorted(found, key=lambda interface: interface.address.version)


def of_nccl(interfaces: list[Interface], settings: Settings) -> list[Interface]:
    """The ranks find each other over the first. Without InfiniBand, their data may take any."""
    version = _FAMILIES.get(settings.get("NCCL_SOCKET_FAMILY") or "")
    usable = [each for each in interfaces if version in (None, each.address.version) and str(each.address) != "::1"]
    wanted = settings.get("NCCL_SOCKET_IFNAME") or ""
    patterns = [wanted] if len(wanted) > 1 else _BY_DEFAULT
    return next(filter(None, (_matching(usable, pattern) for pattern in patterns)), [])


def _matching(interfaces: list[Interface], pattern: str) -> list[Interface]:
    excludes, pattern = pattern.startswith("^"), pattern.removeprefix("^")
    is_exact, pattern = pattern.startswith("="), pattern.removeprefix("=")
    names = tuple(filter(None, (entry.partition(":")[0] for entry in pattern.split(","))))
    found: dict[str, Interface] = {}
    for each in interfaces:
        if (not names or (each.name in names if is_exact else each.name.startswith(names))) != excludes:
            found.setdefault(each.name, each)
    return list(found.values())
