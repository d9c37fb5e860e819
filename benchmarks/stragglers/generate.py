"""Writes a plan's script and shards. The shards say how long each part of each step takes, in ticks."""

import functools
import json
import random
import re
import time
import timeit
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.planted import frameworks
from benchmarks.planted.names import Names
from benchmarks.planted.source import nest, unmarked, with_imports
from benchmarks.stragglers import templates
from benchmarks.stragglers.plan import PIPELINES, SLOW, Plan

TICK = 1e-5
_WORK = "sum(code * code % 251 for code in range({}))"
_FRAMEWORKS = {each.name: each for each in frameworks.FRAMEWORKS}
_FRAMEWORKS["async"] = replace(_FRAMEWORKS["plain"], wrap=frameworks.OPTIMIZER, backward=templates.ASYNC)
# The seconds that each rank adds to a step besides its sleeps, as measured on two cores.
_OVERHEAD = {"plain": 0.0025, "async": 0.0025, "ddp": 0.0015, "fsdp2": 0.007, "zero2": 0.004, "zero3": 0.005}
# The part of the script in which the slow rank's time goes, unless that is a call of its own.
_PLACES = {"longer-samples": "preparing", "longer-forward": "bulk", "getitem": "reading", "workers": "reading"}


@dataclass(frozen=True)
class Truth:
    script: str
    ranks: list[int]  # none for a level job
    lines: list[int]  # the line that takes the time, and the calls that lead only to it


@functools.cache
def _rounds_per_tick() -> float:
    return round(TICK * 1e5 / min(timeit.repeat(_WORK.format(10**5), timer=time.thread_time, number=1, repeat=9)), 1)


def _spend(ticks: str, cpu: bool) -> str:
    return _WORK.format(f"int({ticks} * {_rounds_per_tick()})") if cpu else f"time.sleep({ticks} * 1e-5)"


def _layers(plan: Plan) -> list[int]:
    rng = random.Random(plan.seed)
    return [rng.choice((4, 6)) if rank == plan.rank else rng.choice((2, 3, 3)) for rank in range(plan.world)]


def _shards(plan: Plan, rng: random.Random) -> list[list[dict[str, int]]]:
    kind, ranks = plan.kind, range(plan.world)
    own = _OVERHEAD[plan.framework] * plan.world / plan.step
    shares = {"bytes": 0.05, "words": 0.1, "tokens": max(0.85 - own, 0.1), "extra": 0.0}
    if kind in PIPELINES:  # the first microbatch passes every stage, and three more queue at the heaviest
        shares = {"tokens": max(1 - own, 0.1) / (sum(_layers(plan)) + 3 * max(_layers(plan)))}
    elif kind == "workers":  # the worker reads during the step, so it holds the rank up only if it takes longer
        shares |= {"bytes": 0.5, "tokens": shares["tokens"] + 0.05}
    logging = rng.choice((0.05, 0.15, 0.3))
    chore = {"logging": logging, "logging-sometimes": 2 * logging, "checkpoint": 1.5}.get(kind, 0)
    field = {"preparing": "words", "bulk": "tokens", "reading": "bytes"}.get(_PLACES.get(kind, ""), "extra")
    jitter = 0.2 if kind == "noisy" else rng.uniform(0.02, 0.04)
    shards: list[list[dict[str, int]]] = [[] for _ in ranks]
    turns = [-1, -2]
    for step in range(int(120 / plan.step)):
        # In the few long steps of one look, three turns in a row would be a straggler.
        free = [rank for rank in ranks if plan.step < 1 or turns[-2:] != [rank, rank]]
        turns.append(step % plan.world if kind == "rotation" else rng.choice(free))
        for rank in ranks:
            row = dict(shares)
            if kind in SLOW and rank == plan.rank and plan.excess:
                row[field] += plan.excess + (0.5 if kind == "workers" else 0)
            elif kind in ("rotation", "random-turns") and rank == turns[-1]:
                row["words"] += plan.excess
            elif chore:
                row["extra"] = chore
            if kind == "workers" and step == 1:  # as if the worker had read during a whole first step
                row["bytes"] = max(row["bytes"] - 1, 0)
            scale = plan.step / TICK if step else 0  # nobody has to wait for the first step
            shards[rank].append({key: round(row[key] * scale * rng.uniform(1 - jitter, 1 + jitter)) for key in row})
    return shards


def _training(plan: Plan, rng: random.Random, values: dict[str, str]) -> dict[str, str]:
    framework, place = _FRAMEWORKS[plan.framework], _PLACES.get(plan.kind)
    parts = {name: getattr(framework, name) for name in ("init", "wrap", "backward", "update")}
    for name, ticks in {"reading": '$row["bytes"]', "preparing": '$batch["words"]', "bulk": "length"}.items():
        values[name] = " #!" if name == place else ""
        parts[name] = _spend(ticks, plan.cpu and name == place) + values[name]
    if plan.kernels:
        parts["bulk"] = "torch.cuda._sleep(length * 19_000)"  # the cycles of a tick on the test bed
    values["upload"] = rng.choice(("", '.to("cpu")'))
    values["workers"] = ", num_workers=1" if plan.kind == "workers" else ""
    values["main"] = rng.choice(("$rank == 0", "is_main"))
    if plan.kind in templates.CALLS:
        part, condition, function = templates.CALLS[plan.kind]
        mark = " #!" if plan.kind in SLOW else ""
        body = _spend('$batch["extra"]', plan.cpu) + mark
        if plan.kind == "checkpoint":
            body = f'torch.save({{"batch": $batch}}, "latest.pt")\n    {body}'
        elif not mark:
            body = f'with open("metrics.jsonl", "a") as file:\n        print($batch["tokens"], file=file)\n    {body}'
        parts["helper"] = f"def {function}($batch):\n    {body}\n \n "
        parts[part] = f"if {condition}:\n    {function}($batch){mark}"
        parts["setup"] = "is_main = $rank == 0" if "@main@" in condition and values["main"] == "is_main" else ""
    return parts


def write(plan: Plan, folder: Path) -> Truth:
    rng = random.Random(plan.seed)
    # A chore comes at least once in a look.
    period = max(3, min(50, int((12 if plan.kind == "checkpoint" else 3) / plan.step)))
    values = {"slow": str(plan.rank), "layers": str(_layers(plan)), "period": str(period)}
    if plan.kind in PIPELINES:
        template, parts = templates.PIPELINE, dict(templates.SCHEDULES[plan.kind])
    else:
        template, parts = templates.TRAINING, _training(plan, rng, values)
    rare = [templates.RARE_READ] if plan.step < 0.3 and not plan.kernels else []
    parts["read"] = rng.choice([*templates.READS, *rare])
    for name in re.findall(r"<(\w+)>", template):
        parts.setdefault(name, "")
    text = re.sub(r"@(\w+)@", lambda found: values[found[1]], nest(template, **parts))
    text += '\n\n\nif __name__ == "__main__":\n    $main()'
    names = Names(rng, [text, *templates.READS])
    source, lines = unmarked(with_imports(names.fill(text)))
    files = {"$script.py": source}
    files |= {f"$data/{rank}.json": json.dumps(shard) for rank, shard in enumerate(_shards(plan, rng))}
    if "deepspeed" in source:
        zero = {"stage": int(plan.framework[-1]), "stage3_param_persistence_threshold": 0}
        zero |= dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 1000)  # the defaults take gigabytes
        files["$ds_config.json"] = json.dumps({"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero})
    (folder / names.fill("$data")).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / names.fill(name)).write_text(content)
    return Truth(names.fill("$script.py"), [plan.rank] if plan.kind in SLOW else [], lines)
