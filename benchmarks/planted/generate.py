"""From a seed to a job's files, and to the truth about it."""

import json
import random
from dataclasses import dataclass, replace

from benchmarks.planted.distractors import distract
from benchmarks.planted.faults import FAULTS, KINDS
from benchmarks.planted.frameworks import Framework
from benchmarks.planted.hosted import lightning_script, trainer_script
from benchmarks.planted.library import library
from benchmarks.planted.names import Names
from benchmarks.planted.plan import Fault, Plan, Stage
from benchmarks.planted.skeleton import open_loop_script
from benchmarks.planted.source import unmarked, with_imports

_SCRIPTS = {"trainer": trainer_script, "trainer-zero3": trainer_script, "lightning": lightning_script}


@dataclass(frozen=True)
class Truth:
    kind: str
    variant: str
    framework: str
    world: int
    step: int | None
    suspects: list[int]
    lines: list[str]  # "file:line" of each right place to point to; none where no line is at fault


@dataclass(frozen=True)
class Job:
    truth: Truth
    files: dict[str, str]
    script: str
    imports: str
    stage: Stage


def kinds_in_turn(seed: int, count: int) -> list[str]:
    """Shuffled rounds of all the kinds, so that none is left out by chance."""
    rng = random.Random(seed)
    rounds = [rng.sample(KINDS, len(KINDS)) for _ in range(0, count, len(KINDS))]
    return [kind for each in rounds for kind in each][:count]


def draw(seed: int, number: int, kind: str, attempt: int = 0) -> Job:
    rng = random.Random(f"{seed} {number} {attempt}")
    fault = rng.choice([each for each in FAULTS if each.kind == kind])
    return build(rng, fault, rng.choice(fault.frameworks))


def build(rng: random.Random, fault: Fault, framework: Framework) -> Job:
    plan = _plan(rng, fault, framework)
    fault.plant(plan)
    distract(plan)
    shared, script = library(plan), _SCRIPTS.get(framework.name, open_loop_script)(plan)
    names = Names(rng, [shared, script])
    shared, script = names.fill(shared), names.fill(script)
    script_file, library_name = names.fill("$script.py"), names.fill("$library")
    if rng.random() < 0.5:
        sources = {script_file: with_imports(f"{shared}\n\n\n{script}")}
    else:
        sources = {script_file: with_imports(script, library_name, shared), f"{library_name}.py": with_imports(shared)}

    files = {names.fill(path): text for path, text in {**_shards(plan), **_zero_config(plan), **plan.files}.items()}
    lines = []
    for name, source in sources.items():
        files[name], marked = unmarked(source)
        lines += [f"{name}:{number}" for number in marked]
    truth = Truth(fault.kind, fault.variant, framework.name, plan.world, plan.step, plan.suspects, lines)
    stage = replace(plan.stage, rests_in=plan.stage.rests_in and names.fill(plan.stage.rests_in))
    imports = "trainers" if "transformers." in script else framework.imports
    return Job(truth, files, script_file, imports, stage)


def _plan(rng: random.Random, fault: Fault, framework: Framework) -> Plan:
    world = rng.choice([each for each in fault.worlds if each > 2 or not fault.minority])
    several = not fault.minority and world > 2 and rng.random() < 0.25
    step = rng.choice([fault.first_step, *range(fault.first_step, 9)])
    return Plan(
        rng,
        framework,
        world,
        suspects=sorted(rng.sample(range(world), rng.randint(2, world - 1) if several else 1)),
        step=step,
        batches=step + rng.randint(2, 6),
        batch_size=rng.choice([2, 4, 6]),
        width=rng.choice([12, 24, 36]),
        epochs=rng.choice([1, 1, 2, 3]),
    )


def _shards(plan: Plan) -> dict[str, str]:
    def sample(odd: bool) -> str:
        row: dict[str, object] = {key: [round(plan.rng.gauss(0, 1), 2) for _ in range(plan.width)] for key in "xy"}
        return json.dumps(row | {name: values[odd] for name, values in plan.columns.items()}) + "\n"

    shards = {}
    for rank in range(plan.world):
        suspect = rank in plan.suspects
        steps = range(plan.step if suspect and plan.short_shards and plan.step else plan.batches)
        rows = [sample(suspect and step == plan.step) for step in steps for _ in range(plan.batch_size)]
        shards[f"$data/part-{rank}.jsonl"] = "".join(rows)
    return shards


def _zero_config(plan: Plan) -> dict[str, str]:
    if not plan.framework.family.startswith("zero"):
        return {}
    zero = {"stage": int(plan.framework.family[-1])}
    if zero["stage"] == 3:
        zero["stage3_param_persistence_threshold"] = 0
        if plan.frees_weights:
            zero["stage3_max_reuse_distance"] = 0
        if plan.rng.random() < 0.5:
            zero["stage3_prefetch_bucket_size"] = 0
    # The default buckets take gigabytes.
    zero["reduce_bucket_size"] = plan.width**2 if plan.equal_layers and zero["stage"] < 3 else 100_000
    config = {"train_micro_batch_size_per_gpu": plan.batch_size, "zero_optimization": zero}
    return {"$ds_config.json": json.dumps(config, indent=2)}
