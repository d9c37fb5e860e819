"""Parses the command line and calls. Everything else is imported late, which keeps --help quick."""

import math
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from hangdoc import __version__
from hangdoc.errors import EXIT_CANNOT_LOOK, CannotLook, is_debugging, own_fault, without_arguments

if TYPE_CHECKING:
    from hangdoc.supervise.cluster.host_options import HostOptions

_SUGGEST_COMMANDS = {"dump", "watch", "analyze", "doctor", "demo"}
_EXIT_BEFORE_THE_JOB = 125
_HOST_SECONDS = 20.0


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """The parser quotes the argument that it refuses, which may be the job's command in the wrong place."""
        from hangdoc.supervise.search_path import undo_uvx

        undo_uvx()
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(message := getattr(error, "message", None), str):
                from hangdoc.report.printable import printable

                message = re.sub(r"(extra argument\S* \(\S+) .*", r"\1 …)", without_arguments(message))
                vars(error)["message"] = printable(message)
            raise


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they would print locals
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 no hang seen, 2 could not look, 3 hung.",
)


def _seconds(help: str, metavar: str = "SECONDS") -> Any:
    def check(option: typer.CallbackParam, seconds: float | None) -> float | None:
        if seconds is not None and not 0 < seconds < math.inf:
            raise CannotLook(f"{option.opts[0]} {seconds:g} is not a time.", "Give a number of seconds above 0.")
        return seconds

    return typer.Option(metavar=metavar, help=help, callback=check)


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
    typer.Option(
        "--report",
        metavar="FILE",
        help="Also write the report: .html, .md, .json, .xml (JUnit) or .txt; or the first fix: .patch. Repeatable.",
    ),
]
Save = Annotated[Path | None, typer.Option("--save", metavar="FILE", help="Keep the evidence for `hangdoc analyze`.")]
Stall = Annotated[
    float | None,
    _seconds(
        "Time without progress that counts as a hang where none can be proven. "
        "Default: 10 minutes; more after long pauses, less before the job's own timeout."
    ),
]
OnHang = Annotated[
    str | None,
    typer.Option(metavar="COMMAND", help="A shell command to run on a hang, with the report on its standard input."),
]
Also = Annotated[
    list[int] | None,
    typer.Option(
        min=1, metavar="PID", help="A server that the job waits for. Its work counts as progress. Repeatable."
    ),
]
Hosts = Annotated[
    list[str] | None, typer.Option("--hosts", metavar="NAMES", help="The job's hosts, such as node[01-16], by ssh.")
]
Hostfile = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="The hosts, from DeepSpeed's, MPI's or a plain list. - is standard input."),
]
Slurm = Annotated[str | None, typer.Option(metavar="JOBID", help="The nodes of this Slurm job, by srun.")]
Via = Annotated[
    str | None, typer.Option(metavar="COMMAND", help="Reach each host by this, such as 'kubectl exec -i {host} --'.")
]
RemoteCommand = Annotated[
    str | None,
    typer.Option(metavar="COMMAND", help="hangdoc on those hosts. Default: the same path as here, or else on PATH."),
]
HostTimeout = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="How long after the others a host may answer. Default: 20.")
]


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
            "hangdoc can look at live jobs only on Linux.", "`hangdoc analyze` reads logs and snapshots anywhere."
        )


def _name_servers(also: list[int] | None, job: int | None = None, far: "HostOptions | None" = None) -> None:
    if also and far:
        raise CannotLook(
            "--also names a process of this host only.", "Leave it out: each host follows its own sockets."
        )
    if also:
        from hangdoc.collect.discovery import servers

        servers.name(also, job)


def _host_options(
    hosts: list[str] | None,
    hostfile: str | None,
    slurm: str | None,
    via: str | None,
    remote_command: str | None,
    seconds: float | None,
) -> "HostOptions | None":
    if not hosts and hostfile is slurm is via is None:
        if remote_command is None and seconds is None:
            return None
        raise CannotLook("No other host is named.", "Add --hosts, --hostfile, --slurm or --via.")
    from hangdoc.supervise.cluster.host_options import HostOptions

    return HostOptions(hosts or [], hostfile, slurm, via, remote_command, _HOST_SECONDS if seconds is None else seconds)


