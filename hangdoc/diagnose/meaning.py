"""What a frame is: whose, and what it does. Matched on module path and function, never on line numbers."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

from hangdoc.diagnose.result import Origin
from hangdoc.evidence.snapshot import Frame


class Role(Enum):
    WRAPPER = auto()  # says nothing itself: the next frame out does
    COLLECTIVE = auto()
    POINT_TO_POINT = auto()
    RENDEZVOUS = auto()
    DEVICE_WAIT = auto()
    PROMPT = auto()
    DATA_LOADING = auto()
    HOST_WORK = auto()  # long work on the CPU that a framework does: saving, compiling, importing
    MODULE_CALL = auto()
    AUTOGRAD = auto()
    ENGINE_BACKWARD = auto()
    GRADIENT_EPILOGUE = auto()
    OPTIMIZER_STEP = auto()
    ZERO3_FETCH = auto()
    ZERO3_REDUCE = auto()
    ZERO3_NEW_PASS = auto()
    GENERATE = auto()
    TRAINER_STEP = auto()  # its `inputs`, unless deleted, are the model's keyword arguments
    TRAINER_LOOP = auto()


@dataclass(frozen=True)
class Meaning:
    role: Role
    operation: str | None = None


_COMMUNICATION = r"torch/distributed/(distributed_c10d|_functional_collectives)\.py|deepspeed/comm/"
_COORDINATOR = r"deepspeed/runtime/zero/partitioned_param_coordinator\.py"
_PARTITIONING = r"deepspeed/runtime/zero/partition_parameters\.py"
_TRAINER = r"transformers/trainer(_seq2seq)?\.py"
_ENGINE = r"deepspeed/runtime/engine\.py"
_STAGE3 = r"deepspeed/runtime/zero/stage3\.py"

# The file, from the top of its package; the function; the meaning. The first match counts.
_TABLE: tuple[tuple[str, str, Meaning], ...] = (
    (r"deepspeed/utils/nvtx\.py|torch/distributed/c10d_logger\.py|typing_extensions\.py", ".*", Meaning(Role.WRAPPER)),
    (r"torch/(utils/_contextlib|_dynamo/eval_frame|_ops|_compile)\.py", ".*", Meaning(Role.WRAPPER)),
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
    (_COMMUNICATION, r"init_process_group|_new_process_group_helper|_store_based_barrier", Meaning(Role.RENDEZVOUS)),
    (r"torch/distributed/rendezvous\.py", ".*", Meaning(Role.RENDEZVOUS)),
    (_PARTITIONING, r"wait|_allgather_param.*", Meaning(Role.COLLECTIVE, "all_gather")),
    (r"torch/(cuda|accelerator|xpu)/|deepspeed/accelerator/", r"synchronize", Meaning(Role.DEVICE_WAIT)),
    (r"(pdb|bdb)\.py|(pudb|ipdb|debugpy)/", ".*", Meaning(Role.PROMPT)),
    (r"torch/utils/data/", ".*", Meaning(Role.DATA_LOADING)),
    (r"torch/(serialization\.py|_inductor/|_dynamo/|utils/cpp_extension\.py)", ".*", Meaning(Role.HOST_WORK)),
    (r"<frozen importlib", ".*", Meaning(Role.HOST_WORK)),
    (r"torch/nn/modules/module\.py", r"_call_impl", Meaning(Role.MODULE_CALL)),
    (r"torch/autograd/", r"backward|_engine_run_backward", Meaning(Role.AUTOGRAD)),
    (_ENGINE, r"backward", Meaning(Role.ENGINE_BACKWARD)),
    (_ENGINE, r"step", Meaning(Role.OPTIMIZER_STEP)),
    (_STAGE3, r"independent_gradient_partition_epilogue", Meaning(Role.GRADIENT_EPILOGUE)),
    (_STAGE3, r"__reduce_and_partition_ipg_grads", Meaning(Role.ZERO3_REDUCE)),
    (_COORDINATOR, r"fetch_sub_module|trace_prologue", Meaning(Role.ZERO3_FETCH)),
    (_COORDINATOR, r"reset_step", Meaning(Role.ZERO3_NEW_PASS)),
    (r"transformers/generation(/utils|_utils)\.py", ".*", Meaning(Role.GENERATE)),
    (_TRAINER, r"(training|prediction)_step|_run_epoch|.*_loop", Meaning(Role.TRAINER_STEP)),
    (_TRAINER, r"train", Meaning(Role.TRAINER_LOOP)),
)  # fmt: skip

_FRAMEWORKS = {"torch", "deepspeed", "transformers", "accelerate", "lightning", "pytorch_lightning", "peft"}
_MODEL_CODE = re.compile(r"transformers/models/|.*transformers_modules/")
_STANDARD_LIBRARY = re.compile(r"<frozen |.*/lib(64)?/python\d\.\d+t?/")

# Calls that make the host wait for the GPU, as they read in a line of the user's.
DEVICE_WAIT_IN_SOURCE = re.compile(r"\.(item|cpu|tolist|numpy|to|cuda|nonzero|synchronize)\(")
SLEEP_IN_SOURCE = re.compile(r"\bsleep\(")
PROMPT_IN_SOURCE = re.compile(r"\b(input|breakpoint)\(")
# Native calls that wait for a collective, and its operation where they tell it.
NATIVE_WAITS = (
    (re.compile(r"c10d::Reducer::finalize_backward"), "all_reduce"),
    (re.compile(r"c10d::.*wait"), None),
)
# Variables that transformers' decoding loops have only once a forward pass has returned.
AFTER_FIRST_TOKEN = frozenset({"next_tokens", "next_token_logits", "next_token_scores", "logits", "log_probs"})


@lru_cache(maxsize=4096)
def meaning(frame: Frame) -> Meaning | None:
    if origin(frame) == "user":
        return None
    for file, function, found in _TABLE:
        if re.match(file, frame.short_file or frame.file) and re.fullmatch(function, frame.function):
            return found
    return None


def role(frame: Frame) -> Role | None:
    return found.role if (found := meaning(frame)) else None


def package(frame: Frame) -> str:
    return (frame.short_file or frame.file).partition("/")[0].removesuffix(".py")


@lru_cache(maxsize=4096)
def origin(frame: Frame) -> Origin:
    """Model code is the user's wherever it is installed: their branch may be in it."""
    if _MODEL_CODE.match(frame.short_file) or "/transformers_modules/" in frame.file:
        return "user"
    if package(frame) in _FRAMEWORKS and "/" in frame.short_file:
        return "framework"
    if is_installed(frame.file) or re.search(r"/bin/[^/.]+$", frame.file):
        return "library"
    return "stdlib" if _STANDARD_LIBRARY.match(frame.file) or frame.file.endswith("<string>") else "user"


def is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


def is_user_code(frame: Frame) -> bool:
    return origin(frame) == "user"
