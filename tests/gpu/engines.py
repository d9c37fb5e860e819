"""vLLM's own core, executor and calls to NCCL, with a worker that needs none of its kernels."""

import importlib.util
import shutil
import subprocess
import sys
from dataclasses import dataclass

from tests.frameworks.engines import STALL
from tests.frameworks.environments import HERE
from tests.frameworks.vllm.jobs import settings
from tests.support.jobs import free_port
from tests.support.scenarios.scenario import Scenario
from tests.support.servers import marked_line

JOB = HERE / "vllm" / "job"
IS_INSTALLED = importlib.util.find_spec("vllm") is not None


@dataclass
class EngineScenario(Scenario):
    """It has no launcher, unless a trainer's rank starts the engine."""

    @property
    def line(self):
        return marked_line(JOB / "faults.py", self.marker)

    @property
    def last_logged(self):
        return "fault:" if "JOB_FAULT" in self.env else "batch 1"

    def prepare(self, folder):
        """Gives the job's variables."""
        shutil.copytree(JOB, folder, dirs_exist_ok=True)
        subprocess.run([sys.executable, "tiny.py", "model"], cwd=folder, check=True, capture_output=True)
        one_card = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
        return settings(folder, **one_card, **self.env, JOB_PORT=str(free_port()))


def _case(name, script, finding, suspects, **env):
    answer = {"marker": "sleeps", "verdict": "waiting"} if finding else {"marker": None, "verdict": "progressing"}
    return EngineScenario(f"vllm-{name}", script, int(script == "sender.py"), finding, suspects, env=env, **answer)


SCENARIOS = [
    _case("step", "offline.py", STALL, [1], JOB_FAULT="sleep"),
    _case("sync", "sender.py", STALL, [], JOB_FAULT="sleep", JOB_FAULT_IN="sync"),
    _case("load", "offline.py", None, []),
]
