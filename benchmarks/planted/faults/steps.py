"""Ranks that take fewer steps than the others."""

from benchmarks.planted.frameworks import of, with_open_loop
from benchmarks.planted.plan import Fault, Plan


def poison(plan: Plan) -> None:
    """Makes the loss NaN in the suspects' batch."""
    plan.column("weight", 1.0, float("nan"))
    plan.add("after_loss", '$loss = $loss * torch.tensor($batch["weight"]).mean()')


def shorter_shard(plan: Plan) -> None:
    plan.short_shards = True


def skip_on_nan(plan: Plan) -> None:
    poison(plan)
    test = plan.rng.choice(["torch.isnan($loss)", "not torch.isfinite($loss)", "$loss.isnan().any()"])
    plan.add("after_loss", f"if {test}:  #!\n    continue  #!")


def skip_on_a_caught_error(plan: Plan) -> None:
    plan.column("meta", '{"lang": "en"}', '{"lang": "e')
    plan.add(
        "step_start",
        """
        try:
            ${details|annotations|side_info} = [json.loads(each) for each in $batch["meta"]]  #!
        except ValueError:  #!
            print("skipping a corrupt batch")
            continue  #!
        """,
    )


def local_early_stop(plan: Plan) -> None:
    plan.column("seconds_of_audio", 4, 4000)
    plan.add("step_end", 'if sum($batch["seconds_of_audio"]) > 3600:  #!\n    break  #!')


FAULTS = (
    Fault("uneven-steps", shorter_shard, first_step=1),
    # Under sharding, a forward without its backward gathers the wrong sizes, and gloo crashes.
    Fault("uneven-steps", skip_on_nan, with_open_loop(of("plain", "ddp", "zero1", "zero2"))),
    Fault("uneven-steps", skip_on_a_caught_error, with_open_loop()),
    Fault("uneven-steps", local_early_stop, with_open_loop()),
)
