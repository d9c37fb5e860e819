"""The right answer for each job with an inference engine, live or recorded.

With HANGDOC_RECORD=1 the live checks also write the snapshots that tests/diagnose/signatures/test_engines.py reads.
"""

import json
import lzma
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from hangdoc.collect.system import procfs
from tests.frameworks.environments import HERE
from tests.frameworks.ray.support import sandbox
from tests.support.jobs import BIN, JOBS, ROOT, hangdoc
from tests.support.scrub import scrubbed_text
from tests.support.servers import chain_of, marked_line

STALL, LOCK = "engine-stall", "stale-lock"
NO_REPORTS = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}


@dataclass
class Answer:
    finding: str | None = None
    confidence: str = "high"
    suspects: list = field(default_factory=list)
    place: str | None = None  # the job's file, and the comment on the line to blame
    says: str = ""  # a pattern for the chain, or for the reason where there is no finding
    verdict: str = "waiting"


_SLEEPS, _VLLM = "vllm/job/faults.py sleeps", r"VLLM::Worker_TP1 \(pid \d+\)"
_SERVER, _SGLANG = "sglang/job/sglang_server.py", r"sglang::scheduler_TP1 \(pid \d+\)"
ANSWERS = {
    "vllm-idle": Answer(says="The engine is idle"),
    "vllm-load": Answer(verdict="progressing"),
    "vllm-sleep": Answer(STALL, "high", [1], _SLEEPS, "rank 0 waits for rank 1, in all_reduce"),
    "vllm-stale_lock": Answer(LOCK, "high", [1], "vllm/job/faults.py waits"),
    "vllm-compiler": Answer("compile-stall", "high", [1], "vllm/job/faults.py compiles"),
    "vllm-stop": Answer("rank-stopped", "high", [1]),
    "vllm-mismatch": Answer("collective-mismatch", "medium", [1], verdict="hung"),
    "trl-sync": Answer(STALL, "high", [], _SLEEPS, rf"rank 0 waits for {_VLLM}, to take the weights"),
    "trl-generation": Answer(STALL, "high", [], _SLEEPS, rf"rank 0 waits for {_VLLM}, to reply"),
    "trl-lock": Answer(LOCK, "high", [], "vllm/job/faults.py waits", rf"{_VLLM} waits for the lock file"),
    "trl-slow": Answer("busy-rank", "high", [0], says="is at work"),
    "trl-colocated": Answer("busy-rank", "high", [1], _SLEEPS),
    "sglang-idle": Answer(says="The engine is idle"),
    "sglang-load": Answer(verdict="progressing"),
    "sglang-sleep": Answer(STALL, "high", [1], f"{_SERVER} sleep", "rank 0 waits for rank 1, in all_reduce"),
    "sglang-sleep-trainer": Answer(STALL, "high", [], f"{_SERVER} sleep", rf"waits for {_SGLANG}, to reply"),
    "sglang-lock": Answer(LOCK, "high", [1], f"{_SERVER} lock"),
    "sglang-lock-trainer": Answer(LOCK, "medium", [], f"{_SERVER} lock", "holds it"),
    "sglang-receiver": Answer(STALL, "high", [1], f"{_SERVER} receiver"),
    "sglang-receiver-trainer": Answer(STALL, "high", [], f"{_SERVER} receiver", rf"{_SGLANG}, to take the weights"),
    "sglang-sender": Answer(STALL, "low"),
    "sglang-sender-trainer": Answer(STALL, "medium", [], "sglang/job/sglang_trainer.py sender", "the engine waits"),
    "verl-receiver": Answer(STALL, "high", [], "verl/job/verl_sync.py receiver", "to take the weights"),
    "verl-uncalled": Answer(STALL, "medium", [], says="is idle"),
    "verl-sender": Answer(STALL, "medium", [], "verl/job/verl_sync.py sender", "the engine waits"),
    "openrlhf-receiver": Answer(
        STALL, "medium", [], "openrlhf/job/openrlhf_sync.py receiver", "rank 1 waits for rank 0"
    ),
    "openrlhf-busy": Answer(STALL, "high", [], "openrlhf/job/openrlhf_sync.py busy", "to take the weights"),
}
# What `analyze` gives first for a py-spy dump of every process, or for the engine's log.
PASTES = {
    "vllm-idle": Answer(verdict="inconclusive", says="wait for their next request"),
    "trl-sync": Answer(STALL, "low", [1], _SLEEPS),
    "sglang-receiver": Answer(STALL, "low", [1], f"{_SERVER} receiver", verdict="inconclusive"),
    "sglang-sender": Answer(STALL, "low", [], "sglang/job/sglang_trainer.py sender"),
    "verl-receiver": Answer(STALL, "low", [], "verl/job/verl_sync.py receiver"),
    "sglang-watchdog": Answer(STALL, "low", [1], f"{_SERVER} sleep", verdict="hung"),
    "vllm-kill": Answer("rank-died", "medium", [1], verdict="failed"),
}
PASTED = ROOT / "fixtures" / "dumps" / "engines"


