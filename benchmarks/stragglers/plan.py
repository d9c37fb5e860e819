"""Which jobs a seed stands for."""

import random
from dataclasses import dataclass

SLOW = ("longer-samples", "longer-forward", "data-condition", "rank-condition", "in-forward", "getitem", "workers")
PIPELINES = ("pipelining", "send-recv")
LEVEL = ("even", "noisy", "rotation", "random-turns", "logging", "logging-sometimes", "checkpoint", *PIPELINES)
LIGHT = ("plain", "async", "ddp")
FRAMEWORKS = (*LIGHT, "fsdp2", "zero2", "zero3")


@dataclass(frozen=True)
class Plan:
    kind: str
    timing: str = "gloo"
    framework: str = "ddp"  # a pipeline has none
    world: int = 2
    step: float = 0.2  # seconds, without the slow rank
    rank: int = 1  # the slow one, or the heaviest stage
    excess: float = 0.3  # 0 gives the same job without its slow rank
    cpu: bool = False  # the excess is computed, not slept
    kernels: bool = False  # the bulk of a step is the device's, so the host runs ahead
    busy: bool = False  # beside CPU hogs
    seed: str = "0"  # of the names, the style and the jitter

    @property
    def group(self) -> str:
        return f"slow-{self.timing}" if self.kind in SLOW else "level"

    def __str__(self) -> str:
        framework = [] if self.kind in PIPELINES else [self.framework]
        traits = [name for name in ("cpu", "kernels", "busy") if getattr(self, name)]
        return " ".join([self.timing, self.kind, *framework, f"x{self.world}", f"{self.step:.2f}s", *traits])


def _series(seed: str, timing: str, kinds: tuple[str, ...], count: int, stride: int) -> list[Plan]:
    rng = random.Random(seed)

    def dealt(*options: object) -> list:
        return [each for _ in range(count) for each in rng.sample(options, len(options))][:count]

    series, start = [], rng.randrange(count)
    hands = zip(dealt(*kinds), dealt(*FRAMEWORKS), dealt(2, 3, 4), dealt(True, False, False), strict=True)
    for index, (kind, framework, world, busy) in enumerate(hands):
        # A stride near the golden section spreads the steps of every prefix.
        step = round(0.05 * 100 ** ((start + index * stride) % count / (count - 1)), 3)
        if step < 0.25 and framework not in LIGHT:  # their own work would fill the step
            framework = rng.choice(LIGHT)
        # Work under `if rank == 0` is what the level jobs do.
        rank = rng.randrange(kind == "rank-condition", world)
        # On two cores, more than one spinning peer would stretch the work.
        cpu = kind in SLOW and kind != "workers" and (timing == "gloo" or world == 2) and rng.random() < 0.5
        cpu = cpu and kind != "longer-forward"
        # Kernels would hide the host's time in forward.
        kernels = timing == "nccl" and "forward" not in kind and kind not in PIPELINES and rng.random() < 0.4
        traits = {"cpu": cpu, "kernels": kernels, "busy": busy and kind in LEVEL, "seed": f"{seed}-{index}"}
        series.append(Plan(kind, timing, framework, world, step, rank, **traits))
    return series


def plans(seed: int) -> list[Plan]:
    """20 slow and 25 level jobs under each timing, in an order of which any prefix is a fair mix."""
    placed = [
        ((index + 0.5) / count, plan)
        for kinds, count, stride in ((SLOW, 20, 13), (LEVEL, 25, 16))
        for timing in ("gloo", "nccl")
        for index, plan in enumerate(_series(f"{seed}-{timing}-{count}", timing, kinds, count, stride))
    ]
    return [plan for _, plan in sorted(placed, key=lambda pair: pair[0])]
