"""What the libraries' names mean where they stand in the user's code."""

import re
from typing import Literal

from hangdoc.evidence import paths
from hangdoc.evidence.snapshot import Frame

Among = Literal["job", "host"]

# Programs that train from a config. Their code stands where a user's script would, whether installed or cloned.
_TRAINING_TOOL = re.compile(r"(llamafactory|swift|axolotl|openrlhf|xtuner|torchtitan|verl)/")
# Their entry points. A script of the user's may also import one as a library.
RUNS_FROM_A_CONFIG = re.compile(r"llamafactory/train/tuner\.py|swift/cli/")
# With these a script takes every argument of transformers' Trainer from its command line.
OPTION_PARSERS = frozenset({"HfArgumentParser", "TrlParser"})
# What such a program's keys turn on: the Trainer's reports, and downloads.
CALLS_A_CALLBACK = re.compile(r"transformers/trainer_callback\.py")
TRACKERS = frozenset({"wandb", "swanlab", "mlflow", "comet_ml", "clearml", "neptune", "trackio", "dvclive"})
LOGGERS = TRACKERS | {"logging", "loguru", "tensorboard", "tensorboardX"}
FETCHES_A_FILE = re.compile(r"huggingface_hub/(file_download|_snapshot_download)\.py")
_PACKAGED = re.compile(rf".*(?:/{paths.PACKAGES_FOLDER}(/.*)|(/transformers_modules/.*))")

# Functions and attributes that give the rank, or say whether it is the first; and environment variables.
RANK_NUMBERS: dict[str, Among] = {
    **dict.fromkeys(("get_rank", "get_world_rank", "global_rank", "process_index", "RANK", "SLURM_PROCID"), "job"),
    **dict.fromkeys(("get_local_rank", "get_node_local_rank", "local_rank", "local_process_index"), "host"),
    **dict.fromkeys(("LOCAL_RANK", "SLURM_LOCALID"), "host"),
}
FIRST_RANK_FLAGS: dict[str, Among] = {
    **dict.fromkeys(("is_main_process", "is_global_zero", "is_world_process_zero"), "job"),
    **dict.fromkeys(("is_local_main_process", "is_local_process_zero"), "host"),
}
TRUE_IN_A_JOB = re.compile(r"(.*\.)?(dist|distributed)\.is_(initialized|available)")
FIRST_RANK_DECORATORS = frozenset({"rank_zero_only", "on_main_process", "on_local_main_process"})

