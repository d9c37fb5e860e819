"""The test bed has NCCL's timing, computes what gloo computes, and reads like the real thing."""

import json
import pickle
import re
import signal
import sys
from dataclasses import replace

import pytest

from hangdoc.evidence import fileformat
from tests import testbed
from tests.gpu import tools
from tests.support.jobs import hangdoc, started, wait_until
from tests.support.scenarios import BY_NAME, copy_jobs, running
from tests.support.warm import forked

pytestmark = [pytest.mark.live, pytest.mark.patient]


def results_of_every_call(folder, *options, on_the_bed):
    copy_jobs(folder)
    with forked(["every_call.py", *options], 3, folder, "torch", on_the_bed and testbed.environment(folder)) as job:
        job.finish(90)
    return [json.loads((folder / f"results-{rank}.json").read_text()) for rank in range(3)]


def test_ranks_run_ahead_of_a_late_one_and_still_compute_what_gloo_does(tmp_path):
    """The late rank waits until the others are through, so a call that did not return at once would hang the job."""
    on_gloo = results_of_every_call(tmp_path / "gloo", on_the_bed=False)
    ahead = results_of_every_call(tmp_path / "nccl", "--late", 1, on_the_bed=True)
    for ours, theirs in zip(ahead, on_gloo, strict=True):
        for part, values in theirs.items():
            assert ours[part] == pytest.approx(values, rel=1e-4, abs=1e-5), part
