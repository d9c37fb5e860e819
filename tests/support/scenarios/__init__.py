"""The real jobs, and the right answer for each. Live tests run them; fast tests read their recorded snapshots."""

from tests.support.scenarios import (
    collectives,
    companions,
    host_waits,
    lifecycle,
    parallelism,
    reported,
    run_ahead,
    zero3,
)
from tests.support.scenarios.scenario import check, check_on_nccl, copy_jobs, diagnosed, running
from tests.support.scenarios.zero3 import DIVERGENT

__all__ = [
    "BY_NAME",
    "DIVERGENT",
    "ON_NCCL",
    "RECORDED",
    "SCENARIOS",
    "check",
    "check_on_nccl",
    "copy_jobs",
    "diagnosed",
    "running",
]

SCENARIOS = [
    *zero3.SCENARIOS,
    *collectives.SCENARIOS,
    *host_waits.SCENARIOS,
    *lifecycle.SCENARIOS,
    *parallelism.SCENARIOS,
    *companions.SCENARIOS,
    *reported.SCENARIOS,
]
ON_NCCL = [
    *(scenario for scenario in SCENARIOS if not scenario.gloo_only),
    *run_ahead.SCENARIOS,
    *collectives.ONLY_ON_NCCL,
    *reported.ONLY_ON_NCCL,
]
BY_NAME = {scenario.name: scenario for scenario in (*SCENARIOS, *ON_NCCL)}
RECORDED = [scenario for scenario in SCENARIOS if scenario.recorded]
