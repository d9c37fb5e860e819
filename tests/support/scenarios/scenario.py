"""A real job, how to start it, and its right answer."""

import re
import shutil
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from tests import testbed
from tests.support.jobs import JOBS, dump_at_rest, dump_json, launcher_command, started
from tests.support.warm import forked

# For `on_nccl`: the hosts have run on, and none still holds the step of the call that is stuck.
STEP_IS_LOST = {"step": None}


@dataclass
class Scenario:
    name: str
    command: str
    ranks: int
    finding: str
    suspects: list
    modules: list = field(default_factory=list)
    marker: str | None = "parts"  # the comment on the line to blame
    values: dict = field(default_factory=dict)  # by (expression, rank)
    fix: str | None = None  # a word of the first fix, which is then applied
    verdict: str = "hung"
    # "fork" (see warm.py), "torchrun", "deepspeed", or a context manager like `running` that starts it another way.
    launchers: tuple = ("fork",)
    step: int | None = 3
    confidence: str = "high"
    imports: str = "deepspeed"  # what "fork" has imported beforehand
    unlike: tuple = ()  # the ids of the signatures whose look-alike this is
    missing: list = field(default_factory=list)  # ranks without a process
    says: tuple = ()  # patterns that the summary, the chain or the evidence must match
    ready: Callable | None = None  # given the job and its folder, returns once it is stuck. Default: all log step --at
    mend: Callable | None = None  # given the printed report and the folder, does a first fix that is no edit
    recorded: bool = True  # not where the answer is in a library's source, which a recording must not hold
    rests: bool = True  # not where a rank's stack keeps changing
    env: dict = field(default_factory=dict)  # for its ranks
    gloo_only: str | None = None  # why it makes no sense under NCCL's timing
    on_nccl: dict = field(default_factory=dict)  # the fields whose right value is another there

    @property
    def script(self):
        return self.command.split()[0]

    @property
    def line(self):
        lines = (JOBS / self.script).read_text().splitlines()
        return next(number for number, text in enumerate(lines, 1) if text.endswith(f"# {self.marker}"))

    @property
    def last_logged(self):
        at = re.search(r"--at (\d+)", self.command)
        return f"step {at[1] if at else 3}\n"


def copy_jobs(folder):
    shutil.copytree(JOBS, folder, dirs_exist_ok=True)


@contextmanager
def running(scenario, folder, launcher="fork", timing="gloo"):
    """With `timing="nccl"` it runs on the test bed. hangdoc then needs `testbed.prefix(folder)` to see the cards."""
    if timing == "nccl":
        scenario = replace(scenario, env={**scenario.env, **testbed.environment(folder)})
    arguments = scenario.command.split()
    if callable(launcher):
        starting = launcher(scenario, folder)
    elif launcher == "fork":
        starting = forked(arguments, scenario.ranks, folder, scenario.imports, scenario.env)
    else:
        starting = started([*launcher_command(launcher, scenario.ranks), *arguments], folder, scenario.env)
    with starting as job:
        yield job


def diagnosed(scenario, job, folder, *options):
    if scenario.ready:
        scenario.ready(job, folder)
    else:
        job.wait_for(scenario.last_logged, scenario.ranks, 120)
    dump = dump_at_rest if scenario.rests else dump_json
    return dump(job.pid, "--all-ranks", "--no-agent", *options, prefix=testbed.prefix(folder))


def check_on_nccl(scenario, report):
    check(replace(scenario, **scenario.on_nccl), report)


def check(scenario, report):
    assert report["verdict"] == scenario.verdict, report["reason"]
    present = [rank for rank in range(scenario.ranks) if rank not in scenario.missing]
    assert [rank["rank"] for rank in report["ranks"]] == present
    assert report["missing_ranks"] == scenario.missing and report["notes"] == []
    assert len(report["findings"]) == 1, [finding["summary"] for finding in report["findings"]]
    (finding,) = report["findings"]
    assert (finding["id"], finding["confidence"]) == (scenario.finding, scenario.confidence), finding["summary"]
    assert finding["suspect_ranks"] == scenario.suspects, finding["summary"]
    assert finding["modules"] == scenario.modules
    assert finding["step"] == scenario.step
    if scenario.marker:
        assert finding["location"]["file"].endswith(f"/{scenario.script}")
        assert finding["location"]["line"] == scenario.line
    values = {(found["expression"], rank): found["value"] for found in finding["values"] for rank in found["ranks"]}
    assert scenario.values.items() <= values.items()
    chain = [f"{link['who']} {link['does']}" for link in finding["chain"]]
    told = "\n".join([finding["summary"], *chain, *finding["evidence"]])
    for pattern in scenario.says:
        assert re.search(pattern, told), told
    if scenario.fix:
        assert scenario.fix in finding["fixes"][0]["title"]