# Calls that need every rank, whatever they are called on.
COLLECTIVE_CALL = re.compile(
    r"all_(reduce|gather\w*|to_all\w*)|reduce_scatter\w*|(monitored_)?barrier|(broadcast|scatter)_object_list"
    r"|gather_(object|for_metrics)|wait_for_everyone|pad_across_processes|new_group"
)
# Tensors have methods of these names too, so they count only on what COMMUNICATOR matches: a module or a type.
MAYBE_COLLECTIVE = frozenset({"broadcast", "reduce", "gather", "scatter"})
COMMUNICATOR = re.compile(
    r"(.*\.)?(dist|distributed|comm|strategy|accelerator|fabric)|accelerate\.utils(\.operations)?|Accelerator|Fabric"
)
# Calls that need every rank only under some kinds of parallelism.
SHARDED = frozenset({"fsdp", "fsdp2", "zero3"})
_DEEPSPEED = frozenset({"zero1", "zero2", "zero3"})
COLLECTIVE_UNDER = {
    **dict.fromkeys(("state_dict", "save_pretrained"), frozenset({"fsdp"})),
    **dict.fromkeys(("summon_full_params", "optim_state_dict", "full_optim_state_dict"), frozenset({"fsdp"})),
    "full_tensor": frozenset({"fsdp2"}),
    **dict.fromkeys(("GatheredParameters", "save_16bit_model"), frozenset({"zero3"})),
    **dict.fromkeys(("save_checkpoint", "load_checkpoint"), _DEEPSPEED),
    **dict.fromkeys(("get_state_dict", "save_model"), SHARDED),
    "save_state": SHARDED | _DEEPSPEED,
}
# These write on every rank, unless that keyword says otherwise.
SAVES_IF_TOLD = {"save_pretrained": "is_main_process"}
SENDS, RECEIVES = frozenset({"send", "isend"}), frozenset({"recv", "irecv"})
STARTS_A_REQUEST = frozenset({"isend", "irecv", "batch_isend_irecv"})
BACKWARD_CALLS = frozenset({"backward", "manual_backward"})
WRITES_A_FILE = re.compile(r"save|open|dump|save_file|write\w*")
REPORTS = re.compile(r"p?print|info|debug|warning|log\w*|add_scalars?|set_(postfix|description)\w*")
RUNS_OUT_OF_MEMORY = re.compile(r"(?i)out[_ ]?of[_ ]?memory|(?<![a-z])oom|empty_cache")
# Types that stand for the model that they wrap.
WRAPPERS = frozenset({"DistributedDataParallel", "FullyShardedDataParallel"})
# These give as many items as their first argument has.
SAME_LENGTH = frozenset({"enumerate", "tqdm", "iter", "list", "reversed", "sorted", "track"})
# The variables with which transformers and Lightning count their rounds, outermost first.
FRAMEWORK_COUNTERS = ("epoch", "step", "batch_idx")
ALIKE_ON_ALL_RANKS = frozenset(
    {"global_step", "current_epoch", "sanity_checking", "sync_gradients", "is_gradient_accumulation_boundary"}
    | {"get_world_size", "is_initialized", "is_available"}
)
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
COMBINES_OBJECTS = re.compile(r"(all_)?gather_(object|for_metrics)")
# Calls that make the host wait for the GPU, as they read in a line of the user's.
DEVICE_WAIT_IN_SOURCE = re.compile(
    r"\.(item|cpu|tolist|numpy|to|cuda|nonzero|synchronize)\(|torch\.is(nan|inf|finite)\("
)
# The wait for a variable, which may hold a request, or for a call that makes one.
REQUEST_WAIT_IN_SOURCE = re.compile(r"^\s*(?:(?P<name>\w+)|[\w.]+\.(?:isend|irecv|broadcast)\(.*\))\.wait\(\)\s*$")
SLEEP_IN_SOURCE = re.compile(r"\bsleep\(")
# Calls that take `timeout=` in seconds, by their whole dotted name.
CONNECTS_WITH_A_TIMEOUT = re.compile(
    r"(.*\.)?(urlopen|create_connection|HTTPS?Connection)|(requests|httpx|(.*\.)?_?session)\.(get|post|put|head|request)"
)
RUNS_WITH_A_TIMEOUT = re.compile(r"(subprocess\.|sp\.)(run|call)|(.*\.)?check_(call|output)|.*\.(communicate|wait)")
# Calls that look for a request, and return without one.
LOOKS_FOR_A_REQUEST = re.compile(
    r".*\.((\w+_nowait|poll|empty|qsize|select)\(.*|(get|recv\w*)\(.*(NOBLOCK|DONTWAIT|False|timeout=).*)"
)
SOCKET_METHODS = frozenset({"recv", "recv_into", "recvfrom", "send", "sendall", "accept", "connect"})
PROMPT_IN_SOURCE = re.compile(r"(?<![\w.])(input|breakpoint)\(|\bsys\.stdin\.read(line)?\(")
# Calls that open a debugger, or wait for one, by their whole dotted name.
DEBUGGER_CALL = re.compile(
    r"(.*\.)?(breakpoint|set_trace|post_mortem|wait_for_client|wait_for_attach)|(IPython\.)?embed|code\.interact|pudb\.\w+"
)
QUESTION_CALL = re.compile(r"input|sys\.stdin\.read(line)?|(getpass\.)?getpass|click\.(prompt|confirm|pause)")
EXIT_CALL = re.compile(r"(sys\.|os\._)?exit|quit|os\.abort")


def training_tool(frame: Frame) -> str | None:
    return found[1] if (found := _TRAINING_TOOL.match(frame.short_file)) else None


def is_packaged(file: str) -> bool:
    """Of an installed package, or transformers' copy of a model's remote code."""
    return bool(_PACKAGED.match(file))


def path_in_package(file: str) -> str:
    """The end of the path, which is the same on every host."""
    return found[1] or found[2] if (found := _PACKAGED.match(file)) else file


# The names of functions on either side of a weight sync, the engines' own and the user's.
MOVES_WEIGHTS = re.compile(
    r"_?(\w+_)?(update|sync|receive|recv|send|push|pull|broadcast|transfer)_(\w+_)?(weight|param)s?(_\w+)?"
    r"|_?(\w+_)?weights?_(update|sync|transfer)(_\w+)?|_?(init_communicator|broadcast_to_(vllm|sglang|engine)s?)"
)
LOADS_WEIGHTS = re.compile(r"\w*load_weights?\w*|weight_loader\w*")
# A wrapper of a group's call, where that shows no frame.
CALLS_A_GROUP = re.compile(r"_?(broadcast|all_?reduce|all_?gather|barrier|send|recv)")
