"""Turns PyTorch's Flight Recorder on where it is off by default. hangdoc reads it from memory."""

from __future__ import annotations

import os
import re
import sys

from .faults import is_the_jobs

# From torch 2.8 on, the first makes it print a warning.
_OLD_NAME, _NAME = "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"
_ENTRIES = "2000"  # the default from torch 2.11 on
_VERSIONS = re.compile(r"2\.([5-9]|10)\b")
# NCCL's and gloo's. Without its entries, a dump touches no device.
_DUMPS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")
_is_decided = False


def turn_on() -> None:
    """As the job makes its first group, by when it has set its own variables.

    A recorder reads its size once, when it is first used. So the variable is there for that moment alone, and not in
    `os.environ`: neither the job nor its children find it.
    """
    global _is_decided
    if _is_decided:
        return
    _is_decided = True
    version = _VERSIONS.match(str(getattr(sys.modules.get("torch"), "__version__", "")))
    if not version or _OLD_NAME in os.environ or _NAME in os.environ:
        return
    os.putenv(variable := _OLD_NAME if int(version[1]) < 8 else _NAME, _ENTRIES)
    try:
        for name in _DUMPS:
            if dump := getattr(sys.modules["torch._C._distributed_c10d"], name, None):
                dump(False, True)
    except Exception as error:
        if is_the_jobs(error):
            raise
    finally:
        os.unsetenv(variable)
