"""Ranks whose collectives do not match."""

from tests.support.scenarios.scenario import STEP_IS_LOST, Scenario

CONDITIONAL, UNEVEN, FSDP = "rank-conditional-collective", "uneven-steps", "fsdp-divergent-module"
UNUSED, P2P, MISMATCH = "unused-parameters", "p2p-deadlock", "collective-mismatch"


def _scenario(name, command, finding, suspects, marker, ranks=3, **more):
    imports = "trainers" if "hosted" in command or "replies" in command else "deepspeed"
    return Scenario(name, command, ranks, finding, suspects, marker=marker, imports=imports, **more)


def _main_only(work, strategy, marker, options="", **more):
    name = f"main-{work}-{strategy}{'-passed' * bool(options)}"
    command = f"main_only.py --work {work} --strategy {strategy} {options}"
    return _scenario(name, command, CONDITIONAL, [0], marker, **{"fix": "every rank", **more})


def _uneven(flaw, strategy, marker, step, options="", **more):
    name = f"uneven-{flaw}-{strategy}{'-plain' * bool(options)}"
    command = f"uneven.py --flaw {flaw} --strategy {strategy} {options}"
    return _scenario(name, command, UNEVEN, [1], marker, step=step, **{"fix": "agree", **more})


def _head(strategy, finding, name="", options="", suspects=(1,), **more):
    command = f"optional_head.py --strategy {strategy} {options}"
    return _scenario(f"head-{strategy}{name}", command, finding, list(suspects), "parts", modules=["reader"], **more)


def _hosted(host, flaw, finding, suspects, marker, **more):
    command, step = (
        f"hosted.py --host {host} --flaw {flaw}",
        3 + (flaw == "short" or (flaw == "logs" and host != "accelerate")),
    )
    return _scenario(f"{host}-{flaw}", command, finding, suspects, marker, step=step, **more)


def _hooked(host, flaw, finding, suspects, marker, fix, step=4, **more):
    command = f"hooked.py --host {host} --flaw {flaw}"
    return Scenario(
        f"hook-{host}-{flaw}", command, 2, finding, suspects, [], marker, fix=fix, step=step, imports="adapters", **more
    )


def _own_loop(flaw, finding, marker, strategy="ddp", ranks=2, **more):
    suspects, fix = ([1], "agree") if finding == UNEVEN else ([0], "every rank")
    command = f"own_loop.py --flaw {flaw} --strategy {strategy}"
    return Scenario(f"own-{flaw}", command, ranks, finding, suspects, [], marker, fix=fix, imports="adapters", **more)


def _on_purpose(way, finding, suspects, marker, confidence, says, **more):
    alike = {"verdict": "waiting", "step": None, "imports": "torch", "unlike": (CONDITIONAL, MISMATCH) * (not suspects)}
    alike |= more
    command = f"on_purpose.py --way {way}"
    return Scenario(
        f"purpose-{way}", command, 2, finding, suspects, [], marker, confidence=confidence, says=(says,), **alike
    )


