"""transformers, with accelerate, peft and datasets."""

from hangdoc.diagnose.model.roles import Framework, Meaning, Role, Table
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

# Variables that transformers' decoding loops have only once a forward pass has returned.
AFTER_FIRST_TOKEN = frozenset({"next_tokens", "next_token_logits", "next_token_scores", "logits", "log_probs"})


# Stands for a step that has returned.
RUNS_A_STEP = Frame("training_step", "transformers/trainer.py", 0, "transformers/trainer.py")
