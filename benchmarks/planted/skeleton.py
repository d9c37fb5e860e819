"""The training script of a job that has its own loop, in one of several layouts."""

import re

from benchmarks.planted.plan import Plan
from benchmarks.planted.source import nest

SHUT_DOWN = '$track("end")\ndist.barrier()\ndist.destroy_process_group()'
_STATE = ("rank", "world", "model", "optimizer", "loader", "replicas", "accelerator", "pair")


def loader(plan: Plan) -> str:
    workers = f", num_workers={plan.workers}" if plan.workers else ""
    return f"DataLoader($Shard($rank), batch_size={plan.batch_size}, collate_fn=$collate{workers})"


def forward(plan: Plan) -> str:
    argument = f", {plan.forward_argument[1]}" if plan.forward_argument else ""
    call = f'$model($batch["x"]{argument})'
    return plan.loss or f'${{output|pred|y_hat}} = {call}\n$loss = F.${{mse_loss|l1_loss}}($output, $batch["y"])'


def guarded(plan: Plan, training: str) -> str:
    cleanup = plan.code("cleanup")
    return nest("try:\n    <training>\n<cleanup>", training=training, cleanup=cleanup) if cleanup else training


def _loop(plan: Plan, body: str) -> str:
    mark = "  #!" if plan.short_shards else ""
    from_zero, from_one = "($step + 1)", "$step"
    heads = [
        (f"for $step, $batch in enumerate($loader):{mark}", from_zero),
        (f"for $step, $batch in enumerate($loader, 1):{mark}", from_one),
        (
            f"$stream = iter($loader)\nfor $step in range(len($loader)):{mark}\n    $batch = next($stream)",
            from_zero,
        ),
        (
            f"$stream, $step = iter($loader), 0\nwhile ($batch := next($stream, None)) is not None:{mark}\n"
            "    $step += 1",
            from_one,
        ),
    ]
    head, nth = plan.rng.choice(heads)
    loop = nest("<head>\n    <body>", head=head, body=body.replace("$nth", nth))
    return nest(f"for $epoch in range({plan.epochs}):\n    <loop>", loop=loop) if plan.epochs > 1 else loop


def _top_level(prepare: str, training: str) -> str:
    return f"{prepare}\n\n{training}\n\n{SHUT_DOWN}"


def _one_function(prepare: str, training: str) -> str:
    return nest(
        """
        def $main():
            <body>


        if __name__ == "__main__":
            $main()
        """,
        body=_top_level(prepare, training),
    )


def _two_functions(prepare: str, training: str) -> str:
    state = ", ".join(f"${name}" for name in _STATE if re.search(rf"\${name}\b", training))
    train = nest(f"def $train({state}):\n    <training>", training=training)
    return f"{train}\n\n\n{_one_function(prepare, f'$train({state})')}"


def _trainer_class(prepare: str, training: str) -> str:
    script = nest(
        """
        class $Runner:
            def __init__(self):
                <prepare>

            def $train(self):
                <training>


        if __name__ == "__main__":
            $Runner().$train()
            <shut_down>
        """,
        prepare=prepare,
        training=training,
        shut_down=SHUT_DOWN,
    )
    return re.sub(rf"\$({'|'.join(_STATE)})\b", r"self.$\1", script)


def open_loop_script(plan: Plan) -> str:
    framework = plan.framework
    place = plan.rng.choice(
        ["dist.get_rank(), dist.get_world_size()", 'int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])']
    )
    prepare = [
        '$track("start")',
        plan.code("before_init"),
        framework.init,
        f"$rank, $world = {place}",
        plan.code("setup"),
        f"torch.manual_seed({plan.rng.randrange(1000)})",
        f"$model = {plan.model}",
        framework.wrap,
        plan.code("after_wrap"),
        f"$loader = {loader(plan)}",
    ]
    body = [
        '$track("step")',
        plan.code("step_start"),
        forward(plan),
        plan.code("after_loss"),
        framework.backward,
        plan.code("after_backward"),
        framework.update,
        plan.code("step_end"),
        plan.code("step_last"),
    ]
    layout = plan.rng.choice([_top_level, _one_function, _two_functions, _trainer_class])
    return layout("\n".join(filter(None, prepare)), guarded(plan, _loop(plan, "\n".join(filter(None, body)))))
