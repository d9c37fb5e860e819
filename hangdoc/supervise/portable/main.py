"""What the one file does: the look of `hangdoc dump`, without the report."""

from __future__ import annotations

import argparse
import atexit
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hangdoc import __version__
from hangdoc.collect.discovery import access, servers
from hangdoc.collect.discovery.target import find_job
from hangdoc.collect.stacks import pyspy
from hangdoc.collect.system import procfs
from hangdoc.errors import CannotLook
from hangdoc.evidence import fileformat
from hangdoc.report.printable import printable
from hangdoc.supervise import dump
from hangdoc.supervise.portable import destination

_EXIT_CANNOT_LOOK = 2
_TRIAL_SECONDS = 10


def main(machine: str, py_spy: bytes) -> int:
    parser = argparse.ArgumentParser(description="Takes a snapshot of a live job, for `hangdoc analyze`.")
    parser.add_argument("pid", metavar="PID", type=int, nargs="?", help="As for `hangdoc dump`.")
    parser.add_argument("--all-ranks", action="store_true", help="Given one rank's PID, look at its whole job.")
    parser.add_argument("--also", metavar="PID", type=int, action="append", help="A server that the job waits for.")
    parser.add_argument("--save", metavar="FILE", default="-", help="Where to write it. Default: standard output.")
    parser.add_argument("--version", action="version", version=f"hangdoc {__version__}")
    given = parser.parse_args()
    access.run_as(shlex.join([sys.executable, *sys.argv]) + " < THIS_FILE" * (sys.argv[0] == "-"))
    # We count against the job's own memory limit. If that is reached, the kernel is to end us and not a rank.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        destination.check(given.save, "Add --save hang.json, or pipe it into `hangdoc analyze -`.")
        pyspy.use(_runnable(machine, py_spy))
        servers.name(given.also or [], given.pid)
        snapshot = dump.dump(find_job(given.pid, given.all_ranks), for_a_reader_outside=True)
        destination.write(given.save, fileformat.encode(snapshot))
    except CannotLook as error:
        lent = ["In place of `hangdoc dump`, give this file the same arguments."] * ("hangdoc dump" in error.remedy)
        _tell(f"hangdoc: {error.cause}", *error.remedy.split("\n"), *lent)
        return _EXIT_CANNOT_LOOK
    except Exception as error:
        if os.environ.get("HANGDOC_DEBUG"):
            raise
        _tell(
            f"hangdoc: A fault in hangdoc itself ({type(error).__name__}: {error}).",
            "The job was not touched. Please report it, with the traceback that HANGDOC_DEBUG=1 gives.",
        )
        return _EXIT_CANNOT_LOOK
    if given.save != "-":
        _tell(f"Saved. Copy it to where hangdoc is, and run: hangdoc analyze {os.path.basename(given.save)}")
    return 0


def _tell(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", file=sys.stderr)


def _runnable(machine: str, py_spy: bytes) -> str:
    for path in _copies(py_spy) if machine == platform.machine() else ():
        with suppress(OSError, subprocess.SubprocessError):
            subprocess.run([path, "--version"], capture_output=True, check=True, timeout=_TRIAL_SECONDS)
            return path
    if installed := shutil.which("py-spy"):
        return installed
    if machine != platform.machine():
        raise CannotLook(
            f"This file has py-spy for {machine}, and this machine is {platform.machine()}.",
            f"Run `hangdoc portable` on a Linux machine that is {platform.machine()}.",
        )
    raise CannotLook(
        "The py-spy in this file does not run here, from memory or from the temporary folder.",
        "Set TMPDIR to a folder that is writable and not mounted noexec, or put a py-spy on PATH.",
    )


def _copies(program: bytes) -> Iterator[str]:
    """In memory first: an image's folders are often read-only, or noexec."""
    with suppress(OSError, AttributeError):  # Python may have been built without memfd_create
        with open(os.memfd_create("py-spy"), "wb") as file:
            file.write(program)
            kept = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDONLY)
        yield f"/proc/{procfs.self_pid()}/fd/{kept}"
    with suppress(OSError):
        descriptor, path = tempfile.mkstemp(prefix="py-spy-")
        atexit.register(os.unlink, path)
        with open(descriptor, "wb") as file:
            file.write(program)
        os.chmod(path, 0o700)
        yield path
