"""DeepSpeed: its engine, ZeRO, its pipelines and its extensions."""

import re

from hangdoc.diagnose.model.roles import Framework, Meaning, Role, Table, communicates_in

_ENGINE = r"deepspeed/runtime/engine\.py"
_ZERO = r"deepspeed/runtime/zero/"

_TABLE: Table = (
    (r"deepspeed/utils/nvtx\.py", ".*", Meaning(Role.WRAPPER)),
    *communicates_in(r"deepspeed/comm/"),
    (_ZERO + r"partition_parameters\.py", r"wait|_allgather_param.*", Meaning(Role.COLLECTIVE, "all_gather")),
    (r"deepspeed/accelerator/", r"synchronize", Meaning(Role.DEVICE_WAIT)),
    (_ENGINE, r"backward", Meaning(Role.ENGINE_BACKWARD)),
    (_ENGINE, r"step", Meaning(Role.OPTIMIZER_STEP)),
    (_ZERO + r"stage(3|_1_and_2)\.py", r"independent_gradient_partition_epilogue", Meaning(Role.GRADIENT_EPILOGUE)),
    (_ZERO + r"stage3\.py", r"__reduce_and_partition_ipg_grads", Meaning(Role.ZERO3_REDUCE)),
    (_ZERO + r"partitioned_param_coordinator\.py", r"fetch_sub_module|trace_prologue", Meaning(Role.ZERO3_FETCH)),
    (_ZERO + r"partitioned_param_coordinator\.py", r"reset_step", Meaning(Role.ZERO3_NEW_PASS)),
    (r"deepspeed/ops/op_builder/", ".*", Meaning(Role.HOST_WORK, "compiling")),
)  # fmt: skip
_BUILDS = ((r"deepspeed/ops/op_builder/", r"(jit_)?load", "deepspeed"),)
FRAMEWORK = Framework(_TABLE, ("deepspeed",), r"deepspeed/runtime/pipe/", _BUILDS)

DEEPSPEED_BUILDER = re.compile(r"\b([A-Za-z]+Builder)\(\)\.(jit_)?load\(")