def check_paste(name, file):
    report = json.loads(hangdoc("analyze", file, "--json").stdout)
    check(name, {**report, "findings": report["findings"][:1]}, PASTES)


def paste(box, name, text):
    (file := box.folder / f"{name}.txt").write_text(scrubbed_text(text, box.folder))
    check_paste(name, file)
    if os.environ.get("HANGDOC_RECORD"):
        PASTED.mkdir(exist_ok=True)
        (PASTED / f"{name}.txt.xz").write_bytes(lzma.compress(file.read_bytes()))


def _all_stacks(box):
    each = f"for pid in $(pgrep -f 'python|::'); do {BIN}/py-spy dump --nonblocking --pid $pid; done"
    return subprocess.run([*box.inside, "sh", "-c", each], capture_output=True, text=True).stdout


def check(name, report, answers=ANSWERS):
    answer = answers[name]
    assert report["verdict"] == answer.verdict, report["reason"]
    if answer.finding is None:
        assert report["findings"] == [] and re.search(answer.says, report["reason"])
        return
    (finding,) = report["findings"]
    found = finding["id"], finding["confidence"], finding["suspect_ranks"]
    assert found == (answer.finding, answer.confidence, answer.suspects), finding["summary"]
    assert re.search(answer.says, chain_of(report)), chain_of(report)
    if answer.place:
        file, marker = answer.place.split()
        place = Path(finding["location"]["file"]).name, finding["location"]["line"]
        assert place == (Path(file).name, marked_line(HERE / file, marker))


@contextmanager
def with_its_job(framework):
    with sandbox(framework, "rl") as box:
        shutil.copytree(HERE / framework / "job", box.folder, dirs_exist_ok=True)
        shutil.copy(JOBS / "absent.py", box.folder)
        yield box


def look(box, name, *arguments):
    """A healthy job need not come to rest."""
    if ANSWERS[name].verdict == "progressing":
        report = box.dump(*arguments, "--save", box.folder / f"{name}.json")
        box.record(name)
    else:
        report = box.dump_at_rest(name, *arguments)
    check(name, report)
    if name in PASTES:
        paste(box, name, _all_stacks(box))
    return report


def pid_in(job, program):
    """As it is inside the sandbox, of the first Python process at or beneath the job whose command line has this."""
    family = psutil.Process(job.pid).children(recursive=True)
    found = next(each for each in family if program in " ".join(each.cmdline()) and "python" in each.exe())
    return procfs.own_pid(found.pid)


def is_left_alone(box, pid, stall=6):
    """By a watch with a short stall time, for three times as long. Gives what that said."""
    done = hangdoc("watch", pid, "--stall", stall, prefix=[*box.inside, "timeout", 3 * stall])
    assert done.returncode == 124 and "Watching" in done.stderr, done.stdout + done.stderr
    return done.stderr
