"""Constructed GPU jobs. The stacks and ZeRO-3's state come from a real CPU rank; pairing and spinning do not."""

from collections import defaultdict

import msgspec

from hangdoc.collect.discovery.target import find_job
from hangdoc.evidence.snapshot import Sample, Snapshot, Thread, stack_key
from hangdoc.supervise.dump import start_capture
from tests.support.constructed import SYNCHRONIZE
from tests.support.jobs import JOBS, free_port, started, wait_until


def collect_places(python, folder):
    """Snapshots of every stop of every_place.py, by setting and path."""
    rank = {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    places = defaultdict(list)
    with started([python, JOBS / "every_place.py"], folder, rank) as job:
        job.wait_for("\nat ")
        capture = start_capture(find_job(job.pid, True))
        seen = 0

        def stops():
            return [line for line in job.log.splitlines() if line.startswith(("at ", "rank 0: finished"))]

        def is_reading():
            capture.forget(lambda *_: [])
            capture.sample()
            return capture.snapshot().ranks[0].samples[-1].state == "S"

        while (line := wait_until(lambda seen=seen: stops()[seen:], what=lambda: job.log[-2000:])[0]).startswith("at "):
            wait_until(is_reading)
            capture.add_details()
            places[tuple(line.split()[1:])].append(_on_a_gpu(capture.snapshot()))
            seen += 1
            job.process.stdin.write(b"\n")
            job.process.stdin.flush()
    return places


def _on_a_gpu(snapshot):
    snapshot = msgspec.json.decode(msgspec.json.encode(snapshot), type=Snapshot)
    (rank,) = snapshot.ranks
    last = rank.samples[-1]
    main = next(thread for thread in last.threads if thread.main)
    frames = snapshot.stacks[main.stack]
    own = sum(frame.function in ("stop", "stopped") for frame in frames[:2])
    frames = [SYNCHRONIZE, *frames[own:]]
    variables = {index - own + 1: found for index, found in main.locals.items() if index >= own}
    thread = Thread(stack_key(frames), "MainThread", True, locals=variables)
    rank.samples = [Sample(time, "R", cpu_seconds=time, threads=[thread], counters=last.counters) for time in (0, 1, 2)]
    rank.uses_cuda, rank.zero3[0].model = True, "model"
    snapshot.stacks, snapshot.models = {thread.stack: frames}, {"model": next(iter(snapshot.models.values()))}
    return snapshot


def paired(*snapshots):
    ranks = [msgspec.structs.replace(each.ranks[0], id=str(rank), rank=rank) for rank, each in enumerate(snapshots)]
    stacks = {key: frames for each in snapshots for key, frames in each.stacks.items()}
    return Snapshot(ranks, len(ranks), stacks=stacks, models=snapshots[0].models, sources=snapshots[-1].sources)
