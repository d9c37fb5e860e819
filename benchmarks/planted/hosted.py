"""The training script of a job whose loop is the transformers Trainer's or Lightning's."""

import re

from benchmarks.planted.plan import Plan
from benchmarks.planted.skeleton import SHUT_DOWN, forward, guarded, loader
from benchmarks.planted.source import nest


def _spelled(code: str, **expressions: str) -> str:
    return re.sub(r"\$(\w+)", lambda found: expressions.get(found[1], found[0]), code)


def trainer_script(plan: Plan) -> str:
    place = {"rank": "self.args.process_index", "world": "self.args.world_size", "nth": "(self.state.global_step + 1)"}
    in_main = {"rank": "args.process_index", "world": "args.world_size"}
    backend = 'use_cpu=True, ddp_backend="gloo", ddp_find_unused_parameters=False'
    if plan.framework.family == "zero3":
        backend = 'ddp_backend="gloo", deepspeed="$ds_config.json"'
        # With DeepSpeed and no GPU, TrainingArguments takes every rank for rank 0 of 1.
        in_main = {"rank": "dist.get_rank()", "world": "dist.get_world_size()"}
        place |= in_main
    mark = "  #!" if plan.short_shards else ""
    return nest(
        f"""
        class $Runner(transformers.Trainer):
            def get_train_dataloader(self):
                return {_spelled(loader(plan), **place)}{mark}

            def compute_loss(self, $model, $batch, **kwargs):
                <forward>
                return $loss

            def training_step(self, $model, $batch, *args, **kwargs):
                $track("step")
                <before>
                $loss = super().training_step($model, $batch, *args, **kwargs)
                <after>
                return $loss


        def $main():
            $track("start")
            <before_init>
            <init>
            args = transformers.TrainingArguments(
                "out", num_train_epochs={plan.epochs}, per_device_train_batch_size={plan.batch_size},
                save_strategy="no", report_to=[], disable_tqdm={plan.rng.random() < 0.5},
                {backend},
            )
            <setup>
            $model = {plan.model}
            $optimizer = torch.optim.AdamW($model.parameters(), lr=1e-3)
            trainer = $Runner($model, args, train_dataset=$Shard({in_main["rank"]}), optimizers=($optimizer, None))
            <training>
            <shut_down>


        if __name__ == "__main__":
            $main()
        """,
        forward=_spelled(f"{forward(plan)}\n{plan.code('after_loss')}", **place),
        before=_spelled(plan.code("step_start"), **place),
        after=_spelled(f"{plan.code('after_backward')}\n{plan.code('step_end')}", **place),
        before_init=plan.code("before_init"),
        init=plan.framework.init,
        setup=_spelled(plan.code("setup"), **in_main),
        training=guarded(plan, f"trainer.train(){mark}"),
        shut_down=SHUT_DOWN,
    )


def lightning_script(plan: Plan) -> str:
    mark = "  #!" if plan.short_shards else ""
    module = nest(
        f"""
        class $Runner(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                $model = {plan.model}

            def setup(self, stage):
                <setup>
                self.$loader = {loader(plan)}{mark}

            def train_dataloader(self):
                return self.$loader

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters(), lr=1e-3)

            def training_step(self, $batch, $step):
                $track("step")
                <step>
                return $loss

            def on_train_batch_end(self, outputs, $batch, $step):
                $loss = outputs["loss"]
                <after>
        """,
        setup=plan.code("setup"),
        step="\n".join(filter(None, [plan.code("step_start"), forward(plan), plan.code("after_loss")])),
        after=f"{plan.code('after_backward')}\n{plan.code('step_end')}",
    )
    place = {"rank": "self.global_rank", "world": "self.trainer.world_size", "nth": "($step + 1)"}
    return nest(
        f"""
        <module>


        if __name__ == "__main__":
            $track("start")
            <before_init>
            trainer = lightning.Trainer(
                accelerator="cpu", devices={plan.world}, strategy="ddp", max_epochs={plan.epochs}, logger=False,
                use_distributed_sampler=False, enable_checkpointing=False, enable_progress_bar=False,
            )
            <training>
            <shut_down>
        """,
        module=_spelled(module, model="self.$model", **place),
        before_init=plan.code("before_init"),
        training=guarded(plan, f"trainer.fit($Runner()){mark}"),
        shut_down=SHUT_DOWN,
    )
