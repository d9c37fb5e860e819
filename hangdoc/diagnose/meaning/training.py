"""Frames of the training frameworks: collectives, waits on the device, and the parts of a step."""

import re

from hangdoc.diagnose.meaning.roles import Meaning, Role, Table

_COMMUNICATION = r"torch/distributed/(distributed_c10d|_functional_collectives)\.py|deepspeed/comm/"
_COORDINATOR = r"deepspeed/runtime/zero/partitioned_param_coordinator\.py"
_PARTITIONING = r"deepspeed/runtime/zero/partition_parameters\.py"
_TRAINER = r"transformers/trainer(_seq2seq)?\.py"
_ENGINE = r"deepspeed/runtime/engine\.py"
_STAGE3 = r"deepspeed/runtime/zero/stage3\.py"
_STAGES_1_2 = r"deepspeed/runtime/zero/stage_1_and_2\.py"
_DDP = r"torch/nn/parallel/distributed\.py"
_FSDP = r"torch/distributed/(_composable/)?fsdp/"
_SCHEDULES = r"torch/distributed/pipelining/schedules\.py"
# In a checkout, `megatron` is no package, so its files' paths begin beneath it.
_MEGATRON = r"(megatron/)?core/"

TABLE: Table = (
    (r"deepspeed/utils/nvtx\.py|torch/distributed/c10d_logger\.py|typing_extensions\.py", ".*", Meaning(Role.WRAPPER)),
    (r"torch/(utils/_contextlib|_dynamo/eval_frame|_ops|_compile)\.py", ".*", Meaning(Role.WRAPPER)),
    (r"torch/(_library/|overrides\.py|utils/_(device|python_dispatch|stats)\.py)", ".*", Meaning(Role.WRAPPER)),
    (_COMMUNICATION, r"_?all_?gather.*", Meaning(Role.COLLECTIVE, "all_gather")),
    (_COMMUNICATION, r"_?reduce_scatter.*", Meaning(Role.COLLECTIVE, "reduce_scatter")),
    (_COMMUNICATION, r"(inference_)?all_reduce.*", Meaning(Role.COLLECTIVE, "all_reduce")),
    (_COMMUNICATION, r"all_to_all.*", Meaning(Role.COLLECTIVE, "all_to_all")),
    (_COMMUNICATION, r"broadcast.*", Meaning(Role.COLLECTIVE, "broadcast")),
    (_COMMUNICATION, r"(monitored_)?barrier", Meaning(Role.COLLECTIVE, "barrier")),
    (_COMMUNICATION, r"reduce", Meaning(Role.COLLECTIVE, "reduce")),
    (_COMMUNICATION, r"gather(_object)?", Meaning(Role.COLLECTIVE, "gather")),
    (_COMMUNICATION, r"scatter(_object_list)?", Meaning(Role.COLLECTIVE, "scatter")),
    (_COMMUNICATION, r"send(_object_list)?", Meaning(Role.POINT_TO_POINT, "send")),
    (_COMMUNICATION, r"recv(_object_list)?", Meaning(Role.POINT_TO_POINT, "recv")),
    (_COMMUNICATION, r"wait_tensor", Meaning(Role.COLLECTIVE)),
    (_SCHEDULES, r"_wait_batch_p2p", Meaning(Role.POINT_TO_POINT)),
    (_MEGATRON + r"pipeline_parallel/p2p_communication\.py", r"_communicate(_shapes)?", Meaning(Role.POINT_TO_POINT)),
    (_MEGATRON + r"pipeline_parallel/schedules\.py", r"custom_backward", Meaning(Role.AUTOGRAD)),
    (_DDP, r"_distributed_broadcast_coalesced", Meaning(Role.COLLECTIVE, "broadcast")),
    (r"torch/distributed/utils\.py", r"_sync_params_and_buffers", Meaning(Role.COLLECTIVE, "broadcast")),
    (r"torch/distributed/utils\.py", r"_verify_param_shape_across_processes", Meaning(Role.COLLECTIVE)),
    (_PARTITIONING, r"wait|_allgather_param.*", Meaning(Role.COLLECTIVE, "all_gather")),
    (r"torch/(cuda|accelerator|xpu)/|deepspeed/accelerator/", r"synchronize", Meaning(Role.DEVICE_WAIT)),
    (r"torch/nn/modules/module\.py", r"_call_impl", Meaning(Role.MODULE_CALL)),
    (r"torch/autograd/", r"backward|_engine_run_backward", Meaning(Role.AUTOGRAD)),
    (_ENGINE, r"backward", Meaning(Role.ENGINE_BACKWARD)),
    (_ENGINE, r"step", Meaning(Role.OPTIMIZER_STEP)),
    (_STAGE3, r"independent_gradient_partition_epilogue", Meaning(Role.GRADIENT_EPILOGUE)),
    (_STAGES_1_2, r"independent_gradient_partition_epilogue", Meaning(Role.GRADIENT_EPILOGUE)),
    (_STAGE3, r"__reduce_and_partition_ipg_grads", Meaning(Role.ZERO3_REDUCE)),
    (_COORDINATOR, r"fetch_sub_module|trace_prologue", Meaning(Role.ZERO3_FETCH)),
    (_COORDINATOR, r"reset_step", Meaning(Role.ZERO3_NEW_PASS)),
    (_FSDP, r"_?unshard|wait_for_unshard|_check_order", Meaning(Role.FSDP_GATHER)),
    (_FSDP, r"_reduce_grad\w*|_post_backward_hook|post_backward|finalize_backward", Meaning(Role.FSDP_REDUCE)),
    (r"(pytorch_lightning|lightning/pytorch)/loops/.*training_epoch_loop\.py", "advance", Meaning(Role.FRAMEWORK_STEP)),
    (r"transformers/generation(/utils|_utils)\.py", ".*", Meaning(Role.GENERATE)),
    (_TRAINER, r"training_step", Meaning(Role.TRAINER_STEP, "training")),
    (_TRAINER, r"prediction_step|_run_epoch|.*_loop", Meaning(Role.TRAINER_STEP)),
    (_TRAINER, r"train", Meaning(Role.TRAINER_LOOP)),
)  # fmt: skip

