"""SGLang. An idle scheduler spins, and its ranks loop through a broadcast."""

import re

from hangdoc.diagnose.model.engines import Duties, Duty
from hangdoc.diagnose.model.roles import Framework, Meaning, Role, Table, communicates_in

_TABLE: Table = (
    (r"sglang/srt/distributed/device_communicators/pynccl_wrapper\.py", ".*", Meaning(Role.WRAPPER)),
    *communicates_in(r"sglang/srt/distributed/(device_communicators/(?!shm_)|parallel_state\.py)"),
    (r"sglang/srt/model_loader/", ".*", Meaning(Role.HOST_WORK, "loading weights")),
    (r"sglang/srt/model_executor/.*graph", r"capture\w*", Meaning(Role.HOST_WORK, "capturing graphs")),
)
# py-spy shortens its paths to the last folder or two.
_SCHEDULER = r"(sglang/srt/\w+/|^(srt/)?(managers/)?)(scheduler\w*|prefill|decode)\.py"
_DUTIES: Duties = (
    (_SCHEDULER, r"event_loop_\w+", Duty.LOOP),
    (_SCHEDULER, r"run_batch|process_batch_result", Duty.STEP),
    (_SCHEDULER, r"_process_input_request", Duty.CALL),
    (r"weight_updater\.py", r"_?receive_\w*weights_from_distributed", Duty.RECEIVES),
    (r"sglang/srt/(managers|model_executor)/", r"update_weights_\w+|init_weights_update_group", Duty.CALL),
    (r"sglang/srt/entrypoints/engine\.py", r"generate|update_weights_\w+|init_weights_update_group", Duty.ASKS),
)
# Its official image has it in a checkout, and `srt` is no package.
FRAMEWORK = Framework(_TABLE, ("sglang",), duties=_DUTIES, checkout=re.compile(r"(?:^|/)(sglang/srt/.*)"))
