"""Megatron-Core. In a checkout `megatron` is no package, so its files' paths begin beneath it."""

import re

from hangdoc.diagnose.model.roles import Framework, Meaning, Role, Table

_PIPELINE = r"(megatron/)?core/pipeline_parallel/"
_TABLE: Table = (
    (_PIPELINE + r"p2p_communication\.py", r"_communicate(_shapes)?", Meaning(Role.POINT_TO_POINT)),
    (_PIPELINE + r"schedules\.py", r"custom_backward", Meaning(Role.AUTOGRAD)),
)
FRAMEWORK = Framework(_TABLE, schedules=_PIPELINE)
FILES = re.compile(r"(^|/)megatron/core/|^core/(pipeline|tensor)_parallel/")
