"""A rank that waits for a server or an engine on its host."""

from contextlib import contextmanager
from pathlib import Path

from tests.support.agent import first_on_the_path
from tests.support.jobs import started
from tests.support.scenarios.scenario import Scenario
from tests.support.servers import command
from tests.support.warm import forked


def _with_an_agent(folder):
    """Like the ranks, so that it can be read both with ptrace and without."""
    (site := Path(folder, "site")).mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text("import hangdoc.agent\nhangdoc.agent.install()\n")
    return first_on_the_path(site)


def _beside(kind, trouble):
    @contextmanager
    def with_a_server(scenario, folder):
        with started(command(kind, trouble), folder, _with_an_agent(folder)) as server:
            server.wait_for("serving", seconds=30)
            with forked(scenario.command.split(), scenario.ranks, folder, "torch", scenario.env) as job:
                yield job

    return (with_a_server,)


def _asks(name, how, finding, **more):
    return Scenario(name, f"rewarded.py --how {how}", 3, finding, [1], marker=None, verdict="waiting", **more)


def _syncs(way, finding, suspects, marker, says, **more):
    alike = {"marker": marker, "verdict": "waiting", "imports": "torch", "says": (says,)}
    return Scenario(f"sync-{way}", f"weight_sync.py --way {way}", 2, finding, suspects, **alike, **more)


_SERVER = r"server \d+ \(reward_server\.py\)"
SCENARIOS = [
    _asks(
        "server-slow",
        "by_asyncio",
        "busy-rank",
        launchers=_beside("asyncio", "steps"),
        says=(rf"rank 1 waits for {_SERVER} at 127\.0\.0\.1:\d+", rf"{_SERVER} is at work"),
        unlike=("blocking-io",),
    ),
    _asks(
        "server-stuck",
        "by_urllib",
        "blocking-io",
        launchers=_beside("threads", "stuck"),
        says=(rf"{_SERVER}, which does no work", rf"{_SERVER} waits for `model_lock`, which it took itself"),
        fix="RLock",
        unlike=("thread-deadlock",),
    ),
    _syncs("stuck", "engine-stall", [], "loads", r"rank 0 waits for process \d+ .*, to take the weights", fix="sleep"),
    _syncs("failed", "engine-stall", [], "sends", "is idle, and has not come", confidence="medium"),
    _syncs("order", "engine-stall", [0], "asks", "the engine still waits for weights"),
    _syncs("slow", "busy-rank", [0], None, "is at work", unlike=("engine-stall",)),
]
