"""What surrounds the ranks of a Ray job, and which threads of a Ray worker run the job's code.

Discovery and diagnosis must agree on which workers are idle, so the rule is here, where both can reach it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from msgspec import Struct

from hangdoc.evidence import paths

_WORKER_LOOP = "ray/_private/workers/default_worker.py"
# Beneath the job's code on a thread of Ray's: Ray Train's, or one of an actor with max_concurrency.
_CALLS_THE_JOB = re.compile(
    r"(.*/)?ray/(train/.*/(thread_runner|session)|air/_internal/util|util/tracing/tracing_helper"
    r"|_private/function_manager)\.py"
)
_EVENT_LOOP_THREAD = "AsyncIO Thread"
_TRAINS = re.compile(r"(.*/)?(torch/(distributed/distributed_c10d|autograd/\w+|nn/modules/module)\.py|deepspeed/)")
# Ray Data and RLlib do the job's work, and the rest of Ray only serves it.
_OF_RAY = re.compile(rf"(.*{paths.PACKAGES_FOLDER}/|.*/python/)?ray/(?!data/|rllib/)")
_OF_PYTHON = re.compile(r"<|(threading|queue|selectors)\.py|asyncio/")


class RayGroup(Struct):
    pid: int  # of its first rank here
    size: int
    idle: bool


class RayView(Struct, omit_defaults=True):
    driver_pid: int | None = None
    of_the_driver: bool = False  # the "ranks" are the driver, and workers that are in no group
    owns_its_cluster: bool = False  # the driver started it, so no actor is on another host
    other_groups: list[RayGroup] = []
    others_quiet_seconds: float | None = None  # of the driver's other processes; None where they were not watched


def is_worker_loop(outermost_file: str) -> bool:
    return outermost_file.endswith(_WORKER_LOOP)


def trains(files: Sequence[str]) -> bool:
    return any(map(_TRAINS.match, files))


def runs_a_task(files: Sequence[str], thread_name: str | None) -> bool:
    """Of a worker's thread, by its frames' files, innermost first. Ray's polls are no task, nor is a heartbeat."""
    if not files:
        return False
    if files[-1].endswith("threading.py") and trains(files):  # a call may start a thread, and return
        return True
    is_rays = is_worker_loop(files[-1]) or any(map(_CALLS_THE_JOB.fullmatch, files))
    is_rays = is_rays or (thread_name or "").startswith(_EVENT_LOOP_THREAD)
    return is_rays and not all(
        _OF_RAY.match(file) or _OF_PYTHON.match(file) or paths.in_standard_library(file) for file in files
    )
