"""Runs the scenarios on real NCCL, and keeps what was seen: python -m tests.gpu FOLDER [NAME...]"""

import argparse
import json
import os
import sys
import tempfile
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tests import testbed
from tests.gpu import engines, tools
from tests.gpu.cases import CASES, grade
from tests.support import machine
from tests.support.jobs import HANGDOC, free_port, hangdoc, started
from tests.support.scenarios import copy_jobs
from tests.support.scrub import scrubbed_flight_record, scrubbed_snapshot, scrubbed_text

# NVML shows a card's load as a whole, so one job has the card while the next ones do their imports.
_THE_CARD = threading.Lock()
_LOOKS = 3


def environment(device, folder):
    if device == "testbed":
        return {**environment("cpu", folder), **testbed.environment(folder)}
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3") if device == "cuda" else ""
    given = {"JOB_DEVICE": device, "DS_ACCELERATOR": device, "CUDA_VISIBLE_DEVICES": cards}
    given["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "2000"  # after a timeout the watchdog waits four times as long
    return {**given, "XDG_STATE_HOME": str(folder), "JOB_GATE": f"{folder}/gate", **tools.recorder_settings(folder)}


def command(case):
    scenario, watched = case.scenario, case.run_status is not None
    run = [*HANGDOC, "run", "--report", "report.json", "--save", "snapshot.json", "--"] * watched
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", scenario.ranks, *meeting]
    return [*run, *(launcher if scenario.ranks else [sys.executable]), *scenario.command.split()]


def look(job, folder, name, prefix=()):
    """A job that logs a step may take a while to get stuck in it."""
    prefix = [*testbed.prefix(folder), *prefix]
    for _ in range(_LOOKS):
        done = hangdoc("dump", job.pid, "--all-ranks", "--json", "--save", folder / name, prefix=prefix)
        report = json.loads(done.stdout) if done.stdout else None
        if report is None or report["verdict"] != "progressing":
            break
    return report, done.stderr


def observe(case, job, folder, device):
    """The report, and the bytes to keep by file name."""
    scenario, kept = case.scenario, {}
    with ExitStack() as beside:
        if case.with_a_neighbour:
            neighbour = started([sys.executable, "neighbour.py"], folder, environment(device, folder))
            beside.enter_context(neighbour).wait_for("computing")
        (folder / "gate").touch()
        job.wait_for(scenario.last_logged, scenario.ranks or 1, 90)
        report, complaint = look(job, folder, "snapshot.json")
        assert report, complaint
        if case.with_tools:
            kept = tools.ask_all({rank["rank"]: rank["pid"] for rank in report["ranks"]}, folder)
        if case.also_blind and machine.IS_ROOT:
            look(job, folder, "blind-snapshot.json", machine.WITHOUT_PTRACE)
    kept |= {path.name: path.read_bytes() for path in folder.glob("*snapshot.json")}
    return report, kept


def see_through(case, job, folder):
    (folder / "gate").touch()
    job.finish(150, case.run_status)
    left = (path for pattern in ("snapshot.json", "trace_*") for path in folder.glob(pattern))
    return json.loads((folder / "report.json").read_text()), {path.name: path.read_bytes() for path in left}


def keep(files, folder, destination):
    destination.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        if name.endswith("snapshot.json"):
            data = scrubbed_snapshot(data, folder)
        elif name.startswith("trace_"):
            data = scrubbed_flight_record(data, folder)
        else:
            data = scrubbed_text(data.decode(errors="replace"), folder).encode()
        (destination / name).write_bytes(data)


def run(case, options):
    with tempfile.TemporaryDirectory() as name, ExitStack() as held:
        copy_jobs(folder := Path(name))
        given = environment(options.device, folder)
        if case.has_an_engine:  # which has no gate to wait at
            given |= case.scenario.prepare(folder)
            held.enter_context(_THE_CARD)
        with started(command(case), folder, given) as job:
            if not case.has_an_engine:
                held.enter_context(_THE_CARD)  # until the job's processes are gone
            try:
                if case.run_status is None:
                    report, files = observe(case, job, folder, options.device)
                else:
                    report, files = see_through(case, job, folder)
                found = [f"{each['id']} {each['confidence']} {each['suspect_ranks']}" for each in report["findings"]]
                result, detail = grade(case.scenario, report), f"{report['verdict']:13} {'; '.join(found)}"
            except Exception:
                result, detail, files = "broken", traceback.format_exc(0)[-1500:], {}
            files["job.log"] = job.log.encode()
        keep(files, folder, options.folder / case.name)
    print(f"{result:7} {case.name:24} {detail}", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", choices=["cuda", "testbed", "cpu"], default="cuda", help="the last two rehearse")
    options = parser.parse_intermixed_args()
    if unknown := set(options.names) - {case.name for case in CASES}:
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    cases = [case for case in CASES if case.name in options.names or not options.names]
    if not engines.IS_INSTALLED and any(case.has_an_engine for case in cases):
        print("vLLM is not installed, so its cases are left out.")
        cases = [case for case in cases if not case.has_an_engine]
    with ThreadPoolExecutor(min(3, max(1, os.cpu_count() // 4))) as pool:
        results = list(pool.map(lambda case: run(case, options), cases))
    print(", ".join(f"{results.count(result)} {result}" for result in ("right", "weaker", "wrong", "broken")))
    return int(bool({"wrong", "broken"} & set(results)))


if __name__ == "__main__":
    sys.exit(main())
