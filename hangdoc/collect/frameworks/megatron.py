"""Megatron-Core's process groups."""

# By module: where it keeps the process group of each axis.
AXES = {
    "megatron.core.parallel_state": {
        "pp": "_PIPELINE_MODEL_PARALLEL_GROUP",
        "dp": "_DATA_PARALLEL_GROUP",
        "ep": "_EXPERT_MODEL_PARALLEL_GROUP",
        "cp": "_CONTEXT_PARALLEL_GROUP",
        "tp": "_TENSOR_MODEL_PARALLEL_GROUP",
    }
}
