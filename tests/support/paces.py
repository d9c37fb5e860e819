"""Profiles made by hand: ranks that go through some phases in each step, and then meet in one collective."""

import bisect
import random
from dataclasses import dataclass

from hangdoc.evidence.profile import Gauges, Tick
from hangdoc.evidence.snapshot import SourceFile, stack_key
from tests.support.constructed import SCRIPT, c10d, job, own

SOURCE = """\
def main():
    rank = dist.get_rank()
    for step, batch in enumerate(loader):
        tokens = tokenize(batch)
        loss = model(tokens)
        if rank == 0:
            publish(loss)
        if rank == options.odd:
            time.sleep(0.1)
        dist.all_reduce(loss)
        total += loss.item()
        if loss > limit:
            pass"""
TOKENIZE, MODEL, PUBLISH, SLEEP = ([own("main", line)] for line in (4, 5, 7, 9))
REDUCE, ITEM, COMPARE = [c10d("all_reduce"), own("main", 10)], [own("main", 11)], [own("main", 12)]


@dataclass
class Phase:
    frames: list
    seconds: float
    state: str = "R"


def usual(step_seconds):
    return [Phase(TOKENIZE, 0.2 * step_seconds), Phase(MODEL, 0.8 * step_seconds)]


def profiled(phases, size=3, seconds=20.0, wait=REDUCE, cuda=False, gauges=None, hosts=None, seed=0):
    """`phases(rank, step)` gives what a rank does before it waits, and `gauges(rank, time, waits)` its Gauges."""
    chance, starts, steps = random.Random(seed), [0.0], []
    while starts[-1] < 2 * seconds:
        steps.append([phases(rank, len(steps)) for rank in range(size)])
        starts.append(starts[-1] + 1.01 * max(sum(each.seconds for each in own) for own in steps[-1]))
    snapshot = job(*[MODEL] * size, cuda=cuda)
    snapshot.sources = {SCRIPT: SourceFile({1: SOURCE})}
    began, count = chance.uniform(0, seconds / 2), min(600, int(50 * seconds))
    for number in range(count):
        now = began + (number + chance.random()) * seconds / count
        step = bisect.bisect(starts, now) - 1
        for rank, own_phases in zip(snapshot.ranks, steps[step], strict=True):
            left = now - starts[step]
            at = next((each for each in own_phases if (left := left - each.seconds) < 0), None)
            frames, state = (at.frames, at.state) if at else (wait, "R" if cuda else "S")
            snapshot.stacks[key := stack_key(frames)] = frames
            read = (gauges(rank.rank, now, at is None) if gauges else Gauges()) if number % 5 == 0 else None
            calls = {"nccl:0" if cuda else "gloo:0": (step + 1 + (at is None), step + 1)}
            rank.profile.append(Tick(now, key, state, calls, read))
    for rank in snapshot.ranks:
        rank.host = hosts[rank.rank] if hosts else rank.host
        for number, sample in enumerate(rank.samples):
            sample.threads[0].frame_digests = [hash(number)] * len(snapshot.stacks[sample.threads[0].stack])
    return snapshot
