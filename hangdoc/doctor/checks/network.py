"""The interface that ranks would use, and the host's name. Most faults here show only in a job of several hosts."""

from __future__ import annotations

import shlex
import socket
import time

from hangdoc.collect.system import deadline
from hangdoc.doctor import interfaces
from hangdoc.doctor.interfaces import Address, Interface
from hangdoc.doctor.machine import Machine
from hangdoc.doctor.result import Check, Remedy, Status, some, together

_NCCL, _GLOO = "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"
_LOOKUP_SECONDS = 6.0
_SLOW_SECONDS = 3.0
_ACROSS_HOSTS = "A job on this host alone is fine. One of several hosts hangs or fails at its start."


def name_an_interface(variable: str, here: list[Interface]) -> Remedy:
    if not (outward := list(dict.fromkeys(each.name for each in here if each.leads_out))):
        return Remedy("No interface leads to other hosts. To reach them, a container needs `--network host`.")
    # Without "=", NCCL takes eth1 for eth10 too.
    value = f"={outward[0]}" if variable == _NCCL else outward[0]
    among = f" Those here are {some(outward)}." * (len(outward) > 1)
    quoted = f"'{value}'" if shlex.quote(value) == value != outward[0] else shlex.quote(value)
    exact = " The second = asks NCCL for exactly that name." * (variable == _NCCL)
    return Remedy(f"Name the interface that reaches the other hosts.{among}{exact}", (f"export {variable}={quoted}",))


def _across_hosts(machine: Machine) -> Status:
    return "fail" if machine.settings.spans_hosts else "warn"


def interface(machine: Machine) -> Check:
    here = interfaces.running()
    return together([_of_nccl(machine, here), *_of_gloo(machine, here)])


def _of_nccl(machine: Machine, here: list[Interface]) -> Check:
    settings, remedy = machine.settings, name_an_interface(_NCCL, here)
    given = " and ".join(settings.told(name) for name in (_NCCL, "NCCL_SOCKET_FAMILY") if settings.get(name))
    if not (chosen := interfaces.of_nccl(here, settings)):
        cause = f"No interface that is up matches {given}" if given else "No interface is up"
        return Check("fail", f"{cause}, so NCCL cannot start.", remedies=[remedy])
    summary = f"{f'With {given}, ' if given else ''}NCCL would use {chosen[0]}"
    if not chosen[0].leads_out:
        return Check(_across_hosts(machine), f"{summary}, which leads to no other host.", [_ACROSS_HOSTS], [remedy])
    inward = [each.name for each in chosen if not each.leads_out]
    if not inward or machine.rdma_cards:
        return Check("ok", f"{summary}.")
    detail = f"It may also send data over {some(inward)}, which other hosts cannot reach."
    if settings.spans_hosts:
        return Check("warn", f"{summary}.", [detail], [remedy])
    return Check("ok", f"{summary}.", [f"{detail} For a job of several hosts, set {_NCCL}."])


def _of_gloo(machine: Machine, here: list[Interface]) -> list[Check]:
    """Without the variable, gloo goes by the host's name."""
    if len(wanted := machine.settings.environment.get(_GLOO, "")) < 2:
        return []
    given, remedy = machine.settings.told(_GLOO), name_an_interface(_GLOO, here)
    named = [next((each for each in here if each.name == name), None) for name in filter(None, wanted.split(","))]
    if not named or None in named:
        detail = "Unlike NCCL, gloo takes only whole names."
        return [Check("fail", f"{given} names an interface that is not up here.", [detail], [remedy])]
    if inward := [each for each in named if each and not each.leads_out]:
        summary = f"With {given}, gloo would use {inward[0]}, which leads to no other host."
        return [Check(_across_hosts(machine), summary, [_ACROSS_HOSTS], [remedy])]
    return [Check("ok", f"With {given}, gloo would use {named[0]}.")]


def host_name(machine: Machine) -> Check:
    name, here, start = socket.gethostname(), interfaces.running(), time.monotonic()
    found = deadline.within(_LOOKUP_SECONDS, lambda: _resolved(name))
    own = next((str(each.address) for each in here if each.leads_out), "127.0.0.1")
    entry = Remedy("Give the name this host's address, in DNS or as its only line in /etc/hosts.", (f"{own} {name}",))
    if found is None or time.monotonic() - start > _SLOW_SECONDS:
        detail = "Each rank waits as long, several times, when it joins."
        return Check("warn", f"Looking up {name} takes over {_SLOW_SECONDS:.0f} s.", [detail], [entry])
    # gloo takes the first address that it can bind, and else loopback.
    ours = [
        each
        for address in found
        for each in here
        if each.address == address or (address.is_loopback and each.address.is_loopback)
    ]
    has_its_own = len(machine.settings.environment.get(_GLOO, "")) > 1
    if not ours:
        what = f"resolves to {found[0]}, which is not an address here" if found else "does not resolve"
        detail = "torchrun may tell the ranks to meet at this name, and gloo falls back on loopback."
        return Check("warn" if has_its_own else _across_hosts(machine), f"{name} {what}.", [detail], [entry])
    first = next(address for address in found if address.is_loopback or address == ours[0].address)
    summary = f"{name} resolves to {first}"
    if ours[0].leads_out or has_its_own:
        return Check("ok", f"{summary}.")
    if not machine.settings.spans_hosts:  # Debian and Ubuntu are installed so
        return Check("ok", f"{summary}, which will do for one host.", [f"For gloo across hosts, set {_GLOO}."])
    detail = "gloo gives that address to the ranks of other hosts, which then cannot connect. NCCL does not."
    remedies = [name_an_interface(_GLOO, here)] + [entry] * any(each.leads_out for each in here)
    return Check("warn", f"{summary}, which no other host can reach.", [detail], remedies)


def _resolved(name: str) -> list[Address]:
    try:
        answers = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        return []
    return [interfaces.address(str(answer[4][0])) for answer in answers]
