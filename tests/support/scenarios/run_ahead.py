"""What only NCCL's timing shows: the calls return at once, and the host rests later."""

from tests.support.scenarios.collectives import CONDITIONAL, MISMATCH, P2P
from tests.support.scenarios.scenario import Scenario


def ahead(way, finding, suspects, marker=None, ranks=2, options="", **more):
    command = f"run_ahead.py --way {way} {options}"
    return Scenario(f"ahead-{way}", command, ranks, finding, suspects, marker=marker, imports="torch", **more)


_HEALTHY = {"verdict": "waiting", "options": "--seconds 40"}

SCENARIOS = [
    ahead("ring", P2P, [0, 1, 2], "receives", ranks=3),
    ahead("shorter", MISMATCH, [1], "gathers", ranks=3),
    ahead("metric", CONDITIONAL, [1], "reports"),
    ahead("kernel", "busy-rank", [1], **_HEALTHY),
    ahead("ahead", None, [], **_HEALTHY),
    ahead("checkpoint", "busy-rank", [1], "saves", **_HEALTHY),
]