SCENARIOS = [
    _on_purpose("bare", "engine-stall", [], "polls", "high", "has not come to take the next weights"),
    _on_purpose("afar", "unknown", [], "sends", "low", "Rank 0 is in broadcast, in a process group made by hand"),
    _on_purpose("named", "engine-stall", [], "polls", "high", "has not come to take the next weights"),
    _on_purpose(
        "thread",
        CONDITIONAL,
        [0],
        None,
        "medium",
        "Rank 1 may yet make the missing call, from another",
        gloo_only="on one stream the late call queues behind the barrier, which is a real deadlock",
    ),
    _main_only("save", "fsdp", "saves", unlike=(FSDP,)),
    _main_only("save", "fsdp", "saves", "--meet 0", unlike=(FSDP, UNEVEN), confidence="medium", step=4),
    _main_only("checkpoint", "zero2", "checkpoints", step=4),
    _main_only("evaluate", "fsdp2", "evaluates"),
    _main_only("evaluate", "zero3", "evaluates", step=4, unlike=("zero3-divergent-module",)),
    _main_only("metric", "ddp", "averages", unlike=(MISMATCH,)),
    _scenario(
        "mismatch",
        "plain_mismatch.py",
        CONDITIONAL,
        [1],
        "parts",
        fix="every rank",
        gloo_only="to NCCL its all_reduce of one float is a barrier, so the other ranks finish",
    ),
    _scenario("mismatch-in-ddp", "plain_mismatch.py --ddp 1", CONDITIONAL, [1], "parts", unlike=(UNUSED,)),
    _scenario(
        "lookalike-generate-alone",
        "sample_replies.py --alone 1",
        CONDITIONAL,
        [1],
        "alone",
        unlike=("zero3-unsynced-generate",),
    ),
    _hosted("trainer", "logs", CONDITIONAL, [0], "trainer", fix="every rank"),
    _hosted("accelerate", "logs", CONDITIONAL, [0], "accelerate", fix="every rank"),
    _hosted("lightning", "logs", CONDITIONAL, [0], "lightning", fix="every rank"),
    _uneven("short", "ddp", "runs out", 4, values={("len(loader)", 1): "4", ("len(loader)", 0): "6"}, unlike=(UNUSED,)),
    _uneven("short", "zero1", "ends first", 4, "--plain 1"),
    _uneven("nan", "ddp", "skips", 5, on_nccl=STEP_IS_LOST),
    _uneven("nan", "fsdp2", "skips", 3, unlike=(FSDP,)),
    _uneven("nan", "zero3", "skips", 5, unlike=("zero3-divergent-module",)),
    _uneven("corrupt", "zero2", "catches", 5),
    _uneven("target", "fsdp", "leaves", None),
    _scenario(
        "lookalike-leave",
        "zero3_lookalikes.py --trouble leave --prefetch 0 --reuse 0",
        UNEVEN,
        [1],
        "leaves",
        fix="agree",
        unlike=("zero3-divergent-module",),
    ),
    _hosted("trainer", "short", UNEVEN, [1], None),
    _hosted(
        "accelerate",
        "short",
        UNEVEN,
        [1],
        "runs out",
        fix="agree",
        # The others' hosts leave the function that trains, and DDP's calls have no stack to lead back to it.
        on_nccl={"finding": MISMATCH, "confidence": "medium", "marker": None, "fix": None, **STEP_IS_LOST},
    ),
    _hosted("lightning", "short", UNEVEN, [1], None),
    # The rank that stopped has left the function that held its Trainer.
    _hooked("lightning", "stop", UNEVEN, [1], "lightning stops", "agree", confidence="medium"),
    _hooked("lightning", "metric", CONDITIONAL, [0], "lightning averages", "every rank", 6, unlike=(UNEVEN,)),
    _hooked("lightning", "seen", MISMATCH, [1], "lightning sees", "without sync_dist", 6, unlike=(UNEVEN,)),
    _hooked(
        "trainer", "stop", UNEVEN, [1], "trainer stops", "agree", values={("control.should_training_stop", 1): "True"}
    ),
    _hooked("trainer", "first", UNEVEN, [0], "trainer leads", "agree"),
    _hooked("trainer", "evaluate", MISMATCH, [1], "trainer evaluates", "agree", unlike=(UNEVEN,)),
    _own_loop("forward", UNEVEN, "catches", step=None),
    _own_loop("backward", UNEVEN, "catches", step=None),
    _own_loop("gather", CONDITIONAL, "gathers", ranks=3),
    _own_loop("skip", UNEVEN, "skips", step=5),
    _own_loop("state", CONDITIONAL, "saves the state", ranks=3),
    _head("fsdp", FSDP, fix="dummy", unlike=(UNUSED,)),
    _head("fsdp2", FSDP, fix="dummy"),
    _head("fsdp2", FSDP, "-most", "--odd 0,2", suspects=(0, 2)),
    _head("ddp", UNUSED, fix="find_unused_parameters", unlike=(UNEVEN, MISMATCH)),
    _head("ddp", UNUSED, "-stepped", "--late 1 --odd 0,2", suspects=(0, 2)),
    _head("zero1", UNUSED, fix="dummy"),
    _hosted("trainer", "unused", UNUSED, [1], "parts", modules=["side"], fix="find_unused_parameters"),
    _hosted("accelerate", "unused", UNUSED, [1], "parts", modules=["side"], fix="find_unused_parameters"),
    _hosted(
        "lightning",
        "unused",
        UNUSED,
        [1],
        "parts",
        modules=["heads.side"],
        fix="find_unused_parameters",
        on_nccl={"step": 4},
    ),
    _scenario("p2p-exchange", "exchange.py", P2P, [0, 1], "parts", fix="together", unlike=(CONDITIONAL, MISMATCH)),
    _scenario("p2p-ring", "ring.py", P2P, [0, 1, 2], "parts", on_nccl=STEP_IS_LOST),
    _scenario("p2p-slow-stage", "ring.py --slow 1", "busy-rank", [1], "sleeps", verdict="waiting", unlike=(P2P,)),
    _scenario(
        "crossed-kind",
        "crossed.py --way kind",
        MISMATCH,
        [1],
        "broadcasts",
        fix="decide",
        unlike=(CONDITIONAL,),
        on_nccl=STEP_IS_LOST,
    ),
    _scenario("crossed-group", "crossed.py --way group", MISMATCH, [1], "crosses", on_nccl=STEP_IS_LOST),
]
# On gloo these crash over sizes.
ONLY_ON_NCCL = [
    # Its gathers pair with those of the next forward pass, so it returns.
    _own_loop("adapter", CONDITIONAL, "saves the adapter", "fsdp", confidence="medium", step=4),
    _own_loop("shards", CONDITIONAL, "saves shards", "fsdp2"),
    _hooked("grpo", "gather", MISMATCH, [1], "reward gathers", "every rank", 3, confidence="medium"),
]
