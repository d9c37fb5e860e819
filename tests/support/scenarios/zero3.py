"""Ranks that part ways in a ZeRO-3 model."""

from tests.support.scenarios.scenario import Scenario

DIVERGENT, GENERATE = "zero3-divergent-module", "zero3-unsynced-generate"
AUDIO = ["trunk.ears", "trunk.bridge"]
LOOPED = ["reader", "merger"]
WAVEFORM = "sample.get('waveform')"
NO_PREFETCH = "--prefetch 0 --reuse 0"
# A rank that has run through backward has cleared its counters, so the report lists candidates.
_ONE_OF = {"modules": [], "says": ("skipped one of sparse.specialists.0, ",)}


def _speech(name, options, ranks, suspects, **more):
    ran = next(rank for rank in range(ranks) if rank not in suspects)
    values = {(WAVEFORM, suspects[0]): "None", (WAVEFORM, ran): "Tensor[2, 5, 24]"}
    return Scenario(
        name,
        f"speech_fusion.py {options}",
        ranks,
        DIVERGENT,
        suspects,
        fix="dummy",
        **{"modules": AUDIO, "values": values, **more},
    )


def _router(name, options, ranks, suspects, idle, **more):
    modules = [f"sparse.specialists.{number}" for number in idle]
    return Scenario(name, f"router_script.py {options}", ranks, DIVERGENT, suspects, modules, fix="leaf", **more)


def _tiles(name, here, there, kept=1, **more):
    """With no prefetching, the odd rank stops only when backward has taken its counters back."""
    times = {1: "once"}
    said = (
        f"Rank 1 ran reader {times.get(here, f'{here} times')}, and rank 0 ran it {times.get(there, f'{there} times')}"
    )
    command = f"tiles.py --tiles {here} --usual {there} --kept {kept} {NO_PREFETCH}"
    return Scenario(name, command, 2, DIVERGENT, [1], says=(said,), **{"modules": LOOPED, **more})


SCENARIOS = [
    _speech("speech", "", 3, [1], launchers=("torchrun", "deepspeed")),
    _speech("speech-one-of-two", "--odd 0", 2, [0]),
    _speech("speech-many", "--odd 0,1,3", 4, [0, 1, 3]),
    _speech("speech-no-prefetch", "--prefetch 0", 3, [1]),
    _speech("speech-backward", NO_PREFETCH, 3, [1]),
    _speech("speech-step-0", "--at 0 --odd 0,2", 3, [0, 2], step=0),
    _speech("speech-frozen", f"--frozen 1 {NO_PREFETCH}", 2, [1], on_nccl={"modules": AUDIO[:1]}),
    _speech("speech-recomputed", "--recompute 1", 2, [1]),
    _speech("speech-accumulating", "--accumulate 2 --at 5", 2, [1], step=2),
    _speech(
        "speech-extra",
        "--rare 1",
        3,
        [1],
        modules=AUDIO[:1],
        values={(WAVEFORM, 0): "None", (WAVEFORM, 1): "Tensor[2, 5, 24]"},
    ),
    _router("router", "", 3, [1], [1]),
    _router("router-last-expert", f"--idle 3 {NO_PREFETCH}", 2, [1], [3], on_nccl=_ONE_OF),
    _router("router-backward", NO_PREFETCH, 2, [1], [1], on_nccl=_ONE_OF),
    _router("router-step-0", "--at 0", 2, [1], [1], step=0),
    _router("router-two-ways", "--odd 1,2 --idle 0 --spread 1", 3, [1, 2], [1, 2]),
    Scenario(
        "depth",
        "depth_script.py",
        2,
        DIVERGENT,
        [1],
        ["range_finder"],
        values={("depth", 1): "None", ("depth", 0): "Tensor[3, 20]"},
        fix="dummy",
        launchers=("torchrun",),
    ),
    Scenario("layer-drop", "layer_drop.py", 3, DIVERGENT, [1], ["blocks.3"], fix="decide"),
    Scenario(
        "adapter",
        "other_paths.py --way adapter",
        3,
        DIVERGENT,
        [1],
        ["adapted.adapters.prose", "adapted.adapters.code"],
        marker="parts by adapter",
        values={("language", 1): "'code'", ("language", 0): "'prose'"},
        fix="leaf",
    ),
    Scenario(
        "count",
        "other_paths.py --way count",
        2,
        DIVERGENT,
        [1],
        ["tiled.reader"],
        marker="parts by count",
        values={("tiles", 1): "list of 3", ("tiles", 0): "list of 2"},
        fix="leaf",
    ),
    Scenario(
        "count-no-prefetch",
        f"other_paths.py --way count {NO_PREFETCH}",
        2,
        DIVERGENT,
        [1],
        ["tiled.reader"],
        marker="parts by count",
        fix="leaf",
    ),
    _tiles("tiles-more", 3, 2, fix="dummy rounds"),
    _tiles("tiles-second", 2, 1, modules=LOOPED[:1], on_nccl={"modules": LOOPED}),
    _tiles("tiles-fewer-unseen", 2, 5, kept=0, confidence="medium"),
    Scenario("gradient", "other_paths.py --way gradient", 2, DIVERGENT, [1], ["critic"], marker="parts by gradient"),
    Scenario(
        "trainer",
        "trainer_vlm.py",
        2,
        DIVERGENT,
        [1],
        ["model.vision_tower", "model.multi_modal_projector"],
        marker=None,
        imports="trainers",
        recorded=False,
        values={("pixel_values", 1): "None", ("pixel_values", 0): "Tensor[2, 3, 8, 8]"},
        fix="collator",
        launchers=("deepspeed",),
    ),
    Scenario(
        "trainer-qwen",
        "trainer_vlm.py --family qwen",
        2,
        DIVERGENT,
        [1],
        ["model.visual"],
        marker=None,
        imports="trainers",
        recorded=False,
        fix="collator",
    ),
    _router(
        "router-order-lost",
        "--together 1 --idle 2",
        2,
        [1],
        [2],
        confidence="medium",
        # With neither an order nor counters, only a record of the calls would tell the sides apart.
        on_nccl={"suspects": [0, 1], "modules": [], "marker": None, "fix": None},
    ),
    Scenario(
        "order",
        "other_paths.py --way order",
        3,
        DIVERGENT,
        [1],
        ["left"],
        marker="parts by order",
        fix="decide",
        on_nccl={"modules": ["left", "right"]},
    ),
    Scenario("generate", "sample_replies.py", 3, GENERATE, [1], fix="synced_gpus", imports="trainers"),
]
