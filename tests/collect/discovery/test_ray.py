"""Whose workers are whose, and which may be ended, on a stand-in. The real Ray is in tests/frameworks/ray/."""

import json

import psutil
import pytest

from hangdoc.collect.discovery.target import find_job
from hangdoc.errors import CannotLook
from hangdoc.supervise.ending import kill
from tests.support.jobs import HANGDOC, hangdoc, is_alive, started, wait_until
from tests.support.standin_ray import actor, driver, group, pids, prepare

pytestmark = [pytest.mark.live, pytest.mark.light]


def found(pid, all_ranks=False):
    return {member.id: member.process.pid for member in find_job(pid, all_ranks).members}


def living(named):
    return {name for name, pid in named.items() if is_alive(pid)}


def test_each_driver_leads_to_its_own_group_that_is_in_a_call(tmp_path):
    workers = [*group("a", 1, 10, "stuck"), *group("idle", 1, 11), *actor("judge", 1, "stuck")]
    workers += [*group("b", 2, 12), *actor("runner", 2, "stuck"), *actor("spare", 2)]
    prepare(tmp_path, workers)
    with started(["./raylet"], tmp_path) as raylet, driver(tmp_path, 1) as one, driver(tmp_path, 2) as other:
        pid = pids(raylet, len(workers))
        assert found(one.pid) == found(pid["a1"], all_ranks=True) == {"0": pid["a0"], "1": pid["a1"]}
        assert found(other.pid) == {"driver": other.pid, f"worker {pid['runner']}": pid["runner"]}
        assert found(pid["judge"]) == {f"pid {pid['judge']}": pid["judge"]}
        with pytest.raises(CannotLook, match="There are 2 jobs"):
            find_job(raylet.pid, all_ranks=True)
        done = hangdoc("watch", one.pid, "--stall", 2, "--kill", "--json")
        assert [rank["pid"] for rank in json.loads(done.stdout)["ranks"]] == [pid["a0"], pid["a1"]]
        everyone = {**pid, "raylet": raylet.pid, "one": one.pid, "other": other.pid}
        assert everyone.keys() - living(everyone) == {"a0", "a1"}


def test_driver_whose_cluster_serves_another_is_not_ended(tmp_path):
    workers = [*group("a", 1, 10), *actor("runner", 1, "stuck"), *actor("guest", 2)]
    prepare(tmp_path, workers)
    with driver(tmp_path, 1, "./raylet", prefix=[*HANGDOC, "run", "--stall", 2, "--"]) as job:
        pid = pids(job, len(workers) + 1)
        job.wait_for(kill.SPARED_FOR_RAY, seconds=90)
        assert kill.end_job(find_job(pid["driver 1"], all_ranks=True)).sentence == kill.SPARED_FOR_RAY
        assert living(pid) == pid.keys()
        psutil.Process(pid["guest"]).kill()
        wait_until(lambda: not psutil.pid_exists(pid["guest"]))
        assert kill.end_job(find_job(pid["driver 1"], all_ranks=True)).count == 2
        job.finish(status=143)