# The files of the schedules that run a pipeline's stages.
PIPELINE_SCHEDULE = re.compile(rf"{_SCHEDULES}|deepspeed/runtime/pipe/|{_MEGATRON}pipeline_parallel/")
FUNCTIONAL_COLLECTIVES = "torch/distributed/_functional_collectives.py"
# The list of requests that a schedule waits for, in torch and in Megatron-Core.
AWAITED_REQUESTS = ("work", "reqs")
# Functions of Megatron-Core and DeepSpeed that give a coordinate, and that say whether a stage is at an end.
COORDINATES = {
    **dict.fromkeys(("get_pipeline_model_parallel_rank", "get_pipe_parallel_rank", "get_stage_id"), "pp"),
    **dict.fromkeys(("get_tensor_model_parallel_rank", "get_slice_parallel_rank"), "tp"),
    "get_data_parallel_rank": "dp",
    "get_context_parallel_rank": "cp",
    "get_expert_model_parallel_rank": "ep",
}
END_STAGES = {"is_first_stage": 0, "is_pipeline_first_stage": 0, "is_last_stage": -1, "is_pipeline_last_stage": -1}
# Other names that give a place. A rank's coordinates do not tell what: torch's last stage can be on the first rank.
PLACE_IN_SOURCE = re.compile(r"is_(first|last)|stage_(index|id)|get_(local_rank|coordinate|\w+_parallel_rank)")
# Collectives to which every rank brings a value of its own.
COMBINES_VALUES = re.compile(r"all_(reduce|gather\w*|to_all\w*)|reduce_scatter\w*")
# Calls that make the host wait for the GPU, as they read in a line of the user's.
DEVICE_WAIT_IN_SOURCE = re.compile(
    r"\.(item|cpu|tolist|numpy|to|cuda|nonzero|synchronize)\(|torch\.is(nan|inf|finite)\("
)
# The wait for a variable, which may hold a request, or for a call that makes one.
REQUEST_WAIT_IN_SOURCE = re.compile(r"^\s*(?:(?P<name>\w+)|[\w.]+\.i(?:send|recv)\(.*\))\.wait\(\)\s*$")
# Native calls that wait for a collective, and its operation where they tell it.
NATIVE_WAITS = (
    (re.compile(r"c10d::Reducer::finalize_backward"), "all_reduce"),
    (re.compile(r"c10d::.*wait"), None),
)
# Variables that transformers' decoding loops have only once a forward pass has returned.
AFTER_FIRST_TOKEN = frozenset({"next_tokens", "next_token_logits", "next_token_scores", "logits", "log_probs"})