@app.command()
def dump(
    pid: Pid = None,
    all_ranks: Annotated[
        bool, typer.Option("--all-ranks", help="Given one rank's PID, look at its whole job.")
    ] = False,
    seconds: Annotated[float | None, _seconds("Look for N seconds. 20 find a rank that is 30% slower.", "N")] = None,
    no_agent: Annotated[bool, typer.Option("--no-agent", help="Ask nothing of the job's agents.")] = False,
    also: Also = None,
    hosts: Hosts = None,
    hostfile: Hostfile = None,
    slurm: Slurm = None,
    via: Via = None,
    remote_command: RemoteCommand = None,
    host_timeout: HostTimeout = None,
    json: Json = False,
    verbose: Verbose = False,
    report: Reports = None,
    save: Save = None,
) -> None:
    """Look at a live job for a few seconds, and report."""
    _require_linux()
    from hangdoc.collect.discovery.target import find_job
    from hangdoc.collect.system import agents
    from hangdoc.supervise.dump import dump as dump_job
    from hangdoc.supervise.output.delivery import Output

    output = Output(json, verbose, report or [], save, for_ci=True)
    far = _host_options(hosts, hostfile, slurm, via, remote_command, host_timeout)
    _name_servers(also, pid, far)
    if far:
        from hangdoc.supervise.cluster.commands import dump as dump_hosts

        raise typer.Exit(output.deliver(dump_hosts(far, pid, not no_agent, seconds or 0.0)))
    if no_agent:
        agents.ask_no_agent()
    raise typer.Exit(output.deliver(dump_job(find_job(pid, all_ranks), seconds=seconds or 0.0)))


@app.command()
def watch(
    pid: Pid = None,
    stall: Stall = None,
    kill: Annotated[bool, typer.Option("--kill", help="End the job if it is hung, after the report.")] = False,
    on_hang: OnHang = None,
    all_ranks: Annotated[
        bool, typer.Option("--all-ranks", help="As for dump; watch always follows the whole job.")
    ] = False,
    also: Also = None,
    hosts: Hosts = None,
    hostfile: Hostfile = None,
    slurm: Slurm = None,
    via: Via = None,
    remote_command: RemoteCommand = None,
    host_timeout: HostTimeout = None,
    json: Json = False,
    verbose: Verbose = False,
    report: Reports = None,
    save: Save = None,
) -> None:
    """Watch a job until it ends or hangs."""
    _require_linux()
    from hangdoc.supervise.ending.on_hang import Hook
    from hangdoc.supervise.ending.policy import Policy
    from hangdoc.supervise.output.delivery import Output
    from hangdoc.supervise.watch.command import watch as watch_job

    output = Output(json, verbose, report or [], save, for_ci=True)
    policy = Policy(stall, kill, None if on_hang is None else Hook(on_hang), output)
    far = _host_options(hosts, hostfile, slurm, via, remote_command, host_timeout)
    _name_servers(also, pid, far)
    if far:
        from hangdoc.supervise.cluster.commands import watch as watch_hosts

        raise typer.Exit(watch_hosts(far, pid, policy))
    raise typer.Exit(watch_job(pid, policy))


@app.command(
    short_help="Run a job. If it hangs, report why and end it.",
    context_settings={"allow_interspersed_args": False},
    epilog="Exit status: the job's own; 124 if it hung or timed out; 125 if hangdoc failed before it started.",
)
def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What starts the job.")],
    stall: Stall = None,
    timeout: Annotated[float | None, _seconds("A hard limit: report, then end the job, hung or not.")] = None,
    no_kill: Annotated[bool, typer.Option("--no-kill", help="Report a hang, and leave the job running.")] = False,
    no_agent: Annotated[
        bool, typer.Option("--no-agent", help="Load no agent or recorder into the job. It then needs ptrace.")
    ] = False,
    also: Also = None,
    share: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="A folder that all nodes see. They then judge the job together."),
    ] = None,
    on_hang: OnHang = None,
    json: Annotated[bool, typer.Option("--json", hidden=True)] = False,
    verbose: Verbose = False,
    report: Reports = None,
    save: Save = None,
) -> None:
    """Run a job. If it hangs, report why, and end it once the hang is certain."""
    _require_linux()
    from hangdoc.supervise.ending.on_hang import Hook
    from hangdoc.supervise.output.delivery import Output
    from hangdoc.supervise.output.files import check_folder
    from hangdoc.supervise.output.streams import STDERR
    from hangdoc.supervise.run import protocol, supervisor

    if json:
        raise CannotLook("run has no --json, since its standard output is the job's.", "Use --report FILE.json.")
    output = Output(False, verbose, report or [], save, STDERR, for_ci=True)
    hook = None if on_hang is None else Hook(on_hang)
    _name_servers(also)
    if share:
        check_folder(share := share.absolute())
    supervisor.run(protocol.Settings(stall, not no_kill, hook, output, command, timeout, not no_agent, share))


