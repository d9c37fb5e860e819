"""Every fault that can be planted. Each has one right id, and one right set of suspects."""

from benchmarks.planted.faults import branches, collectives, generation, host, lifecycle, locks, steps, work

FAULTS = tuple(
    fault
    for module in (branches, generation, collectives, steps, lifecycle, host, locks, work)
    for fault in module.FAULTS
)
KINDS = tuple(dict.fromkeys(fault.kind for fault in FAULTS))
