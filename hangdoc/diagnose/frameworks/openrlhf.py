"""OpenRLHF's weight sync and generation, between Ray actors."""

from hangdoc.diagnose.model.engines import Duties, Duty
from hangdoc.diagnose.model.roles import Framework

_ACTOR = r"openrlhf/trainer/ray/ppo_actor\.py"
_DUTIES: Duties = (
    (_ACTOR, r"_broadcast_param|_handle_cuda_ipc|_init_vllm_sync_group", Duty.SENDS),
    (_ACTOR, r"broadcast_to_vllm", Duty.SYNCS),
    (r"openrlhf/trainer/ppo_utils/samples_generator\.py", r"_generate_vllm", Duty.ASKS),
)
FRAMEWORK = Framework((), duties=_DUTIES)
