"""No signature without its jobs. tests/test_explain.py asks for its page."""

import pytest

from hangdoc.diagnose.signatures import SIGNATURES
from tests.end_to_end.test_device_fault import JOBS as ON_PRETENDED_GPUS
from tests.end_to_end.test_stragglers import JOBS as THAT_MOVE
from tests.support.scenarios import BY_NAME

IDS = sorted({signature.ID for signature in SIGNATURES})
OUTSIDE_THE_CODE = {"rank-died", "rank-stopped", "transport-stall", "compile-stall", "device-fault", "stuck-kernel"}
JOBS = [*BY_NAME.values(), *ON_PRETENDED_GPUS, *THAT_MOVE]
OUTSIDE_THE_COLLECTIVES = (
    "rank-died",
    "rank-stopped",
    "debugger-prompt",
    "dataloader-stall",
    "stale-lock",
    "blocking-io",
)


def jobs_of(name):
    return [scenario for scenario in JOBS if scenario.finding == name]


@pytest.mark.parametrize("name", IDS)
def test_signature_has_a_hanging_job_and_a_look_alike(name):
    assert jobs_of(name)
    assert any(name in scenario.unlike and scenario.finding != name for scenario in JOBS)


@pytest.mark.parametrize("name", sorted(set(IDS) - OUTSIDE_THE_CODE))
def test_first_fix_is_applied_to_a_job(name):
    assert any(scenario.fix for scenario in jobs_of(name))


@pytest.mark.parametrize("name", OUTSIDE_THE_COLLECTIVES)
@pytest.mark.parametrize("framework", ["zero3", "fsdp"])
def test_cause_is_planted_in_a_sharded_job(name, framework):
    assert any(framework in scenario.command for scenario in jobs_of(name))
