"""PyTorch Lightning, under both of its names."""

import re

from hangdoc.diagnose.model.roles import Framework, Hooks, Meaning, Role

_PACKAGE = r"(pytorch_lightning|lightning/pytorch)/"
_EPOCH = _PACKAGE + r"loops/.*training_epoch_loop\.py"
FRAMEWORK = Framework(((_EPOCH, "advance", Meaning(Role.FRAMEWORK_STEP)),), ("lightning", "pytorch_lightning"))
AVERAGES_A_METRIC = re.compile(_PACKAGE + r"trainer/connectors/logger_connector/result\.py")


def _passes(hook: str, is_the_modules: bool) -> tuple[str, ...]:
    first = () if is_the_modules else ("trainer", "pl_module")
    if hook.endswith("_batch_end"):
        return *first, "outputs", "batch", "batch_idx"
    return (
        (*first, "batch", "batch_idx")
        if hook.endswith(("_batch_start", "_step")) and "optimizer" not in hook
        else first
    )


HOOKS = Hooks(
    runs_in=re.compile(_PACKAGE + r"trainer/trainer\.py"),
    called=re.compile(r"(training|validation|optimizer)_step|on_(?!test|predict|exception|(train|fit)_end)\w+"),
    passes=_passes,
    flags={"should_stop": "stop"},
    on_any_rank="{holder}.strategy.reduce_boolean_decision({flag}, all=False)",
)