@app.command(short_help="Write out the agent, for a job that another system starts.")
def agent(folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to write it. It is created.")]) -> None:
    """Write out the agent, for a job that another system starts, and print the variable that loads it."""
    from hangdoc.report.printable import printable
    from hangdoc.supervise import agent_folder
    from hangdoc.supervise.output.streams import STDOUT

    STDOUT.write(f"{printable(agent_folder.write(folder))}\n")


@app.command(short_help="Write one file that takes a snapshot in a container.")
def portable(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Where to write it. - is standard output.")],
) -> None:
    """Write one Python file that takes a snapshot for `analyze`, for a container without hangdoc."""
    if not sys.platform.startswith("linux"):
        raise CannotLook("The file must hold a py-spy for Linux, and this one is not.", "Make it on a Linux machine.")
    from hangdoc.supervise.portable import build, destination

    destination.check(file, "Give a file's name, or pipe it into `python3 -` in the container.")
    destination.write(file, build.build())


@app.command(short_help="Diagnose from logs, pasted stacks, dumps or snapshots.")
def analyze(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Files of one job, folders of them, or - for standard input.")
    ],
    json: Json = False,
    verbose: Verbose = False,
    report: Reports = None,
) -> None:
    """Diagnose from logs, pasted stacks, Flight Recorder dumps or saved snapshots."""
    from hangdoc.supervise.analyze import load
    from hangdoc.supervise.output.delivery import Output

    output = Output(json, verbose, report or [], for_ci=True, inputs=files)
    raise typer.Exit(output.deliver(load(files, report or [])))


@app.command(
    short_help="Check this machine for what is known to hang jobs.",
    epilog="Exit status: 1 if a check fails, 2 if the probe decided nothing, and otherwise 0.",
)
def doctor(
    probe: Annotated[
        bool, typer.Option("--probe", help="Also run a small all-reduce on the idle GPUs, to find a broken transport.")
    ] = False,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="The job's Python. Default: the first active one that has torch.")
    ] = None,
    probe_timeout: Annotated[float | None, _seconds("How long the all-reduce may stand still. Default: 30.")] = None,
    even_if_busy: Annotated[
        bool, typer.Option("--even-if-busy", help="Probe GPUs that are in use too. That can crash a job on them.")
    ] = False,
    json: Json = False,
) -> None:
    """Check that jobs here can be read, and look for what is known to hang them."""
    _require_linux()
    if not probe and (even_if_busy or probe_timeout):
        raise CannotLook("--probe-timeout and --even-if-busy are for the probe.", "Add --probe.")
    from hangdoc.doctor.run import run_doctor

    raise typer.Exit(run_doctor(python, json, probe, probe_timeout, even_if_busy))


@app.command()
def explain(
    signature: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="A finding's id, such as uneven-steps. Leave out to list them.")
    ] = None,
) -> None:
    """Explain a kind of hang and its fixes, or list the kinds."""
    from hangdoc.explain.terminal import render_for
    from hangdoc.supervise.output.streams import STDOUT

    STDOUT.write(render_for(STDOUT.file, signature))
    STDOUT.drain()
    if STDOUT.error and not isinstance(STDOUT.error, BrokenPipeError):  # `head` or a pager has seen enough
        raise CannotLook(f"Cannot write to standard output: {STDOUT.error.strerror}.", "Send it somewhere else.")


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
    from hangdoc.supervise.output.delivery import Output

    output = Output(json, verbose, report or [], save, offers_a_patch=False)
    raise typer.Exit(run_demo(real, python or sys.executable, output))


def main() -> None:
    try:
        status = _call()
        if _SUGGEST_COMMANDS.intersection(sys.argv[1:2]) and os.isatty(2):
            from hangdoc.supervise.search_path import advise

            advise()
    finally:
        if streams := sys.modules.get("hangdoc.supervise.output.streams"):
            streams.STDOUT.drain()
            streams.STDERR.drain()
    # Under `run`, 2 would pass for the job's own status. Once the job has started, `run` does not come back here.
    sys.exit(_EXIT_BEFORE_THE_JOB if status == EXIT_CANNOT_LOOK and sys.argv[1:2] == ["run"] else status)


def _call() -> int | str | None:
    try:
        app(prog_name="hangdoc")
    except SystemExit as ending:
        return ending.code
    except Exception as error:
        from hangdoc.supervise.output.streams import complain

        if is_debugging():
            raise
        fault = CannotLook(
            f"{own_fault(error, without_arguments(str(error)))}.",
            "The job was not touched. Please report it, with the traceback that HANGDOC_DEBUG=1 gives.",
        )
        complain(error if isinstance(error, CannotLook) else fault)
    return EXIT_CANNOT_LOOK
