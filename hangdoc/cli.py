"""Parses the command line and calls. Everything else is imported late, which keeps --help quick."""

import math
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from hangdoc import __version__
from hangdoc.errors import CannotLook

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they would print locals
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 no hang seen, 2 could not look, 3 hung.",
)

Pid = Annotated[
    int | None,
    typer.Argument(
        min=1, metavar="[PID]", help="The job's launcher, a shell above it, or a rank. Leave out if there is one job."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the report as one JSON object.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show all the evidence and the whole stacks.")]
Reports = Annotated[
    list[Path] | None,
    typer.Option("--report", metavar="FILE", help="Also write the report: .json or .txt. Repeatable."),
]
Save = Annotated[Path | None, typer.Option("--save", metavar="FILE", help="Keep the evidence for `hangdoc analyze`.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"hangdoc {__version__}")
        raise typer.Exit


@app.callback()
def hangdoc(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Tells you why your distributed training job hangs. Start with: hangdoc dump --all-ranks"""


def _require_linux() -> None:
    if not sys.platform.startswith("linux"):
        raise CannotLook(
            "hangdoc can look at live jobs only on Linux.", "`hangdoc analyze` reads a saved snapshot anywhere."
        )


@app.command()
def dump(
    pid: Pid = None,
    all_ranks: Annotated[
        bool, typer.Option("--all-ranks", help="Given one rank's PID, look at its whole job.")
    ] = False,
    json: Json = False,
    verbose: Verbose = False,
    report: Reports = None,
    save: Save = None,
) -> None:
    """Look at a live job for a few seconds, and report."""
    _require_linux()
    from hangdoc.collect.discovery.target import find_job
    from hangdoc.supervise.look import look
    from hangdoc.supervise.output import Output

    output = Output(json, verbose, report or [], save)
    raise typer.Exit(output.deliver(look(find_job(pid, all_ranks))))


@app.command()
def watch(
    pid: Pid = None,
    stall: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="Time without progress that counts as a hang where none can be proven. "
            "Default: 10 minutes, or three times the job's longest pause.",
        ),
    ] = None,
    all_ranks: Annotated[
        bool, typer.Option("--all-ranks", help="As for dump; watch always follows the whole job.")
    ] = False,
    json: Json = False,
    verbose: Verbose = False,
    report: Reports = None,
    save: Save = None,
) -> None:
    """Watch a job until it ends or hangs."""
    _require_linux()
    from hangdoc.diagnose.diagnosis import ended
    from hangdoc.supervise.output import Output, tell
    from hangdoc.supervise.watch import watch as watch_job

    if stall is not None and not 0 < stall < math.inf:
        raise CannotLook(f"--stall {stall:g} is not a time.", "Give a number of seconds above 0.")
    output = Output(json, verbose, report or [], save)
    hung = watch_job(pid, stall, tell)
    raise typer.Exit(output.deliver(hung) if hung else output.deliver_diagnosis(ended(stall), None))


@app.command()
def analyze(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE", help="A snapshot from --save, or - for standard input.")
    ],
    json: Json = False,
    verbose: Verbose = False,
    report: Reports = None,
) -> None:
    """Diagnose a saved snapshot, on any machine."""
    from hangdoc.supervise.files import load_snapshot
    from hangdoc.supervise.output import Output

    if len(files) > 1:
        raise CannotLook(f"Got {len(files)} files, and snapshots cannot be merged.", "Analyze them one at a time.")
    if any(path.resolve() == Path(files[0]).resolve() for path in report or []):
        raise CannotLook(f"--report would overwrite the snapshot {files[0]}.", "Give the report another name.")
    output = Output(json, verbose, report or [])
    raise typer.Exit(output.deliver(load_snapshot(files[0])))


@app.command()
def demo(
    real: Annotated[
        bool, typer.Option("--real", help="Run real DeepSpeed ZeRO-3 on the CPU. Needs torch and deepspeed.")
    ] = False,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="The Python to run the job with. Default: hangdoc's own.")
    ] = None,
    json: Json = False,
    verbose: Verbose = False,
    report: Reports = None,
    save: Save = None,
) -> None:
    """Start a small job that hangs, diagnose it, and clean up."""
    _require_linux()
    from hangdoc.demo.run import run_demo
    from hangdoc.supervise.output import Output

    raise typer.Exit(run_demo(real, python or sys.executable, Output(json, verbose, report or [], save)))


def main() -> None:
    try:
        app(prog_name="hangdoc")
    except Exception as error:
        from hangdoc.supervise.output import EXIT_CANNOT_LOOK, complain

        if os.environ.get("HANGDOC_DEBUG"):
            raise
        fault = CannotLook(
            f"A fault in hangdoc itself ({type(error).__name__}: {error}).",
            "The job was not touched. Please report it, with the traceback that HANGDOC_DEBUG=1 gives.",
        )
        complain(error if isinstance(error, CannotLook) else fault)
        sys.exit(EXIT_CANNOT_LOOK)
