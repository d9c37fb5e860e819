"""What only NCCL's timing shows: the calls return at once, and the host rests later."""

from contextlib import contextmanager
from dataclasses import replace

from tests.support.scenarios import zero3
from tests.support.scenarios.collectives import CONDITIONAL, MISMATCH, P2P, UNUSED
from tests.support.scenarios.scenario import Scenario
from tests.support.warm import forked


def ahead(way, finding, suspects, marker=None, ranks=2, options="", script="run_ahead.py", **more):
    command = f"{script} --way {way} {options}"
    return Scenario(f"ahead-{way}", command, ranks, finding, suspects, marker=marker, imports="torch", **more)


@contextmanager
def beside_neighbours(scenario, folder):
    """One on each rank's card."""
    with forked(["neighbour.py"], scenario.ranks, folder, scenario.imports, scenario.env) as neighbours:
        neighbours.wait_for("computing", scenario.ranks)
        with forked(scenario.command.split(), scenario.ranks, folder, scenario.imports, scenario.env) as job:
            yield job


def _with_neighbours(name, scenario):
    return replace(scenario, name=name, launchers=(beside_neighbours,))


_SPEECH = next(scenario for scenario in zero3.SCENARIOS if scenario.name == "speech-one-of-two")
_HEALTHY = {"options": "--seconds 40", "unlike": ("stuck-kernel",)}
_UNDECIDED = {"verdict": "inconclusive", "confidence": "low", **_HEALTHY}

SCENARIOS = [
    ahead("ring", P2P, [0, 1, 2], "receives", ranks=3),
    ahead("shorter", MISMATCH, [1], "gathers", ranks=3),
    ahead("metric", CONDITIONAL, [0], "reports"),
    ahead(
        "tally",
        MISMATCH,
        [1],
        "reduces",
        ranks=3,
        script="late_totals.py",
        confidence="medium",
        step=None,
        unlike=(UNUSED,),
    ),
    ahead("tail", MISMATCH, [1], "gathers", ranks=3, script="late_totals.py", step=None),
    ahead("kernel", "transport-stall", [], **_UNDECIDED),
    ahead("spin", "stuck-kernel", [1], "spins", verdict="waiting", confidence="medium"),
    ahead("ahead", "unknown", [], **_UNDECIDED),
    ahead("relay", "unknown", [], ranks=3, script="relay.py", **_UNDECIDED),
    ahead("checkpoint", "busy-rank", [1], "saves", rests=False, verdict="waiting", **_HEALTHY),
    _with_neighbours("ahead-neighbour", ahead("absent", "busy-rank", [1], "sleeps", verdict="waiting")),
    _with_neighbours("speech-neighbour", _SPEECH),
]
