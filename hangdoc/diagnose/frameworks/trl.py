"""TRL's side of a vLLM server or of a colocated engine. Its Trainer is transformers'."""

from hangdoc.diagnose.model.engines import Duties, Duty
from hangdoc.diagnose.model.roles import Framework

_CLIENT = r"trl/(generation|extras)/vllm_client\.py"
_DUTIES: Duties = (
    (_CLIENT, r"update_named_params?|init_communicator", Duty.SENDS),
    (_CLIENT, r"_post|generate|chat", Duty.ASKS),
    (r"trl/", r"_iter_\w+_params|iter_full|sync_weights", Duty.SYNCS),
)
FRAMEWORK = Framework((), ("trl",), duties=_DUTIES)
