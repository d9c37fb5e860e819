"""verl's own sender and receiver of buckets, in two Ray actors."""

import pytest

from tests.frameworks.engines import NO_REPORTS, look, with_its_job
from tests.frameworks.ray.support import pid_of


@pytest.mark.parametrize(
    ("fault", "logged"), [("receiver", "is stuck"), ("uncalled", "not called"), ("sender", "is stuck")]
)
def test_side_that_has_not_come(fault, logged):
    with with_its_job("verl") as box, box.start("python", "verl_sync.py", fault, env=NO_REPORTS) as job:
        job.wait_for(logged)
        look(box, f"verl-{fault}", pid_of(job, "trainer"))
