"""The Xids in the kernel's log. To read it takes nothing out of it."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from hangdoc.readers.cleanup import squeezed
from hangdoc.readers.faults import Xid, xids_in

PATH = "/dev/kmsg"
_RECORD_BYTES = 8192
_MAX_READS = 500_000
# A priority under 8 is the kernel's own, and not that of a line that some program wrote there.
_OF_THE_DRIVER = re.compile(rb"^[0-7],\d+,(\d+),[^;\n]*;(NVRM: .*)", re.MULTILINE)


def xids() -> list[tuple[float, Xid]]:
    """With the seconds since boot of each. None of them without the right to read it, as in most containers."""
    records = []
    with suppress(OSError), open(os.open(PATH, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as log:
        for _ in range(_MAX_READS):
            with suppress(BrokenPipeError):  # records were overwritten meanwhile
                if not (record := log.read(_RECORD_BYTES)):
                    break
                records.append(record)
    lines = _OF_THE_DRIVER.findall(b"".join(records))
    return [(int(at) / 1e6, xid) for at, line in lines for _, xid in xids_in(squeezed(line.decode(errors="replace")))]
