"""PyTorch Lightning, under both of its names."""

from hangdoc.diagnose.model.roles import Framework, Meaning, Role

_EPOCH = r"(pytorch_lightning|lightning/pytorch)/loops/.*training_epoch_loop\.py"
FRAMEWORK = Framework(((_EPOCH, "advance", Meaning(Role.FRAMEWORK_STEP)),), ("lightning", "pytorch_lightning"))
