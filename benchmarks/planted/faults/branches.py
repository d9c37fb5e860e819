"""Models whose path depends on the batch. The framework decides what kind of hang that makes."""

from collections.abc import Callable

from benchmarks.planted.frameworks import of
from benchmarks.planted.plan import Fault, Plan


def _branch(plan: Plan, layers: str, forward: str) -> None:
    plan.equal_layers = True
    plan.add("model_init", layers)
    plan.add("model_forward", forward)
    if plan.framework.family in ("ddp", "zero1", "zero2"):
        # Without a wait here DDP raises in its next forward, and gloo crashes in ZeRO's next reduction.
        plan.add("after_backward", plan.rng.choice(["dist.barrier()", "dist.all_gather_object([0] * $world, $nth)"]))


def batch_without_an_image(plan: Plan) -> None:
    plan.column("image", [0.5] * plan.width, None)
    plan.add(
        "helpers",
        """
        def ${stack_images|pixels_of|load_frames}(images):
            present = [each for each in images if each is not None]
            return torch.tensor(present) if present else None
        """,
    )
    plan.forward_argument = ("${pixels|picture|frames}", '$stack_images($batch["image"])')
    _branch(
        plan,
        "self.${tower|visual|img_encoder|perceiver} = $Block(n)",
        """
        if $pixels is not None:  #!
            $hidden = $hidden + self.$tower($pixels).mean(0)  #!
        """,
    )


def expert_without_tokens(plan: Plan) -> None:
    count = plan.rng.randint(2, 4)
    idle = plan.rng.randrange(count)
    plan.column("topics", [1.0] * count, [float(each != idle) for each in range(count)])
    plan.forward_argument = ("${routing|affinity|gates}", 'torch.tensor($batch["topics"])')
    _branch(
        plan,
        f"self.${{experts|adapters|specialists}} = nn.ModuleList($Block(n) for _ in range({count}))",
        """
        mixed = torch.zeros_like($hidden)
        for number, ${expert|branch|adapter} in enumerate(self.$experts):
            chosen = $routing[:, number].nonzero()[:, 0]
            if len(chosen) == 0:  #!
                continue  #!
            mixed = mixed.index_add(0, chosen, $expert($hidden[chosen]))  #!
        $hidden = mixed
        """,
    )


def early_exit_for_easy_samples(plan: Plan) -> None:
    plan.column("difficulty", 0.8, 0.1)
    plan.forward_argument = ("${difficulty|hardness|entropy}", 'max($batch["difficulty"])')
    _branch(
        plan,
        "self.${deep|refiner|second_pass} = $Block(n)",
        "$hidden = self.$deep($hidden) if $difficulty > 0.5 else $hidden  #!",
    )


def one_pass_for_each_crop(plan: Plan) -> None:
    plan.column("crops", 2, plan.rng.choice([1, 3]))
    plan.forward_argument = ("${crops|n_tiles|chunks}", 'max($batch["crops"])')
    _branch(
        plan,
        "self.${patcher|tile_encoder|recurrent} = $Block(n)",
        """
        for _ in range($crops):  #!
            $hidden = self.$patcher($hidden)  #!
        """,
    )


_SKIPS: tuple[Callable[[Plan], None], ...] = (
    batch_without_an_image,
    expert_without_tokens,
    early_exit_for_easy_samples,
)
_ALL = (*_SKIPS, one_pass_for_each_crop)

FAULTS = (
    *(Fault("zero3-divergent-module", plant, of("zero3"), minority=True) for plant in _ALL),
    # In its first step FSDP compares the ranks' order, and raises.
    *(Fault("fsdp-divergent-module", plant, of("fsdp", "fsdp2"), minority=True, first_step=1) for plant in _ALL),
    *(Fault("unused-parameters", plant, of("ddp", "zero1", "zero2")) for plant in _SKIPS),
)
