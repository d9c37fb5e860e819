"""Why a host gave no answer, from what its command printed."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hangdoc import __version__
from hangdoc.collect.remote.framing import NO_INPUT
from hangdoc.collect.remote.routes import SUBCOMMAND, Route
from hangdoc.evidence.hosts import Gap, GapReason

_INSTALL = (
    "Install the same hangdoc on every host. If it is there under another path: --remote-command /path/to/hangdoc"
)
_LONGEST_QUOTE = 200
_NOT_FOUND, _SSH_FAILED = 127, 255
_KINDS: tuple[tuple[str, GapReason, str, str], ...] = (
    (
        r"Host key verification failed|REMOTE HOST IDENTIFICATION HAS CHANGED",
        "refused",
        "ssh does not know its host key, or the key has changed",
        "Log in to it once with ssh, and check its key. hangdoc leaves that check as you set it.",
    ),
    (
        r"Permission denied \(|Too many authentication|pam_slurm_adopt|Access denied",
        "refused",
        "it refused the login",
        "ssh must work there without a prompt: load your key with ssh-add. Under Slurm, use --slurm JOBID.",
    ),
    (r"Could not resolve hostname", "failed", "its name is not known", "Check the host names."),
    (r"Connection refused", "refused", "it refused the connection", "If it runs no sshd, use --slurm or --via."),
    (
        r"No route to host|Network is unreachable|Host is down|timed out|not responding"
        r"|Communication connection failure|[Nn]ode failure",
        "unreachable",
        "it cannot be reached",
        "",
    ),
)
_MISSING = re.compile(
    r"No module named '?hangdoc|(hangdoc|python[\d.]*)\W.*([Nn]o such file|[Nn]ot found)"
    r"|not found: .*hangdoc|bad interpreter"
)


def from_output(host: str, status: int, lines: Sequence[str], route: Route) -> Gap:
    """Of a command that ended before the collector spoke."""
    text = "\n".join(lines)
    if f"No such command '{SUBCOMMAND}'" in text:
        return Gap(host, "other-version", f"its hangdoc is older than this one, {__version__}", _INSTALL)
    if status == _NOT_FOUND or (status != _SSH_FAILED and _MISSING.search(text)):
        return Gap(host, "no-hangdoc", f"hangdoc was not found there, as {' or '.join(route.tried)}", _INSTALL)
    # A banner may say anything. It comes first, and ssh has a status for its own failures.
    for line in reversed(lines) if status == _SSH_FAILED or not route.is_ssh else ():
        for pattern, reason, detail, remedy in _KINDS:
            if re.search(pattern, line):
                return Gap(host, reason, detail, remedy)
    last = next((line.strip() for line in reversed(lines) if line.strip()), "")
    said = f": {last.replace(host, 'HOST')[:_LONGEST_QUOTE].rstrip('.')}" if last else ", and said nothing"
    return Gap(host, "failed", f"the command that reaches it ended with status {status}{said}")


def other_version(host: str, version: str) -> Gap:
    build = ", of another build" * (version == __version__)
    return Gap(host, "other-version", f"it has hangdoc {version}{build}, and this is {__version__}", _INSTALL)


def silent(host: str, seconds: float) -> Gap:
    remedy = f"If the hosts are only slow to answer: --host-timeout {3 * seconds:g}"
    return Gap(host, "silent", f"no answer within {seconds:g} s", remedy)


def lost(host: str, lines: Sequence[str]) -> Gap:
    if any(NO_INPUT.decode() in line for line in lines):
        remedy = "--via must pass its standard input on: give kubectl exec or docker exec -i, and ssh no -n."
        return Gap(host, "failed", "hangdoc got no standard input there", remedy)
    return Gap(host, "unreachable", "the connection to it ended")
