"""What names alone suggest, where a pasted stack has no variables and no source. These are hints, never proof."""

import re

# In the names of functions.
SAVES = re.compile(r"(?<![a-z])save(?!d|_for)|state_dict|summon_full|(?<![a-z])ckpt")
EVALUATES = re.compile(r"(?<![a-z])(eval(uat\w+)?|validat(e|ion)|predict|test)(?![a-z])")
REPORTS = re.compile(r"(?<![a-z])(log(?!_wrapper|_prob|_softmax)|metrics?|sync_ddp|epoch_end|train_end)(?![a-z])")
HANDS_OUT_BATCHES = re.compile(r"__next__|__iter__|(next|get)_batch")
LETS_RANK_0_GO_FIRST = re.compile(r"main_process_first|(rank|distributed)_zero_first|_goes_first")
ENDS_A_STEP = re.compile(r"on_(step|substep|train_batch)_end|after_train_iter|clip_grad")
# The names of variables.
COUNTS_STEPS = re.compile(r"(\w+_)?(step|it|iter|iteration|idx|index|number)|i|(step|iter|batch)_(num|id|no|i)")
# In a line of source.
TAKES_A_LOCK = re.compile(r"^\s*with [\w.]*(lock|mutex)\w*:|\.acquire\(\)", re.IGNORECASE)
# In the paths of the user's frames, or the names of their functions: models whose path depends on the batch.
EXPERTS = re.compile(r"moe|expert|mixtral|switch_?transformer|router", re.IGNORECASE)
MODALITIES = re.compile(r"vision|visual|image|video|audio|multimodal|llava|clip|_vl\b|vlm|omni", re.IGNORECASE)
# In a frame's path from the top of its package.
PARALLELISM = (
    (re.compile(r"deepspeed/runtime/zero/(stage3|partition|parameter_offload)"), "zero3"),
    (re.compile(r"deepspeed/runtime/zero/stage_?(1_and_)?2"), "zero2"),
    (re.compile(r"torch/distributed/(_composable/)?fsdp/"), "fsdp"),
    (re.compile(r"torch/nn/parallel/distributed\.py"), "ddp"),
)
LOADS_DATA = re.compile(r"torch/utils/data/")
DOWNLOADS = re.compile(r"(requests|urllib3?|huggingface_hub|botocore|fsspec|wandb)/")
# The first collectives of a job, in which NCCL connects the ranks.
SETS_UP = re.compile(
    r"_verify_param_shape\w*|_sync_module_states|_broadcast_model|_sync_params_and_buffers|_zero_init_param"
)
# DDP's own collectives at the start of a forward pass.
DDP_BEFORE_FORWARD = re.compile(r"_pre_forward|_sync_(module_)?buffers|_sync_params")
# In a frame's path and function, with a space between: libraries that communicate without torch.distributed.
COMMUNICATES = re.compile(
    r"(deep_ep|horovod|nvshmem|mpi4py)/\S+ \w+"
    r"|\S*(device_communicators|pynccl|custom_all_reduce|parallel_state)\S* "
    r"\w*(?i:all_?reduce|all_?gather|reduce_?scatter)\w*"
)
# Native symbols.
NATIVE_MUTEX = re.compile(r"\w*(lll_lock_wait|pthread_mutex_lock|pthread_rwlock_\w+lock|PyThread_acquire_lock)\w*")
NATIVE_CONNECTING = re.compile(
    r"bootstrap[A-Z]\w+|ncclCommInitRank\w*|ncclTransportP2pSetup|ncclSocket(Connect|Accept)"
)
NATIVE_DEVICE = re.compile(
    r"cu(da)?(Stream|Device|Event|Ctx)Synchronize\w*|cu(da)?(Memcpy|LaunchKernel|Free)\w*|nccl\w+|c10d::.*"
)
