"""SGLang's own server with two schedulers, and a trainer with a second group made by hand."""

from contextlib import contextmanager

import pytest

from tests.frameworks.engines import NO_REPORTS, is_left_alone, look, paste, with_its_job
from tests.frameworks.ray.support import pid_of
from tests.support.jobs import wait_until


@contextmanager
def serving(*options):
    with with_its_job("sglang") as box, box.start("python", "sglang_server.py", *options, env=NO_REPORTS) as server:
        server.wait_for("ready to roll")
        yield box, server


def test_idle_and_under_load():
    with serving() as (box, server):
        report = look(box, "sglang-idle", pid := pid_of(server, "server"), "--all-ranks")
        assert [rank["rank"] for rank in report["ranks"]] == [0, 1]
        assert "no progress" not in is_left_alone(box, pid)
        with box.start("python", "sglang_trainer.py", "sync", env=NO_REPORTS) as trainer:
            trainer.wait_for("step 1 done")
            look(box, "sglang-load", pid, "--all-ranks")
            is_left_alone(box, pid_of(trainer, "trainer"))


@pytest.mark.parametrize("fault", ["sleep", "lock", "receiver", "sender"])
def test_fault_is_seen_from_both_sides(fault):
    with serving() as (box, server), box.start("python", "sglang_trainer.py", fault, env=NO_REPORTS) as trainer:
        (trainer if fault == "sender" else server).wait_for("is stuck")
        look(box, f"sglang-{fault}", pid_of(server, "server"))
        look(box, f"sglang-{fault}-trainer", pid_of(trainer, "trainer"))


def test_log_of_its_watchdog():
    with (
        serving("--watchdog-timeout", 10) as (box, server),
        box.start("python", "sglang_trainer.py", "sleep", env=NO_REPORTS),
    ):
        wait_until(lambda: server.process.poll() is not None, 120)
        paste(box, "sglang-watchdog", server.log)
