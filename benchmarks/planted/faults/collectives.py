"""Collectives and messages that the job's own code gets wrong."""

from benchmarks.planted.frameworks import REPLICATED, SHARDED, of, with_open_loop
from benchmarks.planted.plan import Fault, Plan


def another_operation_for_outliers(plan: Plan) -> None:
    plan.column("score", 0.3, 97.0)
    plan.add(
        "step_end",
        """
        ${worst|peak|top_score} = torch.tensor(max($batch["score"]))
        if $worst > 10:  #!
            dist.all_gather([torch.zeros(()) for _ in range($world)], $worst)  #!
        else:
            dist.all_reduce($worst)  #!
        """,
    )


def metrics_in_the_order_of_the_data(plan: Plan) -> None:
    plan.column("tasks", ["count", "spread"], ["spread", "count"])
    plan.add(
        "helpers",
        """
        def ${sync_metrics|reduce_stats|pool_results}(metrics):
            for name, number in metrics.items():  #!
                if name == "count":
                    dist.all_reduce(number)  #!
                else:
                    dist.all_gather([torch.empty_like(number) for _ in range(dist.get_world_size())], number)  #!
        """,
    )
    plan.add("step_end", '$sync_metrics({task: torch.ones(1) for task in $batch["tasks"][0]})  #!')


def checkpoint_by_local_token_count(plan: Plan) -> None:
    plan.column("tokens", 100, 90_000)
    plan.add(
        "step_end",
        """
        if sum($batch["tokens"]) > 50_000:  #!
            torch.save({"step": $nth}, f"progress-{$rank}.pt")
            dist.barrier()  #!
        """,
    )


def another_group(plan: Plan) -> None:
    plan.column("source", "web", "private")
    plan.add("setup", "${pair|node_group|neighbours}, _ = dist.new_subgroups(2)")
    plan.add(
        "step_end",
        """
        ${scope|audience} = $pair if "private" in $batch["source"] else None  #!
        dist.all_reduce($batch["x"].mean(0), group=$scope)  #!
        """,
    )


def _chore(plan: Plan, code: str, *, then_barrier: bool = True) -> None:
    """Has one rank run a line: under a nested `if`, a joint one, or a flag."""
    chosen = plan.on_one_rank()
    after = "\n    dist.barrier()" if then_barrier else ""
    forms = [
        f"if {plan.due()}:\n    if {chosen}:  #!\n        {code}  #!{after}",
        f"${{is_main|leader|is_master}} = {chosen}\nif {plan.due()}:\n    if $is_main:  #!\n        {code}  #!{after}",
        f"if {chosen} and {plan.due()}:  #!\n    {code}  #!" + (f"\nif {plan.due()}:{after}" if after else ""),
    ]
    plan.add("step_end", plan.rng.choice(forms))


def barrier_in_the_save(plan: Plan) -> None:
    plan.add(
        "helpers",
        """
        def ${save_progress|write_state|snapshot}(number):
            torch.save({"step": number}, "latest.pt")
            dist.barrier()  #!
        """,
    )
    _chore(plan, "$save_progress($nth)", then_barrier=False)


def metric_on_one_rank(plan: Plan) -> None:
    plan.add(
        "helpers",
        """
        def ${global_mean|average|across_ranks}(number):
            number = number.detach().clone()
            dist.all_reduce(number)  #!
            return number.item() / dist.get_world_size()
        """,
    )
    _chore(plan, 'print("mean loss", $global_mean($loss))')


def whole_state_on_one_rank(plan: Plan) -> None:
    saves = {
        "fsdp": 'torch.save($model.state_dict(), "weights.pt")',
        "fsdp2": 'torch.save(get_model_state_dict($model, options=StateDictOptions(full_state_dict=True)), "w.pt")',
    }
    if plan.framework.family in saves:
        _chore(plan, saves[plan.framework.family])
    else:
        # The engine's save begins with a barrier, which one of the job's own would meet.
        _chore(plan, '$model.save_checkpoint("checkpoints")', then_barrier=False)


def evaluation_on_one_rank(plan: Plan) -> None:
    plan.add(
        "helpers",
        """
        @torch.no_grad()
        def ${evaluate|validate|score_holdout}(candidate, held_out):
            return F.mse_loss(candidate(held_out["x"]), held_out["y"]).item()  #!
        """,
    )
    _chore(plan, 'print("validation", $evaluate($model, $batch))')


def early_return_on_other_ranks(plan: Plan) -> None:
    plan.suspects = [0]
    plan.add(
        "helpers",
        """
        def ${write_report|dump_predictions|summarise}(local):
            if dist.get_rank() != 0:  #!
                return
            everyone = [None] * dist.get_world_size()
            dist.all_gather_object(everyone, local)  #!
            print(everyone)
        """,
    )
    plan.add("step_end", f"if {plan.due()}:\n    $write_report($loss.item())  #!")


def ring_in_one_order(plan: Plan) -> None:
    plan.on_every_rank()
    calls = ["dist.send(outgoing, (here + 1) % size)", "dist.recv(incoming, (here - 1) % size)"]
    plan.rng.shuffle(calls)
    plan.add(
        "helpers",
        f"""
        def ${{pass_on|ring_shift|rotate}}(outgoing, here, size):
            incoming = torch.empty_like(outgoing)
            {calls[0]}  #!
            {calls[1]}
            return incoming
        """,
    )
    plan.add("step_start", f'if {plan.due()}:\n    $batch["y"] = $pass_on($batch["y"], $rank, $world)')


def partners_that_both_listen(plan: Plan) -> None:
    first = plan.rng.randrange(0, plan.world, 2)
    plan.suspects = [first, first + 1]
    # The longer batch is meant to go first, and nobody thought of a tie.
    plan.column("length", None, 64)
    plan.add(
        "step_start",
        """
        ${partner|buddy|other} = $rank ^ 1
        ${theirs|borrowed} = torch.empty_like($batch["x"])
        if ($batch["length"][0] or $rank) > ($batch["length"][0] or $partner):  #!
            dist.send($batch["x"], $partner)
            dist.recv($theirs, $partner)
        else:
            dist.recv($theirs, $partner)  #!
            dist.send($batch["x"], $partner)
        """,
    )


FAULTS = (
    Fault("collective-mismatch", another_operation_for_outliers, minority=True),
    Fault("collective-mismatch", metrics_in_the_order_of_the_data, minority=True),
    Fault("collective-mismatch", checkpoint_by_local_token_count, minority=True),
    Fault("collective-mismatch", another_group, with_open_loop(REPLICATED), worlds=(4,), minority=True),
    Fault("rank-conditional-collective", barrier_in_the_save),
    Fault("rank-conditional-collective", metric_on_one_rank),
    Fault("rank-conditional-collective", whole_state_on_one_rank, with_open_loop((*SHARDED, *of("zero2")))),
    Fault("rank-conditional-collective", evaluation_on_one_rank, SHARDED),
    Fault("rank-conditional-collective", early_return_on_other_ranks, REPLICATED),
    Fault("p2p-deadlock", ring_in_one_order),
    Fault("p2p-deadlock", partners_that_both_listen, worlds=(2, 4)),
)
