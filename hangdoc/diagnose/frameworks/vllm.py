"""vLLM: its core and workers, its own calls to NCCL, and the trainer's side of its weight transfer."""

from hangdoc.diagnose.model.engines import Duties, Duty
from hangdoc.diagnose.model.roles import Framework, Meaning, Role, Table, communicates_in

_COMMUNICATORS = r"vllm/distributed/(device_communicators/(?!shm_)|parallel_state\.py)"
_TABLE: Table = (
    (r"vllm/distributed/device_communicators/pynccl_wrapper\.py", "ncclCommInitRank", Meaning(Role.RENDEZVOUS)),
    (r"vllm/distributed/device_communicators/pynccl_wrapper\.py", ".*", Meaning(Role.WRAPPER)),
    *communicates_in(_COMMUNICATORS),
    (r"vllm/distributed/utils\.py", r"create|broadcast_obj|barrier|create_tcp_store", Meaning(Role.RENDEZVOUS)),
    (r"vllm/model_executor/model_loader/", ".*", Meaning(Role.HOST_WORK, "loading weights")),
    (r"vllm/v1/worker/", r"capture_model|_capture_cudagraphs", Meaning(Role.HOST_WORK, "capturing graphs")),
)  # fmt: skip
_EXECUTOR = r"vllm/(v1/)?executor/"
_CORE = r"vllm/v1/engine/core\.py"
_TRANSFER = r"vllm/distributed/weight_transfer/"
_DUTIES: Duties = (
    (_EXECUTOR + r"uniproc_executor\.py", r"collective_rpc", Duty.IN_PROCESS),
    (_EXECUTOR, r"worker_busy_loop", Duty.LOOP),
    (_EXECUTOR, r"_execute_worker_rpc", Duty.CALL),
    (_EXECUTOR, r"enqueue_output", Duty.STEP),  # on a thread of its own, while the main one takes the next call
    (_EXECUTOR, r"get_response|wait_for_response|wait_for_ready", Duty.AWAITS_WORKERS),
    (_CORE, r"_process_input_queue", Duty.LOOP),
    (_CORE, r"_handle_client_request", Duty.CALL),
    (_CORE, r"_process_engine_step", Duty.STEP),
    (r"vllm/(v1/)?worker/\w*worker(_base)?\.py", r"execute_model|sample_tokens|execute_dummy_batch", Duty.STEP),
    (r"vllm/distributed/.*/shm_broadcast\.py", r"acquire_\w+|dequeue|spin_until_readable", Duty.POLLS),
    (r"vllm/v1/engine/core_client\.py", r"get_output|call_utility", Duty.ASKS),
    (_TRANSFER + r"clients\.py", r".*", Duty.ASKS),
    (_TRANSFER, r"\w+_producer|(trainer_)?send_weights|_send_update|_broadcast|_post_send_sync", Duty.SENDS),
    (_TRANSFER, r"trainer_init|_?open_trainer_endpoint", Duty.SENDS),
    (r"vllm/distributed/device_communicators/pynccl\.py", r"broadcast", Duty.SENDS),
)  # fmt: skip
FRAMEWORK = Framework(_TABLE, ("vllm",), duties=_DUTIES)
