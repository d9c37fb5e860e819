"""OpenRLHF's own broadcast from two ranks, and its worker's extension, under Ray."""

import pytest

from tests.frameworks.engines import NO_REPORTS, look, with_its_job
from tests.frameworks.ray.support import pid_of


@pytest.mark.parametrize("fault", ["receiver", "busy"])
def test_wait_is_traced_to_the_engines_line(fault):
    with with_its_job("openrlhf") as box, box.start("python", "openrlhf_sync.py", fault, env=NO_REPORTS) as job:
        job.wait_for("is stuck")
        look(box, f"openrlhf-{fault}", pid_of(job, "driver"))
