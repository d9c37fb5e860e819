"""Healthy code that resembles a fault."""

from benchmarks.planted.plan import Plan


def rank_zero_logging(plan: Plan) -> None:
    plan.add("step_end", 'if $rank == 0:\n    print(f"step {$nth} loss {$loss.item():.4f}", flush=True)')


def harmless_continue(plan: Plan) -> None:
    plan.add("step_last", 'if $nth % 5:\n    continue\nprint(f"[{$rank}] {$loss.item():.3f}", flush=True)')


def loss_all_reduce(plan: Plan) -> None:
    plan.add("step_end", "${mean_loss|running|shown} = $loss.detach().clone()\ndist.all_reduce($mean_loss)")


def heartbeat_thread(plan: Plan) -> None:
    pause = plan.rng.choice(["time.sleep(1)", "threading.Event().wait(2)"])
    plan.add(
        "helpers",
        f"""
        def ${{heartbeat|keep_alive|pulse}}():
            while True:
                os.utime(".")
                {pause}
        """,
    )
    plan.add("setup", "threading.Thread(target=$heartbeat, daemon=True).start()")


def loader_workers(plan: Plan) -> None:
    plan.workers = plan.workers or plan.rng.randint(1, 2)


def distract(plan: Plan) -> None:
    for distractor in (rank_zero_logging, harmless_continue, loss_all_reduce, heartbeat_thread, loader_workers):
        if plan.rng.random() < 0.35:
            distractor(plan)
