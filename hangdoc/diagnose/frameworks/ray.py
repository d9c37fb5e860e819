"""Ray's frames. evidence/ray.py has those that tell an idle worker."""

import re

from hangdoc.diagnose.model.roles import Framework, Meaning, Role, Table

_TABLE: Table = (
    # Every worker must call these. The rest of report() uploads, and waits for the controller alone.
    (r"ray/train/v2/.*/context\.py", r"_sync_checkpoint_dir\w+", Meaning(Role.COLLECTIVE, "ray.train.report")),
    (r"ray/train/v2/.*/collective_impl\.py", r"barrier", Meaning(Role.COLLECTIVE, "ray.train.collective.barrier")),
    (r"ray/train/v2/.*/collective_impl\.py", r"broadcast\w+", Meaning(Role.COLLECTIVE, "broadcast_from_rank_zero")),
    (r"ray/(_private/worker|util/client/api)\.py", r"get|wait|get_objects", Meaning(Role.RAY_WAIT)),
    (r"ray/_private/object_ref_generator\.py", r"__next__|_next_sync", Meaning(Role.RAY_WAIT)),
    (r"ray/(train|tune)/.*(trainer|tuner)\.py", r"fit", Meaning(Role.RAY_WAIT)),
)  # fmt: skip
FRAMEWORK = Framework(_TABLE)

# On the thread of Ray Train's training function. Its first version shares one with Tune, which proves nothing.
TRAINING_THREAD = re.compile(r"ray/train/v2/.*/thread_runner\.py")
# A worker that is in this has not yet begun that function.
STARTS_TRAINING = "run_train_fn"
# Ray's results can also be awaited. uvloop, which Ray prefers, leaves no frame of the loop itself.
AWAITS = re.compile(r"(.*/)?(asyncio|uvloop)/\w+\.py")
