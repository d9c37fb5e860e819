"""What is run on a GPU. A scenario's right answer is the one that it has on gloo."""

from dataclasses import dataclass, replace

from tests.gpu import engines
from tests.support.scenarios import BY_NAME
from tests.support.scenarios.run_ahead import ahead, beside_neighbours
from tests.support.scenarios.scenario import Scenario


@dataclass
class Case:
    scenario: Scenario
    with_tools: bool = False  # also keep what NCCL, torch and py-spy themselves say of it
    also_blind: bool = False  # look without ptrace too, which leaves RAS and the Flight Recorder
    run_status: int | None = None  # it is started by `hangdoc run`, which has to end with this

    @property
    def name(self):
        return self.scenario.name

    @property
    def has_an_engine(self):
        return isinstance(self.scenario, engines.EngineScenario)

    @property
    def with_a_neighbour(self):
        return beside_neighbours in self.scenario.launchers


def _under_run(name, scenario, status):
    return Case(replace(scenario, name=name), run_status=status)


_WITH_TOOLS = (
    "speech main-metric-ddp uneven-short-ddp head-fsdp2 p2p-exchange crossed-kind crossed-group rank-nap rank-stop-fsdp"
)
_ALSO_BLIND = ("speech", "uneven-short-ddp", "rank-nap", "rank-stop-fsdp")
_OTHERS = (
    "speech-backward speech-many speech-step-0 router depth layer-drop adapter count gradient generate trainer "
    "main-save-fsdp main-checkpoint-zero2 main-evaluate-fsdp2 mismatch-in-ddp trainer-logs accelerate-short "
    "lightning-unused uneven-nan-zero3 uneven-nan-fsdp2 head-ddp head-fsdp head-zero1 p2p-ring p2p-slow-stage "
    "lookalike-sleep lookalike-compute lookalike-loader rank-cleanup host-order slices-sleep experts-empty"
)

CASES = [
    *(Case(BY_NAME[name], with_tools=True, also_blind=name in _ALSO_BLIND) for name in _WITH_TOOLS.split()),
    *(Case(BY_NAME[f"ahead-{way}"], with_tools=True) for way in ("ring", "shorter", "metric", "kernel", "spin")),
    *(Case(BY_NAME[f"ahead-{way}"]) for way in ("ahead", "checkpoint", "relay", "tail")),
    Case(BY_NAME["speech-neighbour"], with_tools=True),
    _under_run("run-speech", BY_NAME["speech"], 124),
    _under_run("run-kernel", ahead("kernel", None, [], options="--seconds 12", verdict="finished"), 0),
    _under_run("run-timeout", ahead("absent", "busy-rank", [1], "sleeps", options="--timeout 25"), 1),
    *(Case(BY_NAME[name]) for name in _OTHERS.split()),
    *map(Case, engines.SCENARIOS),
]


def grade(scenario, report):
    """`wrong` is what loses a user's trust. `weaker` is an honest answer that says less than on gloo."""
    first = report["findings"][0] if report["findings"] else {}
    same_cause = (first.get("id"), first.get("suspect_ranks", [])) == (scenario.finding, scenario.suspects)
    place = first.get("location")
    same_line = not scenario.marker or (place is not None and place["line"] == scenario.line)
    if report["verdict"] == "hung" != scenario.verdict or (first.get("confidence") == "high" and not same_cause):
        return "wrong"
    same_verdict = (report["verdict"] == "hung") == (scenario.verdict == "hung")
    return "right" if same_cause and same_line and same_verdict else "weaker"
