"""transformers, with accelerate, peft and datasets."""

import re

from hangdoc.diagnose.model.roles import Framework, Hooks, Meaning, Role, Table
from hangdoc.evidence.snapshot import Frame

_TRAINER = r"transformers/trainer(_seq2seq)?\.py"
_TOKENIZERS = r"transformers/(tokenization|image_processing|feature_extraction|processing)_|datasets/"

_TABLE: Table = (
    (r"transformers/generation(/utils|_utils)\.py", ".*", Meaning(Role.GENERATE)),
    (_TRAINER, r"training_step", Meaning(Role.TRAINER_STEP, "training")),
    (_TRAINER, r"prediction_step|_run_epoch|.*_loop", Meaning(Role.TRAINER_STEP)),
    (_TRAINER, r"train", Meaning(Role.TRAINER_LOOP)),
    (r"transformers/dynamic_module_utils\.py", r"resolve_trust_remote_code", Meaning(Role.PROMPT, "question")),
    (r"transformers/modeling_utils\.py", "save_pretrained", Meaning(Role.HOST_WORK, "saving")),
    (r"transformers/modeling_utils\.py", "from_pretrained", Meaning(Role.HOST_WORK, "loading weights")),
    (r"datasets/utils/py_utils\.py", "iflatmap_unordered", Meaning(Role.WORKER_POLL)),
    (_TOKENIZERS, ".*", Meaning(Role.HOST_WORK, "preparing data")),
)  # fmt: skip
FRAMEWORK = Framework(_TABLE, ("transformers", "accelerate", "peft"))
HOOKS = Hooks(
    runs_in=re.compile(_TRAINER),
    # A callback's events, what a subclass overrides, and an object that serves as a reward.
    called=re.compile(r"on_(?!predict$|train_end|push)\w+|compute_loss|training_step|_?log|_maybe_log\w+|__call__"),
    passes=lambda hook, _: ("args", "state", "control") * hook.startswith("on_"),
    flags={
        **dict.fromkeys(("should_training_stop", "should_epoch_stop"), "stop"),
        **{f"should_{purpose}": purpose for purpose in ("evaluate", "save", "log")},
    },
    on_any_rank="any(gather_object([bool({flag})]))",
    needs="from accelerate.utils import gather_object",
)

# Variables that transformers' decoding loops have only once a forward pass has returned.
AFTER_FIRST_TOKEN = frozenset({"next_tokens", "next_token_logits", "next_token_scores", "logits", "log_probs"})


# Stands for a step that has returned.
RUNS_A_STEP = Frame("training_step", "transformers/trainer.py", 0, "transformers/trainer.py")
