"""The real jobs, and the right answer for each. Live tests run them; fast tests read their recorded snapshots."""

import re
import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.support.jobs import JOBS, launcher_command, started

DIVERGENT, GENERATE = "zero3-divergent-module", "zero3-unsynced-generate"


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
    launchers: tuple = ("torchrun",)
    step: int = 3
    confidence: str = "high"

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


BOTH = ("torchrun", "deepspeed")
AUDIO = ["trunk.ears", "trunk.bridge"]
WAVEFORM = "sample.get('waveform')"
NO_PREFETCH = "--prefetch 0 --reuse 0"


def _speech(name, options, ranks, suspects, **more):
    ran = next(rank for rank in range(ranks) if rank not in suspects)
    values = {(WAVEFORM, suspects[0]): "None", (WAVEFORM, ran): "Tensor[2, 5, 24]"}
    return Scenario(
        name,
        f"speech_fusion.py {options}",
        ranks,
        DIVERGENT,
        suspects,
        fix="dummy",
        **{"modules": AUDIO, "values": values, **more},
    )


def _router(name, options, ranks, suspects, idle, **more):
    modules = [f"sparse.specialists.{number}" for number in idle]
    return Scenario(name, f"router_script.py {options}", ranks, DIVERGENT, suspects, modules, fix="leaf", **more)


def _lookalike(trouble, marker, verdict="waiting"):
    command = f"zero3_lookalikes.py --trouble {trouble} {NO_PREFETCH}"
    return Scenario(
        f"lookalike-{trouble}", command, 3, "unknown", [1], marker=marker, verdict=verdict, confidence="low"
    )


SCENARIOS = [
    _speech("speech", "", 3, [1], launchers=BOTH),
    _speech("speech-one-of-two", "--odd 0", 2, [0]),
    _speech("speech-many", "--odd 0,1,3", 4, [0, 1, 3]),
    _speech("speech-no-prefetch", "--prefetch 0", 3, [1]),
    _speech("speech-backward", NO_PREFETCH, 3, [1]),
    _speech("speech-step-0", "--at 0 --odd 0,2", 3, [0, 2], step=0),
    _speech("speech-frozen", f"--frozen 1 {NO_PREFETCH}", 2, [1]),
    _speech("speech-recomputed", "--recompute 1", 2, [1]),
    _speech("speech-accumulating", "--accumulate 2 --at 5", 2, [1], step=2),
    _speech(
        "speech-extra",
        "--rare 1",
        3,
        [1],
        modules=AUDIO[:1],
        values={(WAVEFORM, 0): "None", (WAVEFORM, 1): "Tensor[2, 5, 24]"},
    ),
    _router("router", "", 3, [1], [1], launchers=BOTH),
    _router("router-last-expert", f"--idle 3 {NO_PREFETCH}", 2, [1], [3]),
    _router("router-backward", NO_PREFETCH, 2, [1], [1]),
    _router("router-step-0", "--at 0", 2, [1], [1], step=0),
    _router("router-two-ways", "--odd 1,2 --idle 0 --spread 1", 3, [1, 2], [1, 2]),
    Scenario(
        "depth",
        "depth_script.py",
        2,
        DIVERGENT,
        [1],
        ["range_finder"],
        values={("depth", 1): "None", ("depth", 0): "Tensor[3, 20]"},
        fix="dummy",
        launchers=BOTH,
    ),
    Scenario("layer-drop", "layer_drop.py", 3, DIVERGENT, [1], ["blocks.3"], fix="decide", launchers=BOTH),
    Scenario(
        "adapter",
        "other_paths.py --way adapter",
        3,
        DIVERGENT,
        [1],
        ["adapted.adapters.prose", "adapted.adapters.code"],
        marker="parts by adapter",
        values={("language", 1): "'code'", ("language", 0): "'prose'"},
        fix="leaf",
        launchers=BOTH,
    ),
    Scenario(
        "count",
        "other_paths.py --way count",
        2,
        DIVERGENT,
        [1],
        ["tiled.reader"],
        marker="parts by count",
        values={("tiles", 1): "list of 3", ("tiles", 0): "list of 2"},
        fix="leaf",
    ),
    Scenario("gradient", "other_paths.py --way gradient", 2, DIVERGENT, [1], ["critic"], marker="parts by gradient"),
    Scenario(
        "trainer",
        "trainer_vlm.py",
        2,
        DIVERGENT,
        [1],
        ["model.vision_tower", "model.multi_modal_projector"],
        marker=None,
        values={("pixel_values", 1): "None", ("pixel_values", 0): "Tensor[2, 3, 8, 8]"},
        fix="dummy",
        launchers=BOTH,
    ),
    Scenario(
        "trainer-qwen", "trainer_vlm.py --family qwen", 2, DIVERGENT, [1], ["model.visual"], marker=None, fix="dummy"
    ),
    _router("router-order-lost", "--together 1 --idle 2", 2, [1], [2], confidence="medium"),
    Scenario("order", "other_paths.py --way order", 3, DIVERGENT, [1], ["left"], marker="parts by order", fix="decide"),
    Scenario("generate", "sample_replies.py", 3, GENERATE, [1], fix="synced_gpus", launchers=BOTH),
    Scenario(
        "lookalike-generate-alone", "sample_replies.py --alone 1", 3, "unknown", [1], marker=None, confidence="low"
    ),
    _lookalike("sleep", "sleeps"),
    _lookalike("compute", "computes"),
    _lookalike("loader", "loads"),
    _lookalike("switch", "sleeps"),
    _lookalike("leave", None, "hung"),
    Scenario("mismatch", "plain_mismatch.py", 3, "unknown", [1], confidence="low"),
    Scenario("mismatch-in-ddp", "plain_mismatch.py --ddp 1", 3, "unknown", [1], confidence="low"),
]
BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}
# The branch of a "trainer" job is in a library, whose source a recording must not hold.
RECORDED = [scenario for scenario in SCENARIOS if not scenario.name.startswith("trainer")]


def copy_jobs(folder):
    shutil.copytree(JOBS, folder, dirs_exist_ok=True)


@contextmanager
def running(scenario, folder, launcher="torchrun"):
    with started([*launcher_command(launcher, scenario.ranks), *scenario.command.split()], folder) as job:
        yield job


def check(scenario, report):
    assert report["verdict"] == scenario.verdict, report["reason"]
    assert [rank["rank"] for rank in report["ranks"]] == list(range(scenario.ranks))
    assert report["missing_ranks"] == [] and report["notes"] == []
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
    if scenario.fix:
        assert scenario.fix in finding["fixes"][0]["title"]
