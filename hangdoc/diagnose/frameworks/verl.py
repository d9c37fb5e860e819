"""verl's weight sync: over ZeroMQ to an engine on the same GPU, and through NCCL to one on others."""

from hangdoc.diagnose.model.engines import Duties, Duty
from hangdoc.diagnose.model.roles import Framework

_BUCKETS = r"verl/workers/rollout/.*bucketed_weight_transfer\.py"
_DUTIES: Duties = (
    (_BUCKETS, r"async_send_weights|_direct_send_large_weight|_init_buffer", Duty.SENDS),
    (r"verl/checkpoint_engine/\w+_checkpoint_engine\.py", r"init_process_group|send_weights|_run", Duty.SENDS),
    (r"verl/workers/rollout/.*http_server_engine\.py", r"_make_request", Duty.ASKS),
    (r"verl/workers/", r"update_weights", Duty.SYNCS),
)
FRAMEWORK = Framework((), duties=_DUTIES)
