"""How a process was started, as far as a message may repeat it."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass
from itertools import dropwhile, groupby, takewhile

from hangdoc.collect.discovery.table import Process, lineage
from hangdoc.collect.system import procfs
from hangdoc.evidence import redaction

_LEFT_OUT = "..."
_SIZE_OPTION = re.compile(
    r"(-n|-np|--nproc.per.node|--nnodes|--node.rank|--num.(gpus|nodes|processes|machines))(=\d+)?"
)


@dataclass(frozen=True)
class Origin:
    command: str
    handle: int  # a PID that names the whole job
    under_hangdoc: bool
    is_a_launcher: bool = False  # of the handle


def origin(pid: int) -> Origin:
    upwards = lineage(pid)
    under_hangdoc = any(process.program == "hangdoc" for process in upwards)
    above = dropwhile(lambda process: not process.is_launcher, upwards)
    launchers = list(takewhile(lambda process: process.is_launcher, above))
    if not launchers:
        return Origin("COMMAND", upwards[0].stat.parent if upwards else pid, under_hangdoc)
    return Origin(_command(launchers[-1], upwards[0].program), launchers[-1].pid, under_hangdoc, True)


def _command(launcher: Process, script: str) -> str:
    arguments = procfs.arguments(launcher.pid)
    names = [os.path.basename(argument) for argument in arguments]
    if launcher.program not in names:
        return "COMMAND"
    start = names.index(launcher.program)
    head = ["python", "-m"] if start and arguments[start - 1] == "-m" else []
    return " ".join([*head, launcher.program, *allowed(arguments[start + 1 :], script)])


def allowed(arguments: list[str], script: str) -> list[str]:
    """The job's size and its script. Any other argument may be a secret, and so may all that follow the script."""
    kept: list[str] = []
    for position, argument in enumerate(arguments):
        if os.path.basename(argument) == script:
            kept += [shlex.quote(redaction.path(argument)), *[_LEFT_OUT] * (position + 1 < len(arguments))]
            break
        option = _SIZE_OPTION.fullmatch(kept[-1]) if kept else None
        is_a_size = option and "=" not in option[0] and argument.isdecimal()
        is_known = _SIZE_OPTION.fullmatch(argument) or argument in ("launch", "--standalone")
        kept.append(argument if is_a_size or is_known else _LEFT_OUT)
    return [word for word, _ in groupby(kept)]
