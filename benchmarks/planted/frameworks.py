"""How each framework starts, wraps a model and takes a step."""

from dataclasses import dataclass
from typing import Literal

Family = Literal["plain", "ddp", "fsdp", "fsdp2", "zero1", "zero2", "zero3"]


@dataclass(frozen=True)
class Framework:
    name: str
    family: Family
    imports: str = "torch"  # of tests.support.warm
    init: str = 'dist.init_process_group("gloo")'
    wrap: str = ""
    backward: str = "$loss.backward()"
    update: str = "$optimizer.step()\n$optimizer.zero_grad()"
    owns_loop: bool = False  # the job's code runs in its hooks


OPTIMIZER = "$optimizer = torch.optim.${SGD|AdamW|Adam}($model.parameters(), lr=1e-3)"
NO_SHARED_MEMORY_OP = 'sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None'


def _zero(family: Family) -> Framework:
    return Framework(
        family,
        family,
        imports="deepspeed",
        init=f'{NO_SHARED_MEMORY_OP}\ndeepspeed.init_distributed("gloo")',
        wrap="$optimizer = torch.optim.AdamW($model.parameters(), lr=1e-3)\n"
        '$model, *_ = deepspeed.initialize(model=$model, optimizer=$optimizer, config="$ds_config.json")',
        backward="$model.backward($loss)",
        update="$model.step()",
    )


FRAMEWORKS = (
    Framework(
        "plain",
        "plain",
        wrap=f"$replicas = dist.new_group(list(range($world)))\n{OPTIMIZER}",
        backward="$loss.backward()\n"
        "for $param in $model.parameters():\n"
        "    dist.all_reduce($param.grad, group=$replicas)\n"
        "    $param.grad /= $world",
    ),
    Framework("ddp", "ddp", wrap=f"$model = DistributedDataParallel($model)\n{OPTIMIZER}"),
    Framework(
        "fsdp",
        "fsdp",
        wrap="$model = FullyShardedDataParallel(\n"
        '    $model, auto_wrap_policy=ModuleWrapPolicy({$Block}), device_id=torch.device("cpu")\n'
        f")\n{OPTIMIZER}",
    ),
    Framework(
        "fsdp2",
        "fsdp2",
        wrap='$mesh = init_device_mesh("cpu", ($world,))\n'
        "for $part in list($model.modules()):\n"
        "    if isinstance($part, $Block):\n"
        "        fully_shard($part, mesh=$mesh)\n"
        f"fully_shard($model, mesh=$mesh)\n{OPTIMIZER}",
    ),
    _zero("zero1"),
    _zero("zero2"),
    _zero("zero3"),
    Framework(
        "accelerate",
        "ddp",
        imports="trainers",
        init="$accelerator = Accelerator(cpu=True)",
        wrap=f"{OPTIMIZER}\n$model, $optimizer = $accelerator.prepare($model, $optimizer)",
        backward="$accelerator.backward($loss)",
    ),
    Framework("trainer", "ddp", imports="trainers", init="", owns_loop=True),
    Framework(
        "trainer-zero3",
        "zero3",
        imports="trainers",
        init=f'{NO_SHARED_MEMORY_OP}\ndeepspeed.init_distributed("gloo")',
        owns_loop=True,
    ),
    Framework("lightning", "ddp", imports="trainers", init="", owns_loop=True),
)


def of(*families: Family) -> tuple[Framework, ...]:
    return tuple(each for each in FRAMEWORKS if each.family in families)


def with_open_loop(frameworks: tuple[Framework, ...] = FRAMEWORKS) -> tuple[Framework, ...]:
    return tuple(each for each in frameworks if not each.owns_loop)


REPLICATED = of("plain", "ddp")
SHARDED = of("fsdp", "fsdp2", "zero3")
