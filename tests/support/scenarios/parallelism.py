"""Jobs in which healthy ranks differ: pipelines, and models that are split by tensors or hold experts."""

from tests.support.scenarios.collectives import CONDITIONAL, FSDP, MISMATCH, P2P, UNEVEN, UNUSED
from tests.support.scenarios.scenario import STEP_IS_LOST, Scenario

_WAITS = {"finding": "busy-rank", "verdict": "waiting", "marker": "sleeps"}


def _evaluate_on_every_stage(printed, folder):
    script = folder / "staged_engine.py"
    script.write_text(script.read_text().replace("engine.is_last_stage() and ", ""))


SCENARIOS = [
    Scenario(
        "stages-world",
        "staged.py --flaw world",
        4,
        CONDITIONAL,
        [2, 3],
        marker="reports",
        fix="the group of the ranks",
        unlike=(P2P, MISMATCH),
        says=(r"Only ranks 2-3 \(pp 1\) call", r"ranks 0-1 \(pp 0\) wait for ranks 2-3, in .* along pp"),
        on_nccl=STEP_IS_LOST,
    ),
    Scenario(
        "stages-short",
        "staged.py --flaw short",
        4,
        UNEVEN,
        [1],
        marker="runs out",
        values={("len(batches)", 1): "3", ("len(batches)", 0): "6"},
        fix="agree",
        unlike=(P2P, UNUSED),
        says=(r"ran out of batches, and rank 0 \(pp 0, dp 0\) still", r"rank 3 .* waits for rank 1, .* along pp"),
        on_nccl={
            "confidence": "medium",
            "says": ("ran out of batches, and ranks 0,2-3 still", r"rank 3 .* waits for rank 1, .* along pp"),
            **STEP_IS_LOST,
        },
    ),
    Scenario(
        "stages-branch-fsdp2",
        "staged.py --flaw branch --strategy fsdp2 --odd 3",
        4,
        FSDP,
        [3],
        modules=["extra"],
        fix="dummy",
        says=(r"Rank 3 \(pp 1, dp 1\) skipped extra, which rank 2 \(pp 1, dp 0\) ran",),
        # The units are of one size, so their gathers pair. FSDP's streams may let the transfers overtake them.
        on_nccl={
            "verdict": "inconclusive",
            "finding": MISMATCH,
            "confidence": "medium",
            "suspects": [0, 1, 2, 3],
            "modules": [],
            "marker": None,
            "fix": None,
            "says": ("Ranks 0-3 wait for each other across groups",),
            **STEP_IS_LOST,
        },
    ),
    Scenario(
        "stages-sleep",
        "staged.py --flaw sleep --odd 3",
        4,
        suspects=[3],
        **_WAITS,
        unlike=(P2P, UNUSED),
        says=(r"rank 0 .* waits for rank 2, .* along pp", r"rank 2 .* waits for rank 3, .* along dp"),
    ),
    Scenario(
        "slices-sleep",
        "sliced.py --flaw sleep",
        4,
        suspects=[1],
        **_WAITS,
        unlike=(MISMATCH,),
        says=(r"rank 2 \(dp 1, tp 0\) waits for rank 0, in all_reduce along dp", r"rank 0 .* waits for rank 1"),
        on_nccl={
            "says": (r"rank 2 .* for rank 0, in an earlier all_reduce along dp", r"rank 0 .* for rank 1, .* along tp")
        },
    ),
    Scenario(
        "experts-empty",
        "sliced.py --flaw empty --axis ep",
        4,
        MISMATCH,
        [1],
        marker="routes",
        values={("tokens", 1): "0", ("tokens", 0): "4"},
        says=(r"rank 0 \(dp 0, ep 0\) is in all_to_all", r"ranks 2-3 \(dp 1\) wait for ranks 0-1, .* along dp"),
        on_nccl={"values": {("options.axis == 'ep' and tokens", 1): "false"}, **STEP_IS_LOST},
    ),
    Scenario(
        "engine-eval",
        "staged_engine.py --flaw eval",
        4,
        CONDITIONAL,
        [2, 3],
        marker="evaluates",
        step=4,
        fix="on every rank",
        mend=_evaluate_on_every_stage,
        says=(r"Only ranks 2-3 \(pp 1\) call engine.eval_batch\(\), which needs ranks 0-1 \(pp 0\)",),
    ),
    Scenario(
        "engine-sleep",
        "staged_engine.py --flaw sleep --odd 3",
        4,
        suspects=[3],
        **_WAITS,
        says=(r"rank 0 .* waits for rank 1, in all_reduce along dp", r"rank 1 .* waits for rank 3, in recv along pp"),
        on_nccl={"says": (r"rank 0 .* for rank 1, .* along dp", r"rank 1 .* for rank 3, in an earlier recv along pp")},
    ),
]
